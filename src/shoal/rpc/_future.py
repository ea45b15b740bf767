"""Results that come later: the futures that users get, and the slots that hold the values of RRefs.

Both keep a function that makes their error, not the error itself. A raised error holds its traceback, whose frames
hold the future: that cycle would keep every RRef in those frames alive until the next garbage collection.
"""

import asyncio
import contextlib
import functools
import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import torch

from shoal._diagnosis.totals import RpcTotals
from shoal._errors import Error
from shoal._torch import rpc as torch_rpc
from shoal._torch.futures import collect_own_futures
from shoal._torch.rpc import NativeFuture
from shoal.rpc import _call_context
from shoal.rpc._failure import MakeError, copier
from shoal.rpc._pool import waiting

T = TypeVar("T")
# What runs when a future completes. If it completes another, it returns that one's steps, and does not run
# them: a chain of any length then needs no recursion.
Step = Callable[[], Any]

_log = logging.getLogger("shoal")
_lock = threading.RLock()


class Slot:
    """The value of an RRef, or the error in its place. It is filled once."""

    __slots__ = ("_callbacks", "error", "ready", "value")

    def __init__(self) -> None:
        self.ready = False
        self.value: Any = None
        self.error: MakeError | None = None
        self._callbacks: list[Callable[[], object]] = []

    def fill(self, value: Any, error: MakeError | None = None) -> None:
        with _lock:
            if self.ready:
                return
            self.value, self.error, self.ready = value, error, True
        while self._callbacks:
            self._callbacks.pop(0)()

    def defer(self, callback: Callable[[], object]) -> bool:
        """Has the callback, which must not block, run when the slot is filled. False if it already is."""
        with _lock:
            if not self.ready:
                self._callbacks.append(callback)
            return not self.ready

    def get(self) -> Any:
        if self.error:
            raise self.error()
        return self.value


class Future(torch.futures.Future[T]):
    """A torch future that can also be awaited, and whose `wait` ends on Ctrl-C and frees a place in the pool."""

    _done = False
    _value: Any = None
    _error: MakeError | None = None
    _steps: tuple[Step, ...] | list[Step] = ()
    _totals: RpcTotals | None = None  # of the call that it stems from, which a wait for it counts against

    def __init__(self) -> None:
        NativeFuture.__init__(self, [])

    def done(self) -> bool:
        return self._done

    def wait(self) -> T:
        if not self._done:
            gate = threading.Lock()
            gate.acquire()
            if self._defer(gate.release, first=True):
                began = time.monotonic()
                with waiting:
                    gate.acquire()
                if totals := self._totals:
                    waited_s = time.monotonic() - began
                    totals.waiting_s += waited_s
        if self._error:
            raise self._error()
        return self._value

    def value(self) -> T:
        if not self._done:
            raise Error("This future has no value yet. Call wait(), or check done() first.")
        return self.wait()

    def then(self, callback: Callable[[Any], Any]) -> "Future[Any]":
        _check_callback(callback)
        child: Future[Any] = Future()
        child._totals = self._totals
        context = _call_context.current.get()

        def step() -> Sequence[Step]:
            try:
                value = _call_context.call_in(context, callback, self)
            except BaseException as error:
                return child._finish(None, _callback_failure(error))
            return child._finish(value, None)

        if not self._defer(step):
            _run(step())
        return child

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        _check_callback(callback)
        context = _call_context.current.get()

        def step() -> None:
            try:
                _call_context.call_in(context, callback, self)
            except Exception:
                _log.exception("A callback of an RPC's future failed")

        if not self._defer(step):
            step()

    def set_result(self, result: T) -> None:
        self.fill(result)

    def set_exception(self, result: Any) -> None:
        if not isinstance(result, Exception):
            raise TypeError(f"set_exception takes an exception, not {result!r}.")
        self.fill(None, copier(result))

    def fill(self, value: Any, error: MakeError | None = None) -> None:
        if steps := self._finish(value, error):
            _run(steps)

    def __await__(self) -> Generator[Any, None, T]:
        if not self._done:
            loop = asyncio.get_running_loop()
            woken = asyncio.Event()

            def wake() -> None:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(woken.set)

            if self._defer(wake, first=True):
                yield from woken.wait().__await__()
        return self.wait()

    def _defer(self, step: Step, first: bool = False) -> bool:
        """False if the future is done. Waiters go `first`, so that no slow callback holds them up."""
        with _lock:
            if self._done:
                return False
            if not isinstance(self._steps, list):
                self._steps = [step]
            elif first:
                self._steps.insert(0, step)
            else:
                self._steps.append(step)
            return True

    def _finish(self, value: Any, error: MakeError | None) -> Sequence[Step]:
        with _lock:
            if self._done:
                raise Error("Future can only be marked completed once.")
            self._value, self._error, self._done = value, error, True
            steps, self._steps = self._steps, ()
        if error:
            torch_rpc.fail_natively(self, error)
        else:
            NativeFuture.set_result(self, value)
        return steps


def collect(futures: Sequence[Any]) -> Future[list[Any]]:
    """As `torch.futures.collect_all`: done when all are, or as soon as one has failed."""
    members = list(futures)
    if strangers := [member for member in members if not isinstance(member, NativeFuture)]:
        raise TypeError(f"Only futures can be collected, not {strangers[0]!r}.")
    whole: Future[list[Any]] = Future()
    whole._totals = next((member._totals for member in members if isinstance(member, Future)), None)
    successes, failures = itertools.count(1), itertools.count(1)

    def ended(error: MakeError | None) -> Sequence[Step]:
        if error:
            return whole._finish(None, error) if next(failures) == 1 else ()
        return whole._finish(members, None) if next(successes) == len(members) else ()

    def own_ended(member: Future[Any]) -> Sequence[Step]:
        return ended(member._error)

    def other_ended(member: Any) -> None:
        try:
            member.value()
        except Exception as error:
            _run(ended(copier(error)))
        else:
            _run(ended(None))

    for member in members:
        if not isinstance(member, Future):
            member.add_done_callback(other_ended)
        elif member._done or not member._defer(functools.partial(own_ended, member)):
            ended(member._error)
    return whole


def _run(steps: Sequence[Step]) -> None:
    queue = deque(steps)
    while queue:
        if more := queue.popleft()():
            queue.extendleft(reversed(more))


def _check_callback(callback: object) -> None:
    if not callable(callback):
        raise TypeError(f"incompatible function arguments: a callback must be callable, not {callback!r}.")


def _callback_failure(error: BaseException) -> MakeError:
    """torch turns a callback's error into a RuntimeError. One that is, like PeerLost, stays itself."""
    if not isinstance(error, RuntimeError):
        cause, error = error, Error(f"A future's callback raised {type(error).__name__}: {error}")
        error.__cause__ = cause
    return copier(error)


collect_own_futures(Future, collect)
