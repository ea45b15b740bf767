"""Tells whether a thread is blocked in an op where no hook sees its wait: in DDP's reducer, or in CUDA."""

import contextlib
import itertools
import sys
import threading
import time
import traceback
from typing import NamedTuple

from shoal import _site
from shoal._watch.recorder import Entry

_IDLE_SHARE = 0.02  # of a core
_SPINNING_SHARE = 0.3


class _Sample(NamedTuple):
    place: tuple[int, int]  # its innermost frame, and the instruction there
    cpu_s: float


class Waiter(NamedTuple):
    native_id: int
    is_certain: bool


class Threads:
    """Compares each Python thread with the sample before. Runs on the mesh's thread."""

    def __init__(self) -> None:
        self._samples: dict[int, _Sample] = {}
        self._sampled_at = 0.0
        self._still: dict[int, float] = {}  # the threads that have not moved, and the share of a core that each used

    @property
    def main_is_idle(self) -> bool:
        """Whether the main thread has stood still, and computed nothing."""
        return self._still.get(threading.main_thread().ident or 0, 1) < _IDLE_SHARE

    def sample(self) -> None:
        before, elapsed_s = self._samples, time.monotonic() - self._sampled_at
        frames, self._samples, self._sampled_at = sys._current_frames(), {}, time.monotonic()
        for thread in threading.enumerate():
            if thread.ident in frames and thread.native_id:
                frame = frames[thread.ident]
                with contextlib.suppress(OSError):  # it has just ended
                    self._samples[thread.ident] = _Sample((id(frame), frame.f_lasti), _cpu_s(thread.native_id))
        self._still = {
            thread: (now.cpu_s - before[thread].cpu_s) / elapsed_s
            for thread, now in self._samples.items()
            if thread in before and before[thread].place == now.place
        }

    def forget(self) -> None:
        self._samples, self._still = {}, {}

    def waiter_of(self, entry: Entry, on_gpu: bool) -> Waiter | None:
        """It is certain only if the thread sleeps in the very call that started the op, as in DDP's backward."""
        threads = {thread.ident: thread for thread in threading.enumerate()}
        thread = threads.get(entry.thread, threading.main_thread())  # autograd's threads work for the main one
        frame = sys._current_frames().get(thread.ident or 0)
        if frame is None or thread.ident not in self._still or thread.native_id is None:
            return None
        share = self._still[thread.ident]
        stack = tuple((at.f_code.co_filename, line, at.f_code.co_name) for at, line in traceback.walk_stack(frame))
        # Under a regroup's guard the thread sleeps in shoal, where torch has called that.
        stack = tuple(itertools.dropwhile(lambda at: _site.is_shoals(at[0]), stack))
        if share < _IDLE_SHARE and stack and _site.is_torchs(stack[0][0]):
            return Waiter(thread.native_id, stack == entry.stack[-len(stack) :] and not on_gpu)
        return Waiter(thread.native_id, False) if on_gpu and share > _SPINNING_SHARE else None  # CUDA spins to wait


def native_ids() -> dict[int | None, int]:
    """By the ids that Python and torch's recorder use."""
    return {thread.ident: thread.native_id for thread in threading.enumerate() if thread.native_id}


def name_of(ident: int) -> str:
    return next((thread.name for thread in threading.enumerate() if thread.ident == ident), "")


def _cpu_s(native_id: int) -> float:
    """`pthread_getcpuclockid` would crash on a thread that has ended, so this builds Linux's id of that clock."""
    return time.clock_gettime(~native_id << 3 | 6)
