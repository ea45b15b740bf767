"""Where this process's threads are."""

import sys
import threading
import traceback
from types import FrameType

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
        summary = traceback.StackSummary.extract(iter(shown), limit=_FRAMES)
        name = thread.name if thread.name not in stacks else f"{thread.name} ({thread.native_id})"
        stacks[name] = "".join(reversed(summary.format()))
    return stacks


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
