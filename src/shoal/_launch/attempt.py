"""One start of this host's ranks, until every rank of the job has ended: when to stop them, and how."""

import asyncio
import contextlib
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shoal import _wording
from shoal._launch import environment, guard
from shoal._launch.channel import Channel
from shoal._launch.console import Console
from shoal._launch.failures import Failure, Verdict, first_cause, judge, signal_name
from shoal._launch.notice import Notice
from shoal._launch.prompts import Prompts
from shoal._launch.rank import Rank
from shoal._launch.roster import pack_failure, unpack_failure
from shoal._launch.spare import Spare
from shoal._launch.spec import Placement, Spec

_PEERS_NOTICE_S = 1  # after a failure, for the other ranks to notice it and end by themselves
_CAUSE_SHOWS_S = 5  # after a rank has lost a peer, for that peer to show why it left
_QUIET_S = 3  # an ordinary exit from torch takes a while, and needs no word
_LEFTOVERS_END_S = 2


class Attempt:
    def __init__(self, spec: Spec, place: Placement, hub: Channel, console: Console, run_id: str, folder: Path) -> None:
        """Each rank gets a folder of its own in `folder`."""
        self._spec = spec
        self._place = place
        self._hub = hub
        self._console = console
        self._folder = folder
        self._variables = environment.job_variables(spec, place, run_id)
        self._prompts = Prompts(console)
        self._ranks: list[Rank] = []
        self._spare: Spare | None = None
        self._failures: list[Failure] = []
        self._verdict: Verdict | None = None
        self._hub_lost = False
        self._notice = Notice(console.say)
        self._changed = asyncio.Event()
        self._stop_signal = 0  # what the ranks were told to stop with
        self._stopped_a_rank = False
        self._hurry = False

    async def run(self) -> Verdict:
        with contextlib.ExitStack() as cleanup:
            for resource in (self._hub, self._notice, self._prompts):
                cleanup.callback(resource.close)
            cleanup.callback(asyncio.create_task(self._follow_hub()).cancel)
            cleanup.callback(self._close_ranks)
            for local_rank in range(self._spec.ranks):
                self._start_rank(local_rank, str(local_rank), {})
            await self._watch_ranks()
            await self._stop_ranks()
            await self._end_leftovers()
            self._hub.send("done", stopped=self._stopped_a_rank)
            await self._until(lambda: self._verdict is not None or self._hub_lost or self._hurry)
        return self._verdict or judge(self._failures)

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
        if number in guard.STOPPING or number == signal.SIGPIPE:
            self._stop_for(number)
            return True
        for rank in self._running():
            if number == signal.SIGWINCH:
                rank.resize()
            rank.signal(signal.SIGSTOP if number == signal.SIGTSTP else number)
        return False

    def _start_rank(self, local_rank: int, name: str, variables: dict[str, str]) -> Rank:
        """`name` is that of its folder, and `variables` go over the usual ones."""
        rank = Rank(self._spec, self._place, local_rank, self._console, self._on_report)
        self._ranks.append(rank)
        folder = self._folder / name
        folder.mkdir(parents=True)
        usual = self._variables | environment.rank_variables(self._place, local_rank, folder)
        rank.start(usual | variables, folder if self._spec.log_dir else None, self._spare)
        return rank

    async def _watch_ranks(self) -> None:
        """Returns when the ranks have ended, or must be stopped."""
        await self._until(lambda: self._all_ended() or bool(self._failures))

    def _close_ranks(self) -> None:
        for rank in self._ranks:
            rank.close()

    def _stop_for(self, number: int) -> None:
        if number == signal.SIGINT and self._stop_signal:
            self._hurry = True
        who = "the launcher" if self._spec.one_host else f"the launcher on {socket.gethostname()}"
        why = "lost the reader of its output" if number == signal.SIGPIPE else f"got {signal_name(number)}"
        passed_on = signal.SIGTERM if number == signal.SIGPIPE else number
        self._fail(
            Failure(None, f"the job stopped because {who} {why}", 128 + number, time.monotonic(), signal=passed_on)
        )

    def _on_report(self, rank: Rank, kind: str, fields: Any) -> None:
        if kind == "failed":
            self._on_rank_failed(rank, fields)
        elif kind == "asks":
            self._prompts.ask(rank, fields["debugger"])
        else:
            self._prompts.give_back(rank)

    def _on_rank_failed(self, rank: Rank, failure: Failure) -> None:
        self._fail(failure)

    def _on_host_lost(self, index: int, failure: Failure) -> None:
        self._note(failure)

    def _fail(self, failure: Failure) -> None:
        self._hub.send("failed", **pack_failure(failure))
        self._note(failure)

    def _note(self, failure: Failure) -> None:
        self._failures.append(failure)
        if failure.signal and not self._stop_signal:
            self._tell_to_stop(failure.signal)
        self._changed.set()

    async def _follow_hub(self) -> None:
        try:
            while self._verdict is None:
                self._on_hub_message(*await self._hub.receive())
        except ConnectionError as error:
            self._hub_lost = True
            what = f"lost the launcher of host 0 (at {self._place.address}): {error}"
            self._on_host_lost(0, Failure(None, what, 1, time.monotonic()))
        self._changed.set()

    def _on_hub_message(self, kind: str, fields: dict[str, Any]) -> None:
        if kind == "failed":
            self._note(unpack_failure(fields))
        elif kind == "waiting":
            self._notice.update(fields["text"])
        else:
            self._verdict = Verdict(**fields)

    async def _stop_ranks(self) -> None:
        def settled() -> bool:
            return self._all_ended() or bool(self._stop_signal)

        if self._all_ended():
            return
        await self._until(settled, _PEERS_NOTICE_S)
        await self._until(lambda: settled() or not first_cause(self._failures).consequence, _CAUSE_SHOWS_S)
        await self._outwait_debugger(settled)
        if not settled():
            self._tell_to_stop(signal.SIGTERM)
        patience_s = self._spec.shutdown_timeout_s
        if not await self._until(self._needs_no_patience, min(_QUIET_S, patience_s)) and patience_s > _QUIET_S:
            self._console.say(f"{self._running_names()} may take {patience_s:g} s to end; Ctrl-C kills now")
            await self._until(self._needs_no_patience, patience_s - _QUIET_S)
        await self._outwait_debugger(self._needs_no_patience)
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

    async def _outwait_debugger(self, enough: Callable[[], bool]) -> None:
        while self._prompts.debugged_rank and not enough() and self._stop_signal in (0, signal.SIGINT):
            await self._until(enough, 0.2)

    async def _end_leftovers(self) -> None:
        """What the ranks left running, such as multiprocessing's tracker, gets a moment to tidy up."""
        guard.signal_children(signal.SIGTERM)
        await self._until(lambda: not guard.has_children() or self._hurry, _LEFTOVERS_END_S)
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

    def _needs_no_patience(self) -> bool:
        return self._all_ended() or self._hurry
