"""The part of a run that needs a `Manager`: checkpoints, and the save on SIGTERM."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from types import FrameType
from typing import Any

from shoal.checkpoint._manager import Manager
from shoal.elastic._roll_call import History


class Disk:
    """The checkpoints of one state in one world. Every rank makes the same calls."""

    def __init__(self, manager: Manager, every: int, state: Any, history: History) -> None:
        self._manager, self._every, self._state, self._history = manager, every, state, history
        self._last_step: int | None = None
        self._running: tuple[int, Future[None]] | None = None

    def restore(self) -> int | None:
        self._history.saved_step = self._manager.restore(self._state)
        return self._history.saved_step

    def offer(self, step: int, *, now: bool) -> None:
        """Starts a save if one is due. With `now`, or if there is no checkpoint to fall back to, makes one."""
        last, self._last_step = self._last_step, step
        if step == self._history.saved_step:
            return
        if now or self._history.saved_step is None:
            if not (self._running and self._running[0] == step and self._running[1].exception() is None):
                self._manager.save(step, self._state)
            self._history.saved_step = step
        elif last is not None and step // self._every > last // self._every:
            self._running = step, self._manager.async_save(step, self._state)


class Sigterm:
    has_come = False

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        """The signal takes effect when the block ends: the program's own handler runs, and the process exits."""
        previous, pid = signal.getsignal(signal.SIGTERM), os.getpid()
        if threading.current_thread() is not threading.main_thread() or previous in (None, signal.SIG_IGN):
            yield
            return

        def note(number: int, _: FrameType | None) -> None:
            self.has_come = True
            if os.getpid() != pid:  # a forked child does not train
                signal.signal(number, previous)
                signal.raise_signal(number)

        signal.signal(signal.SIGTERM, note)
        try:
            yield
        except Terminated:
            pass
        finally:
            if signal.getsignal(signal.SIGTERM) is note:
                signal.signal(signal.SIGTERM, previous)
        if self.has_come:
            if callable(previous):
                previous(signal.SIGTERM, None)
            raise SystemExit(128 + signal.SIGTERM)


class Terminated(BaseException):
    """Unwinds `train` on a rank that got SIGTERM, once the state is saved."""
