"""What the groups of a process share: the node, and the thread that settles the ops which nobody waits for."""

import functools
import threading
import time
from collections.abc import Callable, Sequence

from shoal._diagnosis.monitor import Monitor
from shoal._group.group import Group
from shoal._group.oplog import AsyncOp, EngineLog
from shoal._lifecycle import exits
from shoal._lifecycle.shared import Shared
from shoal._mesh.node import Node
from shoal._mesh.peer import Peer

_CRASH_FOLLOWS_WITHIN_S = 1.0


class CompletionThread(threading.Thread):
    """A thread of shoal's that settles ops, and so runs the user's callbacks."""

    def __init__(self, target: Callable[[], None]) -> None:
        super().__init__(target=target, name="shoal-completer", daemon=True)


class Runtime:
    """It lives from the first `acquire` to the last `release`. As a context manager, it releases at the end.

    Number 0 has the process's node. Others exist only while several ranks of one group are threads of this process.
    """

    def __init__(self, number: int) -> None:
        self.node = Node() if number else Node.acquire()
        self._let_node_go = self.node.close if number else self.node.release
        self._number = number
        self.monitor = Monitor.of(self.node)
        self._groups: list[Group] = []  # oldest first
        self._unsettled: dict[int, AsyncOp] = {}  # by op; this keeps a dropped handle, and its buffers, alive
        self._doubtful_jobs: set[int] = set()  # of the groups that were shut down in an exception handler
        self._stopping = False
        self._thread = CompletionThread(self._complete)
        try:
            self._thread.start()
        except BaseException:
            self._let_node_go()
            raise
        exits.at_exit(exits.Stage.CALLS, _shut_down_groups)  # a daemon thread inside torch would abort the process

    @staticmethod
    def acquire(number: int = 0) -> "Runtime":
        if number not in _shared:
            _shared.setdefault(number, Shared(functools.partial(Runtime, number), Runtime._close))
        return _shared[number].acquire()

    @staticmethod
    def number_of(node: Node) -> int:
        return next((n for n, shared in _shared.copy().items() if (it := shared.current) and it.node is node), 0)

    def release(self) -> None:
        _shared[self._number].release(self)

    def __enter__(self) -> "Runtime":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def open_group(
        self, group_id: int, job: int, name: str, members: Sequence[Peer], ranks: Sequence[int], timeout_s: float
    ) -> Group:
        """The arguments are the fields of `OpLog`. The group holds the runtime until its shutdown."""
        group = Group(self.node, EngineLog(self.node, self._unsettled, group_id, job, name, members, ranks, timeout_s))
        self._groups.append(group)
        self.acquire(self._number)
        group.after_shutdown.append(lambda: self._let_go(group))
        return group

    def _let_go(self, group: Group) -> None:
        """If the group's exception goes on to end the process, the links are still up to tell the peers."""
        self._groups.remove(group)
        if not group.left_in_handler or group.size == 1:
            return self.release()
        self._doubtful_jobs.add(group.log.job)
        timer = threading.Timer(_CRASH_FOLLOWS_WITHIN_S, self.release)
        timer.name, timer.daemon = "shoal-linger", True
        timer.start()

    def _close(self) -> None:
        self._stopping = True
        self.node.engine.interrupt_take_finished()
        if threading.current_thread() is not self._thread:
            self._thread.join()
        self._let_node_go()

    def _complete(self) -> None:
        engine, idle_threads, own_id = self.node.engine, self.monitor.reporter.idle_threads, threading.get_native_id()
        while not self._stopping:
            idle_threads.add(own_id)
            finished = engine.take_finished()
            idle_threads.discard(own_id)  # a callback may make the call that ends a deadlock
            if not finished:
                return
            for op in finished:
                if (handle := self._unsettled.get(op)) is not None:
                    _settle(handle)
            handle = None  # or its buffers would live until the next one


def _settle(handle: AsyncOp) -> None:
    """Outlasts a lack of memory: no other thread would complete the works that nobody waits for."""
    while True:
        try:
            return handle.settle(wait=False)  # another thread's callbacks may be waiting for a later op
        except MemoryError:
            time.sleep(0.05)


def _shut_down_groups() -> None:
    for shared in reversed(_shared.copy().values()):
        _shut_down(shared)


def _shut_down(shared: Shared[Runtime]) -> None:
    if runtime := shared.current:
        for group in reversed(list(runtime._groups)):
            group.shutdown(exiting=True)
        if shared.current is runtime and isinstance(exits.exception_in_flight(), Exception):
            for job in runtime._doubtful_jobs:
                runtime.node.loop.call(runtime.monitor.write_trace, job)
        shared.close()


_shared: dict[int, Shared[Runtime]] = {}
