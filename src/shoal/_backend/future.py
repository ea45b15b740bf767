"""The future of a work, and those that are chained to it or collect it.

torch's own would hide a wait from diagnosis, ignore Ctrl-C, and turn shoal's errors into plain RuntimeErrors.
"""

import contextlib
import copy
import functools
import logging
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import torch

from shoal import _errors
from shoal._backend import order
from shoal._group.runtime import CompletionThread
from shoal._torch import process_group as private
from shoal._torch.ddp import wrap_comm_hooks
from shoal._torch.futures import collect_own_futures

# What runs when a future completes. It returns the steps of the future that it completes in turn, and does not run
# them, so that a chain of any length needs no recursion.
Step = Callable[[], list[Any]]

_log = logging.getLogger("shoal")
_lock = threading.RLock()


class Source(Protocol):
    """A work that a future depends on."""

    def awaited_here(self) -> contextlib.AbstractContextManager[None]: ...

    def settle(self, *, wait: bool) -> None: ...


class Future(torch.futures.Future):
    """`drive` blocks until it is done. `groups` and `only_collectives` describe the works that it depends on."""

    def __init__(
        self,
        drive: Callable[[float | None], None] | None,
        works: Sequence[Source],
        groups: frozenset[int],
        only_collectives: bool,
    ) -> None:
        super().__init__()
        self._drive = drive
        self._works = works
        self._groups = groups
        self._only_collectives = only_collectives
        self._steps: list[Step] = []  # the next one last
        self._takes_steps = True

    def complete(self, value: Any, error: Exception | None) -> None:
        """A second call resumes a first that a signal handler interrupted."""
        steps = self._finish(value, error)
        while steps:
            steps += steps.pop()()
        if order.queue:
            order.advance()

    def drive(self, timeout_s: float | None) -> None:
        if (drive := self._drive) is not None:
            drive(timeout_s)

    def wait(self) -> Any:
        self.drive(None)
        return _unwrap(super().wait())

    def value(self) -> Any:
        return _unwrap(super().value())

    def then(self, callback: Callable[[Any], Any]) -> "Future":
        chained = Future(self._drive, self._works, self._groups, self._only_collectives)

        def outcome() -> tuple[Any, Exception | None]:
            try:
                return callback(self), None
            except _errors.Error as error:
                return None, error
            except BaseException as error:  # with torch's type and words
                quote = "".join(traceback.format_exception_only(error)).strip()
                failure = RuntimeError(f"Got the following error when running the callback: {quote}")
                failure.__cause__ = error
                return None, failure

        if order.orders_callbacks(self._only_collectives):
            entry = order.add_callback(self._groups, self, lambda: chained.complete(*outcome()))
            chained._drive = functools.partial(order.drive, entry) if entry.queued else None
        elif not self._add_step(lambda: chained._finish(*outcome())):
            chained.complete(*outcome())
        return chained

    def add_done_callback(self, callback: Callable[[Any], Any]) -> None:
        def log_errors(done: Future) -> None:
            try:
                callback(done)
            except Exception:
                _log.exception("shoal: a future's callback raised")

        self.then(log_errors)

    def for_native_code(self) -> torch.futures.Future:
        """A future that fails in the way that C++ knows, which from Python takes a callback that raises."""
        return super().then(lambda _: self.value())

    def _add_step(self, step: Step) -> bool:
        with _lock:
            if self._takes_steps:
                self._steps.insert(0, step)
            return self._takes_steps

    def _finish(self, value: Any, error: Exception | None) -> list[Step]:
        if not self.done():
            self.set_result(value if error is None else _Failure(error))
        with _lock:
            self._takes_steps, self._drive, self._works = False, None, ()
        return self._steps


class _Failure:
    """The value of a failed future. C++ cannot cast it to a tensor, and gets the error if it pickles it."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def __reduce__(self) -> NoReturn:
        raise fresh(self.error)


def _unwrap(value: Any) -> Any:
    if type(value) is _Failure:
        raise fresh(value.error)
    return value


def fresh(error: Exception) -> Exception:
    """Raising one exception in many places would pile their tracebacks up on it."""
    return copy.copy(error) if isinstance(error, _errors.Error) else error


def _collect(futures: Sequence[Any]) -> Any:
    """As torch's `collect_all`: it is done when all are, or when the first has failed."""
    if not all(isinstance(future, Future) for future in futures):
        return torch.futures.collect_all([f.for_native_code() if isinstance(f, Future) else f for f in futures])
    futures, finished = list(futures), threading.Event()
    works, remaining = [work for future in futures for work in future._works], set(range(len(futures)))

    def drive(timeout_s: float | None) -> None:
        if order.queue or isinstance(threading.current_thread(), CompletionThread):  # no other thread may come to it
            for future in futures:
                future.drive(timeout_s)
        with contextlib.ExitStack() as waits:
            for work in works:
                waits.enter_context(work.awaited_here())
            while not finished.wait(0.1):  # with a limit, so that Ctrl-C is seen
                for work in works:  # the completion thread may be blocked in a callback
                    work.settle(wait=False)

    groups = frozenset().union(*(future._groups for future in futures))
    collected = Future(drive, works, groups, all(future._only_collectives for future in futures))

    def on_done(index: int) -> list[Step]:
        value = torch.futures.Future.value(futures[index])
        error = value.error if type(value) is _Failure else None
        with _lock:
            is_decided = bool(remaining) and (error is not None or remaining == {index})
            remaining.clear() if is_decided else remaining.discard(index)
        if not is_decided:
            return []
        steps = collected._finish(futures, error)
        finished.set()
        return steps

    for index, future in enumerate(futures):
        if not future._add_step(functools.partial(on_done, index)):
            on_done(index)  # nothing is chained to the result yet, so it has no steps
    return collected


def _run_comm_hook(hook: Callable[[Any, Any], Any], state: Any, bucket: Any) -> Any:
    with order.inside_hook():
        result = hook(state, bucket)
    if not isinstance(result, Future):
        return result
    if private.is_in_backward() and not private.is_after_backward():
        private.call_after_backward(result.wait)  # ahead of DDP's reducer, which would lose a failure's type
    return result.for_native_code()


collect_own_futures(Future, _collect)
wrap_comm_hooks(_run_comm_hook)
