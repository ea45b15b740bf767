"""What the groups of a process share: the node, and the thread that completes works nobody waits for."""

import threading
from typing import TYPE_CHECKING

from shoal._backend.work import Completer, Work
from shoal._diagnosis.monitor import Monitor
from shoal._lifecycle import exits
from shoal._lifecycle.shared import Shared
from shoal._mesh.node import Node

if TYPE_CHECKING:
    from shoal._backend.base import Group


class Runtime:
    """It lives from the first `acquire` to the last `release`."""

    def __init__(self) -> None:
        self.node = Node.acquire()
        self.monitor = Monitor.of(self.node)
        self.groups: dict[Group, None] = {}  # oldest first
        self.unsettled: dict[int, Work] = {}  # by op; this keeps a dropped work, and its tensors, alive
        self._stopping = False
        self._thread = Completer(self._complete)
        self._thread.start()
        # A daemon thread that is caught inside torch when Python ends aborts the process.
        exits.at_exit(exits.Stage.CALLS, _shut_down_groups)

    @staticmethod
    def acquire() -> "Runtime":
        return _shared.acquire()

    def release(self) -> None:
        _shared.release(self)

    def _close(self) -> None:
        self._stopping = True
        self.node.engine.interrupt_take_finished()
        if threading.current_thread() is not self._thread:
            self._thread.join()
        self.node.release()

    def _complete(self) -> None:
        engine, excused, own_id = self.node.engine, self.monitor.reporter.excused, threading.get_native_id()
        while not self._stopping:
            excused.add(own_id)
            finished = engine.take_finished()
            excused.discard(own_id)  # a callback may make the call that ends a deadlock
            if not finished:
                return
            for op in finished:
                if (work := self.unsettled.get(op)) is not None:
                    work.settle()
            work = None  # or its tensors would live until the next one


def _shut_down_groups() -> None:
    if runtime := _shared.current:
        for group in reversed(list(runtime.groups)):
            group.shutdown()


_shared = Shared(Runtime, Runtime._close)
