"""Follows the groups that torch makes and ends, and looks at them twice a second.

No error of watching reaches the program, and the program waits for it only as it leaves a group, for a bounded time.
"""

import asyncio
import contextlib
import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

import msgspec
import torch.distributed as dist

from shoal._core import hooks
from shoal._diagnosis.monitor import Monitor
from shoal._diagnosis.oplog import OpRecord
from shoal._errors import Fault
from shoal._group.world import default_group
from shoal._lifecycle import exits, forks
from shoal._mesh.node import Node
from shoal._mesh.peer import Peer
from shoal._torch import callbacks
from shoal._torch import watch as private
from shoal._watch import methods
from shoal._watch.comparison import Comparison
from shoal._watch.groups import WatchedGroup
from shoal._watch.leaving import Leaving
from shoal._watch.log import Clock, WatchedLog
from shoal._watch.meeting import Meeting, Met
from shoal._watch.recorder import Recorder
from shoal._watch.threads import Threads
from shoal._watch.verdicts import Verdicts

TICK_S = 0.5
_STALLED_S = 1.0  # with no op started or finished in this process
_LONG_STALL_S = 10.0
_READING_SHARE = 0.005  # of a healthy job's time, at most, goes to reading the recorder
_SHORTEST_READING_PERIOD_S = 2.0
_LEAVING_S = 5.0
_UNSENT_BYTES = 1 << 20

_log = logging.getLogger("shoal")

_watcher: "Watcher | None" = None
_inherited: list["Watcher"] = []  # kept alive: their clean-up would act on the parent's epoll


class GiveUp(msgspec.Struct):
    """One rank can no longer watch. The others stop too, or they would take it for absent."""


class Watcher:
    """One for each process, from its first watched group on. The methods for groups run on the program's threads."""

    def __init__(self, stops: bool) -> None:
        self._node = node = Node.acquire()
        self._monitor = Monitor.of(node)
        self._groups: dict[int, WatchedGroup] = {}  # by the id of torch's
        self._world: Meeting | Met | None = None
        self._last_log: WatchedLog | None = None  # a world's, if there has been one
        self._recorders: dict[str, Recorder] = {}
        self._unsent: dict[hooks.Backend, bytes] = {}
        self._clock = Clock()
        self._threads = Threads()
        self._is_off = False
        self._reading_period = 0
        self._verdicts = Verdicts(node, self._monitor, stops, self.give_up)
        self._comparison = Comparison(node, self._monitor, self._flush)
        self._leaving = Leaving(node, self._monitor, self._comparison, self._verdicts)
        self._monitor.reporter.find_collective = self._find_collective
        self._monitor.reporter.before_totals.append(self._flush)
        self._monitor.reporter.find_free_agents = callbacks.describe_pending
        node.liveness.may_wait_for_ever = lambda: not stops and node.users == 1
        node.control.on(GiveUp, self._on_give_up)
        self._abort_fd = hooks.listen_for_abort()
        node.loop.on_readable(self._abort_fd, self._on_abort)
        node.loop.spawn(self._run())
        default_group.before_stopping.append(self._drop_all)
        exits.at_exit(exits.Stage.CALLS, _on_exit)
        exits.also_at_os_exit()

    def add(self, name: str, group: dist.ProcessGroup, backends: list[private.ForeignBackend]) -> None:
        if self._is_off:
            return
        watched = WatchedGroup(name, group, backends, self._recorder, self._monitor.reporter.tally, self._on_freed)
        self._monitor.reporter.watched_threads.add(threading.get_native_id())
        if self._world and not watched.is_world:
            watched.meeting = self._world
        elif watched.is_world and default_group.opened:
            self._world = watched.meeting = Met(default_group.opened)
            watched.has_own_meeting = True
        else:
            store, timeout_s = private.store_of(group), max(backend.timeout_s for backend in backends)
            watched.meeting = Meeting(self._node, store, watched.rank, timeout_s, watched.ranks, self._on_met)
            watched.has_own_meeting = True
            self._world = watched.meeting if watched.is_world else None
        watched.meeting.subgroups[name] += 1
        watched.serial = watched.meeting.subgroups[name]
        self._groups[watched.key] = watched

    def end(self, group: dist.ProcessGroup, shut_down: Callable[[], None], aborted: bool) -> None:
        """NCCL's shutdown waits for the GPU, perhaps for ever. So an error is told first, and a plain leave after."""
        if (watched := self._groups.get(id(group))) is None:
            return shut_down()
        error = exits.exception_in_flight()
        in_handler = error is not None and error is sys.exception() and not isinstance(error, SystemExit)
        with self._guarded():
            watched.meeting.wait()
            self._wait_for(self._examine([watched], error))
            if error or aborted:
                self._wait_for(self._leave([watched], error, aborted, in_handler))
        try:
            shut_down()
        finally:
            with self._guarded():
                self._wait_for(self._leave([watched], error, aborted, in_handler))
            self._drop(watched)

    def exit(self) -> None:
        error = exits.exception_in_flight()
        with self._guarded():
            for watched in list(self._groups.values()):
                watched.meeting.wait()
            self._wait_for(self._leave_all(error))
        self._is_off = True
        hooks.allow_abort()
        self._drop_all()

    def give_up(self, why: str) -> None:
        """From any thread."""
        if not self._is_off:
            self._is_off = True
            _log.warning("shoal: watching has stopped, and the job goes on without it: %s", why)
            self._node.loop.call_soon(self._node.control.flood, f"give up {self._node.me.id}", GiveUp())

    @property
    def _logs(self) -> list[WatchedLog]:
        return [log for watched in list(self._groups.values()) for log in watched.logs]

    def _recorder(self, library: str) -> Recorder:
        if library not in self._recorders:
            self._recorders = {**self._recorders, library: Recorder(library)}
        return self._recorders[library]

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _log.debug("watching failed", exc_info=True)
            self.give_up(repr(error))

    def _wait_for(self, coroutine: Coroutine[Any, Any, None]) -> None:
        if self._is_off or self._node.closed or self._node.loop.is_current:
            return coroutine.close()
        future = self._node.loop.submit(coroutine)
        with contextlib.suppress(TimeoutError):
            future.result(_LEAVING_S)
        future.cancel()

    def _drop(self, watched: WatchedGroup) -> None:
        self._groups.pop(watched.key, None)
        self._node.loop.call_soon(self._close_logs, watched)
        if watched.is_world and watched.meeting is self._world:
            self._world = None
        watched.unhook()

    def _drop_all(self) -> None:
        for watched in list(self._groups.values()):
            self._drop(watched)

    def _on_freed(self, watched: WatchedGroup) -> None:
        """torch's group has gone with no shutdown, and its address may soon be another's."""
        if self._groups.get(watched.key) is watched and not self._node.inherited:
            self._node.loop.spawn(self._leave([watched], None, False, False))
            self._drop(watched)

    def _on_met(self, error: Exception | None) -> None:
        if error:
            self.give_up(f"the ranks could not meet: {error}")
        else:
            self._node.loop.call_soon(self._open_logs)

    # The rest runs on the mesh's thread.

    async def _run(self) -> None:
        with self._guarded():
            while not self._is_off:
                self._tick()
                await asyncio.sleep(TICK_S - time.time() % TICK_S)

    def _tick(self) -> None:
        self._clock.tick()
        self._open_logs()
        logs = self._logs
        for each in self._recorders.values():
            each.poll()
        still_s = time.monotonic() - max((each.changed_at for each in self._recorders.values()), default=0)
        if still_s > 0.1 and any(recorder.is_busy for recorder in self._recorders.values()):
            self._threads.sample()
        else:
            self._threads.forget()
        is_due = self._is_reading_due()
        for log in logs:
            if (recorder := log.source.recorder) is None:
                continue
            is_blocked = log.source.on_gpu or self._threads.main_is_idle or still_s > _LONG_STALL_S
            if recorder.is_stale and recorder.is_busy and still_s >= _STALLED_S - 0.1 and is_blocked:
                log.read(in_trouble=True)
            elif is_due and self._comparison.wants_read(log):
                log.read(max_age_s=0.05)  # one read serves all groups
        self._flush()
        hooks.forget_freed_works()
        for log in logs:
            log.keep_parted()
        if any(log.has_stalled for log in logs):
            self._monitor.on_stall()

    def _is_reading_due(self) -> bool:
        """At multiples of a power of two seconds, so that the ranks pause together and not in turn."""
        least_s = sum(recorder.cost_s for recorder in self._recorders.values()) / _READING_SHARE
        period_s = 2 ** math.ceil(math.log2(max(least_s, _SHORTEST_READING_PERIOD_S)))
        period = int(time.time() // period_s * period_s)
        is_due, self._reading_period = period > self._reading_period, max(period, self._reading_period)
        return is_due

    def _flush(self) -> None:
        """Counts the new calls, and has them compared. Those of a group whose ranks have yet to meet are kept."""
        digests, lines = hooks.take_new()
        counters = {calls: counter for each in list(self._groups.values()) for calls, counter in each.counters.items()}
        for call, number, elements in lines:
            if counter := counters.get(call.backend):
                counter.add_hooked(call, number, elements)
        for call, seconds in hooks.take_blocked():
            self._monitor.reporter.tally.add_waiting(call.site, call.kind, seconds)
        for calls, digest in digests:
            if calls in counters and len(unsent := self._unsent.get(calls, b"")) < _UNSENT_BYTES:
                counters[calls].note_digest(digest)
                self._unsent[calls] = unsent + digest
        for log in self._logs:
            if counter := counters.get(log.source.calls):
                counter.add_recorded(log)
            self._comparison.send(log, self._unsent.pop(log.source.calls, b""))
        self._unsent = {calls: digest for calls, digest in self._unsent.items() if calls in counters}

    def _open_logs(self) -> None:
        for watched in list(self._groups.values()):
            roster = watched.meeting.roster
            if self._is_off or watched.is_open or not roster or not (ranks := watched.ranks()):
                continue
            watched.is_open = True
            members = roster.peers if watched.has_own_meeting else [roster.peers[rank] for rank in ranks]
            for source in watched.sources:
                place = watched.log_id(roster.token, source), roster.token, watched.title, members, ranks, watched.rank
                watched.logs.append(log := WatchedLog(*place, source, self._clock, self._threads, self._announce))
                self._comparison.open(log)
                self._monitor.open(log)
                if watched.has_own_meeting:
                    self._last_log = log

    def _close_logs(self, watched: WatchedGroup) -> None:
        logs, watched.logs, watched.is_open = watched.logs, [], True
        for log in logs:
            self._comparison.close(log)
            self._monitor.close(log)

    def _announce(self, log: WatchedLog, fault: Fault) -> None:
        is_raised = default_group.guarded and fault.kind == "PeerLost"  # and the program may get over it
        if not self._is_off and not is_raised:
            self._verdicts.announce(log, fault)

    def _find_collective(self, group_id: int, number: int) -> OpRecord | None:
        group = self._monitor.groups.find(group_id)
        return group.log.collective(number) if group and isinstance(group.log, WatchedLog) else None

    async def _examine(self, groups: list[WatchedGroup], error: BaseException | None) -> None:
        self._open_logs()
        logs = self._logs if isinstance(error, Exception) else [log for watched in groups for log in watched.logs]
        await self._leaving.examine(logs, error)

    async def _leave(
        self, groups: list[WatchedGroup], error: BaseException | None, aborted: bool, in_handler: bool
    ) -> None:
        for log in [log for watched in groups for log in watched.logs]:
            self._leaving.leave(log, error, aborted=aborted, in_handler=in_handler)

    async def _leave_all(self, error: BaseException | None) -> None:
        self._verdicts.is_failing = error is not None
        groups = list(self._groups.values())
        await self._examine(groups, error)
        await self._leave(groups, error, False, False)
        if isinstance(error, Exception) and self._last_log:
            await self._leaving.confess(self._last_log, error)

    def _on_abort(self) -> None:
        async def explain() -> None:
            try:
                deadline = time.monotonic() + 1
                while not all(each.meeting.roster for each in self._groups.values()) and time.monotonic() < deadline:
                    await asyncio.sleep(0.01)
                if not self._is_off:
                    await self._leave_all(RuntimeError(hooks.abort_message().decode(errors="replace")))
                    await asyncio.sleep(0.05)  # for the engine to send it
            finally:
                hooks.allow_abort()

        asyncio.get_running_loop().remove_reader(self._abort_fd)
        self._node.loop.spawn(explain())

    def _on_give_up(self, sender: Peer, _: GiveUp) -> None:
        self._is_off = True
        hooks.allow_abort()
        for watched in list(self._groups.values()):
            hooks.unwatch(watched.key)
            self._close_logs(watched)


_starting = threading.Lock()


def watch(name: str, group: dist.ProcessGroup, backends: list[private.ForeignBackend], stops: bool) -> None:
    global _watcher
    with _starting:
        methods.install(_end)
        _watcher = _watcher or Watcher(stops)
    with _watcher._guarded():
        _watcher.add(name, group, backends)


def is_watching() -> bool:
    """Whether the ranks have met, and watching has not stopped since."""
    return bool(_watcher and _watcher._logs and not _watcher._is_off)


def _end(group: dist.ProcessGroup, shut_down: Callable[[], None], aborted: bool) -> None:
    return _watcher.end(group, shut_down, aborted) if _watcher else shut_down()


def _on_exit() -> None:
    if _watcher:
        _watcher.exit()


@forks.in_child
def _forget_in_child() -> None:
    global _watcher, _starting
    _inherited.extend([_watcher] if _watcher else [])
    _watcher, _starting = None, threading.Lock()
