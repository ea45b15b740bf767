"""Work, and its contract: it finishes once, with a result or an error, and wakes every waiter and callback.

`Work.settle` is the one place where that happens. Whoever first sees the op's outcome calls it: a waiter, a
poller, or the completion thread of `shoal._group.runtime`.
"""

import contextlib
import math
import threading
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch

from shoal._backend import arguments, order
from shoal._backend.future import Future, fresh
from shoal._backend.staging import Staging
from shoal._core.engine import PENDING, Op
from shoal._group.group import Group
from shoal._group.oplog import Interest
from shoal._group.runtime import CompletionThread
from shoal._torch import functional
from shoal._torch import process_group as private
from shoal._torch.spans import Span

_LOCK_RETRY_S = 0.01


class Work(private.WorkBase):
    """Implements `AsyncOp`. `op` is None while the call is held back (order.py), and if it could not start then."""

    op: Op | None = None
    interest: Interest | None = None
    held: order.Entry | None = None
    listed_in: Sequence[dict["Work", Any]] = ()  # it leaves these once its result is in the caller's tensors
    span: Span | None = None  # in torch.profiler
    limit_s: float | None = None  # the call's own timeout: running past it fails the group
    is_transfer = False
    is_recv = False
    _error: Exception | None = None
    _settling = False
    _settled = False
    _future: Future | None = None
    _offered = False

    def __init__(self, group: Group, staging: Staging, outputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.group_id = group.id
        self._group = group
        self.staging: Staging | None = staging
        self.outputs = outputs
        self._lock = threading.RLock()

    def settle(self, *, wait: bool = True) -> None:
        """Does nothing unless the op has an outcome, and this is the first call since.

        If another thread has come first, this blocks until that one has run the callbacks, or without `wait` returns.
        """
        if held := self.held:
            if self.op is None and self._error is None:
                return
            order.remove(held)  # before the callbacks, whose own calls would wait for it
        outcome = self.op.outcome if self.op else 0
        if outcome == PENDING:
            return
        if wait:
            with self._lock:
                self._settle_once(outcome)
            return
        while not (self._settling or self._settled):  # `_make_future` may have the lock, and does not settle
            try:
                if self._lock.acquire(timeout=_LOCK_RETRY_S):
                    self._settle_once(outcome)
            finally:
                with contextlib.suppress(RuntimeError):  # this thread did not get it
                    self._lock.release()

    def _settle_once(self, outcome: int) -> None:
        """Under the lock, callbacks included, so that no other thread's wait returns before them."""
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

    def fail_to_start(self, error: Exception) -> None:
        self._error = error
        self.settle()

    def _deliver(self, outcome: int) -> None:
        """Each step may be repeated."""
        if self.staging is not None:
            span, self.span = self.span, None
            try:
                if span:
                    span.end()
                if outcome:
                    self._error = self._group.error(outcome)
                elif self._error is None:
                    self.staging.finish()
            except Exception as error:
                self._error = error
            self.staging = None
        for works in self.listed_in:
            works.pop(self, None)
        if self._future is not None:
            self._future.complete(list(self.outputs), self._error)
        if self.op:
            self._group.forget(self.op)
        self._settled, self.held = True, None
        if order.queue:
            order.advance()

    def done(self) -> bool:
        """Whether the caller's tensors have their final values. Callbacks may still be running."""
        return self.staging is None

    def drive(self, timeout_s: float | None = None) -> None:
        """As `wait`, but the op's failure is not raised."""
        if held := self.held:
            order.drive(held, timeout_s or self.limit_s)
        if not self._settled:
            seconds = timeout_s or self.limit_s
            try:
                if self.op and seconds:
                    self._wait_at_most(self.op, seconds)
                elif self.op:
                    self._group.wait(self.op)
            finally:
                self.settle()
        if self._offered and self._error is None:
            self._offered = False
            functional.unregister(self.outputs)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """A timeout given here leaves the op running, so that it can be awaited again."""
        self.drive(arguments.timeout_s(timeout))
        if self._error is not None:
            raise fresh(self._error)
        return True

    def awaited_here(self) -> contextlib.AbstractContextManager[None]:
        """Shows diagnosis that this thread waits for the work, although it does not wait in the engine."""
        interest = self._show_interest()
        interest.since = time.monotonic()
        return self._waiting_in(interest.waiters)

    def offer_to_graphs(self) -> None:
        """Lets `wait_tensor` on an output wait for this work."""
        self._offered = True
        functional.register(self, self.outputs)

    def is_completed(self) -> bool:
        if not (self._settled or self._settling):
            if self.op is None or self.op.outcome == PENDING:
                self._group.poll()
            self.settle(wait=False)
            if self.is_transfer and not self._settled:
                self._show_interest().polled_at = time.monotonic()
        return self._settled or (self._future is not None and self._future.done())

    def is_success(self) -> bool:
        return self.is_completed() and self._error is None

    def exception(self) -> Any:
        return self._error if self.is_completed() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return list(self.outputs)

    @property
    def timeout(self) -> timedelta:
        """As in torch, zero means none."""
        seconds = self.limit_s or self._group.log.timeout_s
        return timedelta(seconds=seconds if math.isfinite(seconds) else 0)

    def source_rank(self) -> int:
        if not self.is_recv:
            raise RuntimeError("only the work of a recv has a source rank")
        self.wait()
        assert self.op is not None
        return self.op.rank

    def get_future(self) -> torch.futures.Future:
        if private.is_in_backward():
            # DDP's reducer would lose a failure's type. Wait ahead of it, so that backward raises ours.
            if private.is_after_backward():
                self.wait()
            else:
                private.call_after_backward(self.wait)
        return self._future or self._make_future()

    def _wait_at_most(self, op: Op, seconds: float) -> None:
        """A thread that will stop waiting before the group's timeout is no proof of a deadlock."""
        with self._waiting_in(self._show_interest().timed_waiters if seconds < self._group.log.timeout_s else []):
            self._group.wait(op, seconds, fatal=seconds == self.limit_s)

    def _make_future(self) -> Future:
        with self._lock:
            if self._future is None:
                self._future = Future(self.drive, [self], frozenset([id(self._group)]), not self.is_transfer)
                if self.done():  # it has no callbacks yet
                    self._future.complete(list(self.outputs), self._error)
                    return self._future
                self._show_interest().has_future = True
                if isinstance(threading.current_thread(), CompletionThread):
                    # This callback may block the completion thread in a way that shoal does not see, such as on an
                    # Event. So the op gets a thread of its own, which ends with the op and is not joined.
                    CompletionThread(self.drive).start()
            return self._future

    def _show_interest(self) -> Interest:
        if self.is_transfer:  # collectives are watched anyway
            self._group.watch_transfers()
        self.interest = self.interest or Interest(time.monotonic())
        return self.interest

    @staticmethod
    @contextlib.contextmanager
    def _waiting_in(threads: list[int]) -> Iterator[None]:
        threads.append(threading.get_native_id())
        try:
            yield
        finally:
            threads.remove(threading.get_native_id())


class Done(private.WorkBase):
    """What a blocking call returns."""

    outputs: Sequence[torch.Tensor] = ()

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return True

    def exception(self) -> None:
        return None

    def result(self) -> list[torch.Tensor]:
        return list(self.outputs)

    def get_future(self) -> torch.futures.Future:
        future = Future(None, (), frozenset(), True)
        future.complete(self.result(), None)
        return future


class Batch(private.WorkBase):
    """The works of a `_coalescing_manager` block, as one."""

    def __init__(self, works: Sequence[Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def is_success(self) -> bool:
        return all(work.is_success() for work in self._works)

    def exception(self) -> Any:
        return next(filter(None, (work.exception() for work in self._works)), None)

    def result(self) -> list[torch.Tensor]:
        return [tensor for work in self._works for tensor in work.result()]

    def get_future(self) -> torch.futures.Future:
        futures = [work.get_future() for work in self._works]
        return torch.futures.collect_all(futures).then(lambda _: [t for future in futures for t in future.value()])
