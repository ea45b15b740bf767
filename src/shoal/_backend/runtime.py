"""What the groups of a process share: the node, and the thread that completes works nobody waits for."""

import os
import threading
from typing import TYPE_CHECKING, ClassVar

from shoal._backend.work import Completer, Work
from shoal._diagnosis.monitor import Monitor
from shoal._mesh import exits
from shoal._mesh.node import Node

if TYPE_CHECKING:
    from shoal._backend.base import Group


class Runtime:
    """It lives from the first `acquire` to the last `release`."""

    _current: ClassVar["Runtime | None"] = None
    _lock: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self) -> None:
        self.node = Node.acquire()
        self.monitor = Monitor.of(self.node)
        self.groups: dict[Group, None] = {}  # oldest first
        self.unsettled: dict[int, Work] = {}  # by op; this keeps a dropped work, and its tensors, alive
        self._users = 0
        self._stopping = False
        self._thread = Completer(self._complete)
        self._thread.start()

    @classmethod
    def acquire(cls) -> "Runtime":
        with cls._lock:
            if cls._current is None:
                cls._current = Runtime()
                # A daemon thread that is caught inside torch when Python ends aborts the process.
                exits.at_exit(cls._shut_down_groups)
            cls._current._users += 1
            return cls._current

    def release(self) -> None:
        with Runtime._lock:
            self._users -= 1
            if self._users:
                return
            Runtime._current = None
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

    @classmethod
    def _shut_down_groups(cls) -> None:
        for group in reversed(list(cls._current.groups if cls._current else ())):
            group.shutdown()

    @classmethod
    def _forget_in_child(cls) -> None:
        cls._current, cls._lock = None, threading.Lock()


os.register_at_fork(after_in_child=Runtime._forget_in_child)
