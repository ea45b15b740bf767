"""One start of this host's ranks, until every rank of the job has ended: when to stop them, and how."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable
from pathlib import Path

from shoal import _wording
from shoal._diagnosis import summary
from shoal._launch import environment, guard
from shoal._launch.console import Console
from shoal._launch.control import ControlConnection
from shoal._launch.failures import Failure, Outcome, first_cause, signal_name, summarize
from shoal._launch.fork_server import ForkServer
from shoal._launch.messages import Done, Failed, HostLost, HostStatus, HubCloses, Waiting
from shoal._launch.notice import WaitNotice
from shoal._launch.prompts import Prompts
from shoal._launch.rank import PromptEnds, PromptStarts, Rank, RankEvent
from shoal._launch.spec import Assignment, Spec

HubMessage = Failed | Waiting | Outcome | HostStatus | HostLost | HubCloses

_PEERS_NOTICE_S = 1  # after a failure, for the other ranks to notice it and end by themselves
_CAUSE_SHOWS_S = 5  # after a rank has lost a peer, for that peer's own failure to be reported
_QUIET_S = 3  # torch takes a while to exit, so say nothing about a slow shutdown before this
_LEFTOVERS_END_S = 2


class Attempt:
    def __init__(self, spec: Spec, place: Assignment, hub: ControlConnection, console: Console, folder: Path) -> None:
        """Each rank gets a folder of its own in `folder`."""
        self._spec = spec
        self._place = place
        self._hub = hub
        self._console = console
        self._folder = folder
        self._variables = environment.job_variables(spec, place)
        if spec.summary:
            self._variables["SHOAL_RUN_SUMMARY"] = str(folder)
        self._prompts = Prompts(console)
        self._ranks: list[Rank] = []
        self._fork_server: ForkServer | None = None
        self._failures: list[Failure] = []
        self._outcome: Outcome | None = None
        self._hub_lost = False
        self._notice = WaitNotice(console.say)
        self._changed = asyncio.Event()
        self._stop_signal = 0  # what the ranks were told to stop with
        self._stopped_a_rank = False
        self._kill_now = False

    async def run(self) -> Outcome:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(lambda: self._hub.close())  # by then it may be another
            for resource in (self._notice, self._prompts):
                cleanup.callback(resource.close)
            cleanup.callback(asyncio.create_task(self._follow_hub()).cancel)
            cleanup.callback(self._close_ranks)
            for local_rank in range(self._spec.ranks):
                self._start_rank(local_rank, str(local_rank), {})
            await self._watch_ranks()
            await self._stop_ranks()
            await self._end_leftovers()
            for each in summary.collect(self._folder):
                self._hub.send(each)
            self._hub.send(Done(self._stopped_a_rank))
            await self._until(lambda: self._outcome is not None or self._hub_lost or self._kill_now)
        return self._outcome or summarize(self._failures)

    def on_exit(self, pid: int, code: int) -> None:
        for rank in self._running():
            if rank.pid == pid:
                rank.on_exit(code)
                self._prompts.give_back(rank)
        self._changed.set()

    def on_signal(self, number: int) -> bool:
        """Acts on a signal to the launcher, and returns whether it ends the job."""
        if number == signal.SIGINT and (debugged := self._prompts.debugged_rank):
            debugged.signal(number)
            return False
        if number in self._spec.stop_signals or number == signal.SIGPIPE:
            self._stop_for(number)
            return True
        for rank in self._running():
            if number == signal.SIGWINCH:
                rank.resize()
            rank.signal(signal.SIGSTOP if number == signal.SIGTSTP else number)
        return False

    def _start_rank(self, local_rank: int, name: str, variables: dict[str, str]) -> Rank:
        """`name` names the rank's folder, and `variables` override the usual ones."""
        rank = Rank(self._spec, self._place, local_rank, self._console, self._on_rank_event)
        self._ranks.append(rank)
        folder = self._folder / name
        folder.mkdir(parents=True)
        usual = self._variables | environment.rank_variables(self._spec, self._place, local_rank, folder)
        rank.start(usual | variables, folder if self._spec.log_dir else None, self._fork_server)
        return rank

    async def _watch_ranks(self) -> None:
        """Returns when the ranks have ended, or must be stopped."""
        await self._until(lambda: self._all_ended() or bool(self._failures))

    def _close_ranks(self) -> None:
        for rank in self._ranks:
            rank.close()

    def _stop_for(self, number: int) -> None:
        if number == signal.SIGINT and self._stop_signal:
            self._kill_now = True
        who = "the launcher" if self._spec.one_host else f"the launcher on {socket.gethostname()}"
        why = "lost the reader of its output" if number == signal.SIGPIPE else f"got {signal_name(number)}"
        passed_on = signal.SIGTERM if number == signal.SIGPIPE else number
        self._fail(Failure(f"the job stopped because {who} {why}", 128 + number, signal=passed_on))

    def _on_rank_event(self, rank: Rank, event: RankEvent) -> None:
        match event:
            case Failure():
                self._on_rank_failed(rank, event)
            case PromptStarts(debugger):
                self._prompts.ask(rank, debugger)
            case PromptEnds():
                self._prompts.give_back(rank)

    def _on_rank_failed(self, rank: Rank, failure: Failure) -> None:
        self._fail(failure)

    def _fail(self, failure: Failure) -> None:
        self._hub.send(Failed(failure))
        self._note(failure)

    def _note(self, failure: Failure) -> None:
        self._failures.append(failure)
        if failure.signal and not self._stop_signal:
            self._tell_to_stop(failure.signal)
        self._changed.set()

    async def _follow_hub(self) -> None:
        try:
            while self._outcome is None:
                self._on_hub_message(await self._hub.receive(HubMessage))
        except ConnectionError as error:
            self._hub_lost = True
            self._note(Failure(f"lost the launcher of host 0 (at {self._place.address}): {error}"))
        self._changed.set()

    def _on_hub_message(self, message: HubMessage) -> None:
        match message:
            case Failed():
                self._note(message.on_local_clock())
            case Waiting(text):
                self._notice.update(text)
            case Outcome():
                self._outcome = message

    async def _stop_ranks(self) -> None:
        def settled() -> bool:
            return self._all_ended() or bool(self._stop_signal)

        if self._all_ended():
            return
        await self._until(settled, _PEERS_NOTICE_S)
        await self._until(lambda: settled() or not first_cause(self._failures).consequence, _CAUSE_SHOWS_S)
        await self._wait_for_debugger(settled)
        if not settled():
            self._tell_to_stop(signal.SIGTERM)
        grace_s = self._spec.shutdown_timeout_s
        if not await self._until(self._done_waiting, min(_QUIET_S, grace_s)) and grace_s > _QUIET_S:
            self._console.say(f"{self._running_names()} may take {grace_s:g} s to end; Ctrl-C kills now")
            await self._until(self._done_waiting, grace_s - _QUIET_S)
        await self._wait_for_debugger(self._done_waiting)
        if not self._all_ended():
            self._console.say(f"killing {self._running_names()}")
            for rank in self._running():
                rank.stop(signal.SIGKILL)
            await self._until(self._all_ended, 10)  # a rank that is stuck in the kernel may never end

    def _tell_to_stop(self, number: int) -> None:
        self._stop_signal = number
        for rank in self._running():
            if not rank.failed:  # one that failed is on its way out, and may be finishing a save
                rank.stop(number)
                self._stopped_a_rank = True

    async def _wait_for_debugger(self, enough: Callable[[], bool]) -> None:
        while self._prompts.debugged_rank and not enough() and self._stop_signal in (0, signal.SIGINT):
            await self._until(enough, 0.2)

    async def _end_leftovers(self) -> None:
        """Processes that the ranks left, such as multiprocessing's resource tracker, get a moment to clean up."""
        guard.signal_children(signal.SIGTERM)
        await self._until(lambda: not guard.has_children() or self._kill_now, _LEFTOVERS_END_S)
        guard.kill_descendants()

    async def _until(self, condition: Callable[[], bool], timeout_s: float | None = None) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    self._changed.clear()
                    await self._changed.wait()
        return condition()

    def _running(self) -> list[Rank]:
        return [rank for rank in self._ranks if rank.running]

    def _running_names(self) -> str:
        return _wording.ranks(rank.number for rank in self._running())

    def _all_ended(self) -> bool:
        return not self._running()

    def _done_waiting(self) -> bool:
        return self._all_ended() or self._kill_now
