"""Where this process's threads are, and which of them could still act."""

import signal
import sys
import threading
import traceback
from collections.abc import Collection
from types import FrameType

from shoal import _site

_FRAMES = 20


def capture() -> dict[str, str]:
    """By thread, the main one first. shoal's own threads count only while they run the user's code."""
    frames = sys._current_frames()
    stacks = {}
    for thread in threading.enumerate():
        if (innermost := frames.get(thread.ident or 0)) is None:
            continue
        walked = list(traceback.walk_stack(innermost))
        packages = [_package(frame) for frame, _ in walked]
        if thread.name.startswith("shoal-") and set(packages) <= {"shoal", *sys.stdlib_module_names}:
            continue
        shown = [entry for entry, package in zip(walked, packages, strict=True) if package != "shoal"]
        # The innermost frames, and the user's own however deep in a library the thread is.
        shown = [at for depth, at in enumerate(shown) if depth < _FRAMES or _site.is_users(at[0].f_code.co_filename)]
        summary = traceback.StackSummary.extract(iter(shown), limit=2 * _FRAMES)
        name = thread.name if thread.name not in stacks else f"{thread.name} ({thread.native_id})"
        stacks[name] = "".join(reversed(summary.format()))
    return stacks


def find_free_agents(known: Collection[int]) -> list[str]:
    """What will run the user's code by itself: an alarm, a timer, or a thread that is at work in that code.

    `known` threads are left out. So are those of libraries, such as tqdm's, which are present in most jobs.
    """
    frames, found = sys._current_frames(), []
    for thread in threading.enumerate():
        frame = frames.get(thread.ident or 0)
        if frame is None or thread.native_id in known or thread.name.startswith("shoal-") or _waits_for_ever(frame):
            continue
        files = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
        if isinstance(thread, threading.Timer) or any(map(_site.is_users, files)):
            found.append(f"thread {thread.name!r}")
    if signal.getitimer(signal.ITIMER_REAL)[0] and callable(signal.getsignal(signal.SIGALRM)):
        found.append("the handler of a pending SIGALRM")
    return found


def _waits_for_ever(frame: FrameType) -> bool:
    """Whether it is in a wait of `threading` with no timeout, which only another thread can end."""
    return _package(frame) == "threading" and frame.f_locals.get("timeout", 0) in (None, -1)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
