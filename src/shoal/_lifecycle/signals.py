"""Holds Python's signal handlers back during a call that a handler might make again.

Python runs a handler on the main thread, between any two instructions. The interrupted call cannot go on until the
handler returns, so a handler that needs that call's locks, memory or peers would wait for ever.
"""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

_MOST_REPEATS = 100  # of one signal. Each keeps its frame, and so that frame's variables, alive
_TIMERS: dict[int, int] = {
    signal.SIGALRM: signal.ITIMER_REAL,
    signal.SIGVTALRM: signal.ITIMER_VIRTUAL,
    signal.SIGPROF: signal.ITIMER_PROF,
}
_SIGACTION_BYTES = 256  # more than a `struct sigaction`
_sigaction = ctypes.CDLL(None).sigaction


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """The handler of a signal that arrives in the block runs at its end. Ctrl-C still interrupts it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers: dict[int, Handler] = {
        number: handler
        for number in range(1, signal.NSIG)
        if callable(handler := signal.getsignal(number)) and handler is not signal.default_int_handler
    }
    arrived: dict[int, list[FrameType | None]] = {}
    deferring_pid = os.getpid()

    def defer(number: int, frame: FrameType | None) -> None:
        if deferring_pid != os.getpid():  # in a forked child, or someone has kept this function past the block
            handlers[number](number, frame)
        elif len(frames := arrived.setdefault(number, [])) < _MOST_REPEATS:
            frames.append(frame)

    try:
        for number in handlers:
            _set_handler(number, defer)
        yield
    finally:
        with contextlib.ExitStack() as stack:  # a handler that raises does not keep the others from running
            deferring_pid = 0
            for number in reversed(arrived):
                stack.callback(_deliver, handlers[number], number, arrived[number])
            for number, handler in handlers.items():
                if signal.getsignal(number) is defer:
                    _set_handler(number, handler)


def _deliver(handler: Handler, number: int, frames: list[FrameType | None]) -> None:
    """Calls the handler for each arrival, unless it has cut off the later ones by removing itself or its timer."""

    def source() -> tuple[object, float | None]:
        return signal.getsignal(number), signal.getitimer(_TIMERS[number])[1] if number in _TIMERS else None

    before = source()
    while frames and source() == before:
        handler(number, frames.pop(0))


def _set_handler(number: int, handler: Handler) -> None:
    """`signal.signal` also resets what the kernel calls, which faulthandler or a native library may have set."""
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _sigaction(number, None, action)
    signal.signal(number, handler)
    _sigaction(number, action, None)
