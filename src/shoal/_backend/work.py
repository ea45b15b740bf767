"""Work, and its contract: it finishes once, with a result or an error, and wakes every waiter and callback.

`Work.settle` is the one place where that happens. Whoever first sees the op's outcome calls it: a waiter, a
poller, or the completion thread of `shoal._group.runtime`.
"""

import math
import sys
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch

from shoal._backend import arguments
from shoal._backend.future import Future, fresh
from shoal._core.engine import PENDING, Op
from shoal._group.group import Group
from shoal._group.runtime import CompletionThread
from shoal._torch import functional
from shoal._torch import process_group as private
from shoal._torch.spans import Span


class Memory(Protocol):
    """What an op reads and writes. It must outlive the op."""

    def inputs(self, outputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]: ...

    def finish(self) -> None: ...


class Work(private.WorkBase):
    """Implements `AsyncOp`."""

    op: Op
    group_id: int
    _error: Exception | None = None
    _settling = False
    _settled = False
    _future: Future | None = None
    _offered = False
    span: Span | None = None  # in torch.profiler
    limit_s: float | None = None  # the call's own timeout: running past it fails the group
    is_recv = False

    def __init__(self, group: Group, memory: Memory, outputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._group = group
        self._memory: Memory | None = memory
        self._outputs = outputs
        self._lock = threading.RLock()

    def settle(self) -> None:
        """Does nothing unless the op has an outcome, and this is the first call since."""
        outcome = self.op.outcome
        if outcome == PENDING:
            return
        with self._lock:  # held while the callbacks run, so that no other thread's wait returns before them
            if self._settled or self._settling:  # a callback, or a signal handler, has come back here
                return
            try:
                self._settling = True
                self._deliver(outcome)
            except BaseException:  # from a signal handler; nobody else may come to settle this work
                self._deliver(outcome)
                raise
            finally:
                self._settling = False

    def _deliver(self, outcome: int) -> None:
        """Each step may be repeated."""
        if self._memory is not None:
            span, self.span = self.span, None
            try:
                if span:
                    span.end()
                if outcome:
                    self._error = self._group.error(outcome)
                else:
                    self._memory.finish()
            except Exception as error:
                self._error = error
            self._memory = None
        if self._future is not None:
            self._future.complete(self._outputs, self._error)
        self._group.forget(self.op)
        self._settled = True

    def wait(self, timeout: timedelta | None = None) -> bool:
        """A timeout given here leaves the op running, so that it can be awaited again."""
        if not self._settled:
            seconds = arguments.timeout_s(timeout) or self.limit_s
            try:
                self._group.wait(self.op, seconds or math.inf, fatal=seconds == self.limit_s)
            finally:
                self.settle()
        if self._error is not None:
            raise fresh(self._error)
        if self._offered:
            self._offered = False
            functional.unregister(self._outputs)
        return True

    def offer_to_graphs(self) -> None:
        """Lets `wait_tensor` on an output wait for this work."""
        self._offered = True
        functional.register(self, self._outputs)

    def is_completed(self) -> bool:
        if not (self._settled or self._settling):
            if self.op.outcome == PENDING:
                self._group.poll()
            self.settle()
        return self._settled or (self._future is not None and self._future.done())

    def is_success(self) -> bool:
        return self.is_completed() and self._error is None

    def exception(self) -> Any:
        return self._error if self.is_completed() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return list(self._outputs)

    def source_rank(self) -> int:
        if not self.is_recv:
            raise RuntimeError("only the work of a recv has a source rank")
        self.wait()
        return self.op.rank

    def get_future(self) -> torch.futures.Future:
        if private.is_in_backward():
            # DDP's reducer would lose a failure's type. Wait ahead of it, so that backward raises ours.
            if private.is_after_backward():
                self.wait()
            else:
                private.call_after_backward(self.wait)
        return (self._future or self._make_future()).as_seen_by(sys._getframe().f_back)

    def _make_future(self) -> Future:
        with self._lock:
            if self._future is None:
                self._future = Future(self.wait)
                if self._settled:  # it has no callbacks yet
                    self._future.complete(self._outputs, self._error)
                elif isinstance(threading.current_thread(), CompletionThread):
                    # This callback may block the completion thread on the future, as with wait_all. So the op gets a
                    # thread of its own, which ends with the op and is not joined.
                    CompletionThread(self._settle_when_ended).start()
            return self._future

    def _settle_when_ended(self) -> None:
        self._group.wait(self.op)
        self.settle()


class Done(private.WorkBase):
    """What a blocking call returns."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> torch.futures.Future:
        future: torch.futures.Future = torch.futures.Future()
        future.set_result([])
        return future


DONE = Done()


class Batch(private.WorkBase):
    """The works of a `_coalescing_manager` block, as one."""

    def __init__(self, works: Sequence[Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def get_future(self) -> torch.futures.Future:
        futures = [work.get_future() for work in self._works]
        return torch.futures.collect_all(futures).then(lambda _: [t for future in futures for t in future.value()])
