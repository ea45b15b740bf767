"""Fails the gloo and NCCL groups of a world that has lost a rank or is regrouping. shoal's own need no help."""

import asyncio
import concurrent.futures
import contextlib
import functools
import queue
import re
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch.distributed as dist

from shoal import _errors
from shoal._diagnosis import losses
from shoal._diagnosis.monitor import Monitor
from shoal._errors import Fault
from shoal._group.group import Group
from shoal._group.world import default_group
from shoal._mesh.peer import Peer
from shoal._regroup import threads
from shoal._torch import foreign

T = TypeVar("T")

_SETTLE_S = 0.03  # for the last data of a lost rank, and the news of others that went with it
_STOPS_WITHIN_S = 0.5
_NEWS_ARRIVES_S = 2.0
_SIGNALS_S = 0.2  # a signal may reach another thread
_OF_THE_NETWORK = re.compile("gloo/transport|pair closure|connectFullMesh|monitoredBarrier|NCCL|PeerLost")

stopped_groups: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()


class Guard:
    """Of one world. `group` is shoal's, and has all its ranks. Any thread may use it."""

    def __init__(self, group: Group) -> None:
        self.fault: Fault | None = None
        self.has_calls = False  # on the default group
        self.on_release: set[Callable[[], None]] = set()
        self._log, self._node = group.log, group.node
        self._monitor = Monitor.of(group.node)
        self._tracked = self._monitor.groups.open[group.id]
        self._membership = default_group.membership
        self._lock = threading.Lock()
        self._is_closed = False
        self._backends: list[Any] = []
        self._aborts: list[Future[None]] = []
        self._released: Future[None] = Future()  # nothing writes to the callers' tensors any more
        self._unsubscribe = self._node.on_departure(self._on_departure)
        self._membership.on_interruption = self.fail
        self._node.loop.call_soon(self._fail_if_lost)

    @property
    def is_released(self) -> bool:
        return self._released.done()

    def fail(self, fault: Fault) -> None:
        """The first fault stands."""
        with self._lock:
            if self.fault or self._is_closed:
                return
            self.fault = fault
            try:
                threads.submit(functools.partial(self._release_after, self._stop_groups()))
            except BaseException:  # no thread can start
                self._release_after([])
                raise

    def end(self) -> None:
        """For a regroup: returns once the groups can be destroyed without a wait for any other rank."""
        self.fail(Fault("PeerLost", [], "this rank has left that world, in shoal.regroup()"))
        self.close()
        concurrent.futures.wait(self._stop_groups(), _STOPS_WITHIN_S)  # one may have been made since the fault
        concurrent.futures.wait(self._aborts)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._unsubscribe()
        if self.fault:
            self._released.result()  # a thread that is inside torch as Python exits would abort the process
        self._backends = []

    def check(self) -> None:
        if self.fault:
            raise self._error(self.fault)

    def run(self, function: Callable[[], T]) -> T:
        """Makes a call that blocks in gloo. It goes to another thread, which a fault may leave behind."""
        if self.is_released:
            self.check()
        news: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.on_release.add(wake := functools.partial(news.put, None))
        try:
            future = threads.submit(function)
            future.add_done_callback(lambda _: wake())
            while not (future.done() or self.is_released):
                with contextlib.suppress(queue.Empty):
                    news.get(timeout=_SIGNALS_S)  # in this very frame, where watching sees a thread that stands still
        finally:
            self.on_release.discard(wake)
        if not future.done():
            self.check()
        return self.call(future.result)

    def call(self, function: Callable[[], T]) -> T:
        """Turns the backend's own error into `PeerLost`, if a lost rank explains it."""
        try:
            return function()
        except RuntimeError as error:
            if lost := self.explain(error):
                raise lost from None
            raise

    def explain(self, error: BaseException) -> _errors.Error | None:
        """The backend may be first to notice, so this waits for the mesh's news."""
        is_suspect = isinstance(error, dist.DistError) or _OF_THE_NETWORK.search(str(error))
        if not isinstance(error, RuntimeError) or not is_suspect or self._node.closed:
            return None
        fault = self.fault or self._node.loop.run(self._await_news())
        return self._error(fault) if fault else None

    def _error(self, fault: Fault) -> _errors.Error:
        if self.fault:
            self._released.result()
        if not self._is_closed:
            self._monitor.note_raised(self._log, fault)
        return fault.error()

    def _stop_groups(self) -> list[Future[None]]:
        groups = [group for group in foreign.groups() if group not in stopped_groups]
        backends = [backend for group in groups for backend in foreign.backends_of(group)]
        stopped_groups.update(group for group in groups if foreign.backends_of(group))
        self._backends += backends
        for callback in default_group.before_stopping:
            callback()
        # A thread that stays in `stop` keeps its backend, whose destructor would block.
        stopping = [threads.submit(functools.partial(foreign.stop, backend)) for backend in backends]
        self._aborts += [each for each, backend in zip(stopping, backends, strict=True) if not foreign.is_gloo(backend)]
        return stopping

    def _release_after(self, stopping: list[Future[None]]) -> None:
        concurrent.futures.wait(stopping, _STOPS_WITHIN_S)
        self._released.set_result(None)
        for callback in list(self.on_release):
            callback()

    # The rest runs on the mesh's thread.

    def _on_departure(self, _: Peer) -> None:
        asyncio.get_running_loop().call_later(_SETTLE_S, self._fail_if_lost)

    def _fail_if_lost(self) -> None:
        """A rank that has merely finished fails nothing: the others may have work of their own."""
        departures = enumerate(peer.departure for peer in self._log.members)
        raised = (losses.explain(self._tracked, rank) for rank, gone in departures if gone and gone.kind == "raised")
        if fault := losses.find_crash(self._tracked, self._node.liveness) or next(raised, None):
            self.fail(fault)

    async def _await_news(self) -> Fault | None:
        deadline = time.monotonic() + _NEWS_ARRIVES_S
        while not self.fault and time.monotonic() < deadline:
            for rank, peer in enumerate(self._log.members):
                has_left = rank in self._tracked.left or (peer.departure and peer.departure.kind == "exited")
                if has_left and not peer.is_self and not self._membership.agreement.votes:
                    return self._explain_leaving(rank, peer)
            await asyncio.sleep(0.005)
        return self.fault

    def _explain_leaving(self, rank: int, peer: Peer) -> Fault:
        if (leave := self._tracked.left.get(rank)) and (leave.exception or leave.cause):
            return losses.explain(self._tracked, rank)
        return Fault("PeerLost", [rank], f"{peer.name} has finished, and the others need it\n{losses.CURES['exited']}")
