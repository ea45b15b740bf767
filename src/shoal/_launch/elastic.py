"""An attempt under --min-ranks: a rank's failure is held back while enough live, and the rank is replaced.

A held failure is dropped only once the others have regrouped without that rank. So a rank that fails after the job's
last collective, such as while it writes the result, still fails the job.

A *late* host is one that comes to a running job. All its ranks start as replacements.
"""

import asyncio
import contextlib
import copy
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import msgspec

from shoal._launch.attempt import Attempt, HubMessage
from shoal._launch.console import Console
from shoal._launch.control import ControlConnection
from shoal._launch.failures import Failure, Outcome, in_full
from shoal._launch.fork_server import ForkServer
from shoal._launch.hub_search import HubSearch
from shoal._launch.job_status import JobStatus
from shoal._launch.messages import LAUNCHER, HostLost, HostStatus, HubCloses
from shoal._launch.rank import Rank
from shoal._launch.spec import Assignment, Spec
from shoal._mesh.membership_file import MembershipFile, WorldView

_REVIEW_EVERY_S = 0.2
_MAX_FAILED_JOINS = 3
_FINDS_THE_JOB_S = 10.0  # for a launcher that has lost the others, and has no ranks in the job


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


class _Held(NamedTuple):
    failure: Failure
    members: list[str]  # those that were lost in it
    launcher: str = ""  # that was lost, and may come back


class ElasticAttempt(Attempt):
    def __init__(
        self,
        spec: Spec,
        place: Assignment,
        hub: ControlConnection,
        console: Console,
        folder: Path,
        scratch: Path,
        others: list[HostStatus],
    ) -> None:
        """`others` are the hosts of the running job, if this one is late."""
        super().__init__(spec, place, hub, console, folder)
        self._membership_folder = Path(tempfile.mkdtemp(prefix="members-", dir=scratch))
        self._processes: dict[Rank, _Process] = {}
        self._started = 0
        self._failed_joins: Counter[int] = Counter()  # in a row, by local rank
        self._status = HostStatus(LAUNCHER, place, spec.ranks)
        self._job = JobStatus(self._status, others)
        self._sent_status: HostStatus | None = None
        self._shared_view: WorldView | None = None
        self._held: list[_Held] = []
        self._is_watching = True
        self._is_late = bool(others)
        self._search = HubSearch(spec, self._job, console.say)
        self._hub_owner = place.hub
        self._in_sight_at = time.monotonic()
        if self._is_late:
            console.say(f"joining the running job as host {place.host_index}")
            self._share_view()

    async def run(self) -> Outcome:
        try:
            return await super().run()
        finally:
            self._search.stop_looking()
            await self._search.close()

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
        self._search.stop_looking()
        if not self._failures and not self._job.is_in_sight and not self._held:
            self._fail(Failure("this host has no ranks in the job, and has lost the launchers of the others"))
        if not any(failure.signal for failure in self._failures):
            self._release_failures()
        for rank, process in self._processes.items():
            if not process.is_member or (process.failure and not self._failures):
                rank.stop(signal.SIGKILL)
        await self._until(lambda: self._all_ended() or bool(self._failures))

    def _start_rank(self, local_rank: int, name: str, variables: dict[str, str]) -> Rank:
        self._started += 1
        replaces = self._is_late or self._started > self._spec.ranks
        file = MembershipFile.new(self._membership_folder, self._started, replacement=replaces)
        if replaces:  # not rank 0, so that it skips what a script does there only
            variables = variables | dict.fromkeys(("RANK", "ROLE_RANK"), str(self._place.world_size - 1))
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

    @property
    def _is_outside(self) -> bool:
        """Whether this is a late host, none of whose ranks has got into the job."""
        return self._is_late and not self._status.view

    def _fail(self, failure: Failure) -> None:
        if self._is_outside:  # which is no reason to stop the others
            self._hub.close()
        super()._fail(failure)

    async def _follow_hub(self) -> None:
        while True:
            try:
                while not isinstance(message := await self._hub.receive(HubMessage), HubCloses):
                    self._on_hub_message(message)
                    if self._outcome:
                        return self._changed.set()
            except ConnectionError as error:
                if not (self._is_outside and self._failures):
                    self._on_host_lost(self._hub_owner, f"lost the launcher of {self._hub_host()}: {error}")
            self._hub.close()
            self._job.lose_hub()
            self._hub_lost = True
            self._changed.set()
            if not self._is_watching or self._failures:
                return
            hub, admitted = await self._search.find()
            if not self._is_watching or self._failures:  # a failure of this host's own is none of the job's
                return hub.close()
            self._hub, self._hub_owner, self._hub_lost, self._sent_status = hub, admitted.place.hub, False, None
            for status in admitted.others:
                self._on_status(status)

    def _hub_host(self) -> str:
        place = self._job.place_of(self._hub_owner)
        return f"host {place.host_index} (at {place.own_address})" if place else f"host 0 (at {self._place.address})"

    def _on_hub_message(self, message: HubMessage) -> None:
        match message:
            case HostStatus():
                if self._job.view and not message.running and not self._job.place_of(message.launcher):
                    self._console.say(f"host {message.place.host_index} joins the job")
                self._on_status(message)
            case HostLost(launcher, what):
                self._on_host_lost(launcher, what)
            case _:
                super()._on_hub_message(message)

    def _on_status(self, status: HostStatus) -> None:
        self._job.update(status)
        self._held = [held for held in self._held if held.launcher != status.launcher]
        self._changed.set()

    def _on_host_lost(self, launcher: str, what: str) -> None:
        if self._is_watching:
            self._update_status()
        lost = self._job.lose(launcher)
        if self._is_watching and self._job.view:
            self._console.say(what)
            self._held.append(_Held(Failure(what), lost, launcher))
            self._changed.set()
        elif self._job.members.intersection(lost) or not self._job.view:
            self._fail(Failure(what))  # this host is done, but that one was not

    def _is_over(self) -> bool:
        if self._job.is_in_sight:
            self._in_sight_at = time.monotonic()
            return not self._status.running and bool(self._job.finished)
        return time.monotonic() > self._in_sight_at + _FINDS_THE_JOB_S

    def _review(self) -> None:
        """Holds new failures, releases them if too few ranks live, drops those that a regroup has dealt with."""
        self._update_status()
        self._share_view()
        members, living, least = self._job.members, self._job.living, self._spec.min_ranks
        is_well = bool(members) and living >= least and self._job.is_in_sight
        goes_on = is_well and not self._failures and not self._is_over()
        for rank, process in self._processes.items():
            if process.failure and not process.is_reviewed:
                self._hold(rank, process, process.failure, show=goes_on)
        if not members:
            self._release_failures()
        elif living < least and not self._failures:
            what = f"too few ranks are left: {living}, and --min-ranks is {least}"
            self._console.say(what)
            self._held = self._held or [_Held(Failure(what), [])]
            self._release_failures()
        elif is_well:
            self._held = [held for held in self._held if members.intersection(held.members)]
        for rank, process in list(self._processes.items()):
            if goes_on and process.failure and not rank.running:
                self._replace(rank)
        if self._is_outside and not self._processes and not self._failures:
            self._fail(Failure("none of this host's ranks could join the job, which goes on without them"))

    def _share_view(self) -> None:
        """For replacements, as no rank of this host may be in the newest world."""
        if (view := self._job.view) and view is not self._shared_view:
            self._shared_view = view
            MembershipFile.of_launcher(self._membership_folder).write(msgspec.structs.replace(view, own=""))

    def _update_status(self) -> None:
        status = self._status
        for process in self._processes.values():
            process.view = view = process.membership_file.read()
            if view and (not status.view or view.version > status.view.version):
                status.view = view
        status.running, status.finished = [], []
        expelled = view.expelled if (view := self._job.view) else []
        for rank, process in self._processes.items():
            if process.name in expelled and not process.failure:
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
            self._held.append(_Held(failure, [process.name]))
        if show and (process.is_member or not failure.consequence):
            brief = msgspec.structs.replace(failure, detail=failure.message) if failure.consequence else failure
            self._console.report(in_full(brief))
        # It may be finishing a save, but its replacement does not wait for ever.
        asyncio.get_running_loop().call_later(self._spec.shutdown_timeout_s, rank.stop, signal.SIGKILL)

    def _release_failures(self) -> None:
        for held in self._held:
            self._fail(held.failure)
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
        self._start_rank(local_rank, f"{local_rank}.{self._started}", {})
