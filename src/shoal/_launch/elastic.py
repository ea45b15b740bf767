"""An attempt under --min-ranks: a rank's failure is held back while enough live, and the rank is replaced.

A held failure is dropped only once the others have regrouped without that rank. So a rank that fails after the job's
last collective, such as while it writes the result, still fails the job.
"""

import asyncio
import contextlib
import copy
import signal
import tempfile
from collections import Counter
from pathlib import Path

import msgspec

from shoal._launch.attempt import Attempt, HubMessage
from shoal._launch.console import Console
from shoal._launch.control import ControlConnection
from shoal._launch.failures import Failure, in_full
from shoal._launch.fork_server import ForkServer
from shoal._launch.messages import HostStatus
from shoal._launch.rank import Rank
from shoal._launch.spec import Assignment, Spec
from shoal._mesh.membership_file import MembershipFile, WorldView

_REVIEW_EVERY_S = 0.2
_MAX_FAILED_JOINS = 3


class _Process(msgspec.Struct):
    """A process of this host, as the job knows it."""

    local_rank: int
    membership_file: MembershipFile
    view: WorldView | None = None
    failure: Failure | None = None
    is_reviewed: bool = False  # whether its failure has been acted on

    @property
    def name(self) -> str:
        return self.view.own if self.view else str(self.membership_file.path)

    @property
    def is_member(self) -> bool:
        return bool(self.view) or not self.membership_file.is_replacement


class _JobStatus:
    """Which members are alive, summed over the hosts' statuses."""

    def __init__(self, own: HostStatus) -> None:
        self.hosts = {own.host: own}

    @property
    def newest(self) -> HostStatus:
        return max(self.hosts.values(), key=lambda status: status.version)

    @property
    def finished(self) -> set[str]:
        return {member for status in self.hosts.values() for member in status.finished}

    @property
    def living(self) -> int:
        """A rank that has finished successfully counts, and a replacement does once it has joined."""
        failed = {member for status in self.hosts.values() for member in status.failed}
        return len(set(self.newest.members) - failed | self.finished)

    def lose_host(self, index: int) -> list[str]:
        """Returns the members that were running there."""
        status = self.hosts.setdefault(index, HostStatus(index))
        lost, status.running = status.running, []
        status.failed += lost
        return lost


class ElasticAttempt(Attempt):
    def __init__(
        self, spec: Spec, place: Assignment, hub: ControlConnection, console: Console, folder: Path, scratch: Path
    ) -> None:
        super().__init__(spec, place, hub, console, folder)
        self._membership_folder = Path(tempfile.mkdtemp(prefix="members-", dir=scratch))
        self._processes: dict[Rank, _Process] = {}
        self._started = 0
        self._failed_joins: Counter[int] = Counter()  # in a row, by local rank
        self._status = HostStatus(place.host_index)
        self._job = _JobStatus(self._status)
        self._sent_status: HostStatus | None = None
        self._held: list[tuple[list[str], Failure]] = []  # each with the members that were lost in it
        self._is_watching = True

    async def _watch_ranks(self) -> None:
        spec = self._spec
        with contextlib.ExitStack() as cleanup:
            if spec.python:
                variables = self._variables | MembershipFile.new(self._membership_folder, 0, replacement=True).variables
                self._fork_server = ForkServer(spec.python, spec.command, variables)
                cleanup.callback(self._fork_server.close)
            self._review()
            while not self._failures and not self._is_over():
                self._changed.clear()
                await self._until(self._changed.is_set, _REVIEW_EVERY_S)
                self._review()
        self._is_watching = False
        if not any(failure.signal for failure in self._failures):
            self._release_failures()
        for rank, process in self._processes.items():
            if not process.is_member or (process.failure and not self._failures):
                rank.stop(signal.SIGKILL)
        await self._until(lambda: self._all_ended() or bool(self._failures))

    def _start_rank(self, local_rank: int, name: str, variables: dict[str, str]) -> Rank:
        self._started += 1
        file = MembershipFile.new(self._membership_folder, self._started, replacement=self._started > self._spec.ranks)
        rank = super()._start_rank(local_rank, name, variables | file.variables)
        self._processes[rank] = _Process(local_rank, file)
        return rank

    def _on_rank_failed(self, rank: Rank, failure: Failure) -> None:
        process = self._processes[rank]
        if self._is_watching:
            process.failure = process.failure or failure
            self._changed.set()
        elif process.is_member:
            self._fail(failure)

    def _on_hub_message(self, message: HubMessage) -> None:
        if isinstance(message, HostStatus):
            self._job.hosts[message.host] = message
            self._changed.set()
        else:
            super()._on_hub_message(message)

    def _on_host_lost(self, index: int, failure: Failure) -> None:
        if self._is_watching and self._job.newest.members:
            self._console.say(failure.what)
            self._held.append((self._job.lose_host(index), failure))
            self._changed.set()
        elif self._job.lose_host(index) or not self._job.newest.members:
            self._fail(failure)  # this host is done, but that one was not

    def _is_over(self) -> bool:
        return not self._status.running and (bool(self._job.finished) or self._hub_lost)

    def _review(self) -> None:
        """Holds new failures, releases them if too few ranks live, drops those that a regroup has dealt with."""
        self._update_status()
        world, living, least = self._job.newest, self._job.living, self._spec.min_ranks
        goes_on = bool(world.members) and living >= least and not self._failures and not self._is_over()
        for rank, process in self._processes.items():
            if process.failure and not process.is_reviewed:
                self._hold(rank, process, process.failure, show=goes_on)
        if not world.members:
            self._release_failures()
        elif living < least and not self._failures:
            what = f"too few ranks are left: {living}, and --min-ranks is {least}"
            self._console.say(what)
            self._held = self._held or [([], Failure(what))]
            self._release_failures()
        elif living >= least and (self._status.running or self._job.finished or not self._hub_lost):
            self._held = [held for held in self._held if not set(held[0]).isdisjoint(world.members)]
        for rank, process in list(self._processes.items()):
            if goes_on and process.failure and not rank.running:
                self._replace(rank)

    def _update_status(self) -> None:
        status = self._status
        for process in self._processes.values():
            process.view = view = process.membership_file.read()
            if view and view.version > status.version:
                status.version, status.expelled = view.version, view.expelled
                status.members = [member.id for member in view.members]
        status.running, status.finished = [], []
        for rank, process in self._processes.items():
            if process.name in self._job.newest.expelled and not process.failure:
                rank.stop(signal.SIGKILL)
                what = "was left out by the others, as frozen, stuck or out of reach"
                process.failure = Failure(what, rank=rank.number, where=rank.where)
            if process.is_member and not process.failure:
                (status.running if rank.running else status.finished).append(process.name)
            elif process.is_member and process.name not in status.failed:
                status.failed.append(process.name)
        if status != self._sent_status:
            self._sent_status = copy.deepcopy(status)
            self._hub.send(status)

    def _hold(self, rank: Rank, process: _Process, failure: Failure, *, show: bool) -> None:
        process.is_reviewed = True
        if process.is_member:
            self._held.append(([process.name], failure))
        if show and (process.is_member or not failure.consequence):
            brief = msgspec.structs.replace(failure, detail=failure.message) if failure.consequence else failure
            self._console.report(in_full(brief))
        # It may be finishing a save, but its replacement does not wait for ever.
        asyncio.get_running_loop().call_later(self._spec.shutdown_timeout_s, rank.stop, signal.SIGKILL)

    def _release_failures(self) -> None:
        for _, failure in self._held:
            self._fail(failure)
        self._held = []

    def _replace(self, rank: Rank) -> None:
        process = self._processes.pop(rank)
        self._ranks.remove(rank)
        rank.close()
        local_rank = process.local_rank
        self._failed_joins[local_rank] = 0 if process.is_member else self._failed_joins[local_rank] + 1
        if self._failed_joins[local_rank] == _MAX_FAILED_JOINS:
            self._console.say(
                f"starting no more replacements for rank {rank.number}: {_MAX_FAILED_JOINS} failed to join"
            )
            return
        self._console.say(f"starting a replacement for rank {rank.number} (ranks left: {self._job.living})")
        last = str(self._place.world_size - 1)  # not 0, so that it skips what a script does on rank 0 only
        self._start_rank(local_rank, f"{local_rank}.{self._started}", {"RANK": last, "ROLE_RANK": last})
