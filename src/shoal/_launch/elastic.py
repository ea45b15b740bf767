"""An attempt under --min-ranks: a rank's failure is held back while enough live, and the rank is replaced.

Only a regroup without the rank excuses its failure. So a rank that fails after the job's last collective, as
while it writes the result, still fails the job.
"""

import asyncio
import contextlib
import dataclasses
import signal
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal._launch.attempt import Attempt
from shoal._launch.census import Census, Tally
from shoal._launch.channel import Channel
from shoal._launch.console import Console
from shoal._launch.failures import Failure, in_full
from shoal._launch.rank import Rank
from shoal._launch.spare import Spare
from shoal._launch.spec import Placement, Spec
from shoal._mesh.membership_file import MembershipFile, WorldView

_REVIEW_EVERY_S = 0.2
_MAX_FALSE_STARTS = 3


@dataclass
class _Sitter:
    """A process of this host, as the job knows it."""

    local_rank: int
    membership_file: MembershipFile
    report: WorldView | None = None
    failure: Failure | None = None
    is_reviewed: bool = False  # whether its failure has been acted on

    @property
    def name(self) -> str:
        return self.report.own if self.report else str(self.membership_file.path)

    @property
    def is_member(self) -> bool:
        return bool(self.report) or not self.membership_file.is_replacement


class ElasticAttempt(Attempt):
    def __init__(
        self, spec: Spec, place: Placement, hub: Channel, console: Console, run_id: str, folder: Path, scratch: Path
    ) -> None:
        super().__init__(spec, place, hub, console, run_id, folder)
        self._seats = Path(tempfile.mkdtemp(prefix="seats-", dir=scratch))
        self._sitters: dict[Rank, _Sitter] = {}
        self._started = 0
        self._false_starts: Counter[int] = Counter()  # in a row, by local rank
        self._tally = Tally()
        self._census = self._tally.hosts[place.host_index] = Census()
        self._announced: dict[str, Any] = {}
        self._held: list[tuple[list[str], Failure]] = []  # each with the members that it took
        self._is_watching = True

    async def _watch_ranks(self) -> None:
        spec = self._spec
        with contextlib.ExitStack() as cleanup:
            if spec.python:
                variables = self._variables | MembershipFile.new(self._seats, 0, replacement=True).variables
                self._spare = Spare(spec.python, spec.command, variables)
                cleanup.callback(self._spare.close)
            self._review()
            while not self._failures and not self._is_over():
                self._changed.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), _REVIEW_EVERY_S)
                self._review()
        self._is_watching = False
        if not any(failure.signal for failure in self._failures):
            self._release_failures()
        for rank, sitter in self._sitters.items():
            if not sitter.is_member or (sitter.failure and not self._failures):
                rank.stop(signal.SIGKILL)
        await self._until(lambda: self._all_ended() or bool(self._failures))

    def _start_rank(self, local_rank: int, name: str, variables: dict[str, str]) -> Rank:
        self._started += 1
        membership_file = MembershipFile.new(self._seats, self._started, replacement=self._started > self._spec.ranks)
        rank = super()._start_rank(local_rank, name, variables | membership_file.variables)
        self._sitters[rank] = _Sitter(local_rank, membership_file)
        return rank

    def _on_rank_failed(self, rank: Rank, failure: Failure) -> None:
        sitter = self._sitters[rank]
        if self._is_watching:
            sitter.failure = sitter.failure or failure
            self._changed.set()
        elif sitter.is_member:
            self._fail(failure)

    def _on_hub_message(self, kind: str, fields: dict[str, Any]) -> None:
        if kind == "census":
            self._tally.hosts[fields["host"]] = Census(**fields["census"])
            self._changed.set()
        elif kind == "lost":
            self._on_host_lost(fields["host"], Failure(None, fields["what"], 1, time.monotonic()))
        else:
            super()._on_hub_message(kind, fields)

    def _on_host_lost(self, index: int, failure: Failure) -> None:
        if self._is_watching and self._tally.newest.members:
            self._console.say(failure.what)
            self._held.append((self._tally.lose_host(index), failure))
            self._changed.set()
        elif self._tally.lose_host(index) or not self._tally.newest.members:
            self._fail(failure)  # this host is done, but that one was not

    def _is_over(self) -> bool:
        return not self._census.running and (bool(self._tally.finished) or self._hub_lost)

    def _review(self) -> None:
        self._take_census()
        world, living, least = self._tally.newest, self._tally.living, self._spec.min_ranks
        goes_on = bool(world.members) and living >= least and not self._failures and not self._is_over()
        for rank, sitter in self._sitters.items():
            if sitter.failure and not sitter.is_reviewed:
                self._hold(rank, sitter, sitter.failure, show=goes_on)
        if not world.members:
            self._release_failures()
        elif living < least and not self._failures:
            what = f"too few ranks are left: {living}, and --min-ranks is {least}"
            self._console.say(what)
            self._held = self._held or [([], Failure(None, what, 1, time.monotonic()))]
            self._release_failures()
        elif living >= least and (self._census.running or self._tally.finished or not self._hub_lost):
            self._held = [held for held in self._held if not set(held[0]).isdisjoint(world.members)]
        for rank in [rank for rank, sitter in self._sitters.items() if sitter.failure and not rank.running]:
            if goes_on:
                self._replace(rank)

    def _take_census(self) -> None:
        census = self._census
        for sitter in self._sitters.values():
            sitter.report = report = sitter.membership_file.read()
            if report and list(report.version) > census.age:
                census.age, census.expelled = list(report.version), report.expelled
                census.members = [card["id"] for card in report.cards]
        census.running, census.finished = [], []
        for rank, sitter in self._sitters.items():
            if sitter.name in self._tally.newest.expelled and not sitter.failure:
                rank.stop(signal.SIGKILL)
                what = "was left out by the others, as frozen, stuck or out of reach"
                sitter.failure = Failure(rank.number, what, 1, time.monotonic(), rank.where)
            if sitter.is_member and not sitter.failure:
                (census.running if rank.running else census.finished).append(sitter.name)
            elif sitter.is_member and sitter.name not in census.failed:
                census.failed.append(sitter.name)
        if (fields := dataclasses.asdict(census)) != self._announced:
            self._announced = fields
            self._hub.send("census", host=self._place.host_index, census=fields)

    def _hold(self, rank: Rank, sitter: _Sitter, failure: Failure, *, show: bool) -> None:
        sitter.is_reviewed = True
        if sitter.is_member:
            self._held.append(([sitter.name], failure))
        if show and (sitter.is_member or not failure.consequence):
            brief = dataclasses.replace(failure, detail=failure.message) if failure.consequence else failure
            self._console.report(in_full(brief))
        # It may be finishing a save, but its replacement does not wait for ever.
        asyncio.get_running_loop().call_later(self._spec.shutdown_timeout_s, rank.stop, signal.SIGKILL)

    def _release_failures(self) -> None:
        for _, failure in self._held:
            self._fail(failure)
        self._held = []

    def _replace(self, rank: Rank) -> None:
        sitter = self._sitters.pop(rank)
        self._ranks.remove(rank)
        rank.close()
        local_rank = sitter.local_rank
        self._false_starts[local_rank] = 0 if sitter.is_member else self._false_starts[local_rank] + 1
        if self._false_starts[local_rank] == _MAX_FALSE_STARTS:
            self._console.say(
                f"starting no more replacements for rank {rank.number}: {_MAX_FALSE_STARTS} failed to join"
            )
            return
        self._console.say(f"starting a replacement for rank {rank.number} (ranks left: {self._tally.living})")
        last = str(self._place.world_size - 1)  # so that it takes on none of the chores of rank 0
        self._start_rank(local_rank, f"{local_rank}.{self._started}", {"RANK": last, "ROLE_RANK": last})
