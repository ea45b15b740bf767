"""Where this process's threads are, and which of them could still act."""

import itertools
import signal
import sys
import textwrap
import threading
import traceback
from collections.abc import Collection, Mapping, Sequence
from types import FrameType

from shoal import _site, _wording

_FRAMES = 20
_SIDES = 4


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


def format_frames(frames: Sequence[_site.Frame]) -> str:
    """Of a recorded call, whose frames come innermost first. It ends where the call entered torch."""
    outside = list(itertools.dropwhile(lambda frame: _site.is_torchs(frame[0]), frames)) or frames
    shown = [at for depth, at in enumerate(outside) if depth < _FRAMES or _site.is_users(at[0])][: 2 * _FRAMES]
    while len(shown) > 1 and _site.is_plumbing(shown[-1][0]):
        shown.pop()
    return "".join(traceback.format_list([(*frame, None) for frame in reversed(shown)]))


def of_sides(stacks: Mapping[int, str], odd: Collection[int]) -> str:
    """One of the ranks' stacks for each side, the odd ones first, as lines to add to an error."""
    sides: dict[tuple[bool, str], list[int]] = {}
    for rank in sorted(stacks, key=lambda rank: (rank not in odd, rank)):
        if stacks[rank]:
            sides.setdefault((rank in odd, stacks[rank]), []).append(rank)
    shown = [f"{_wording.ranks(ranks)} at:\n{stack}" for (_, stack), ranks in list(sides.items())[:_SIDES]]
    return textwrap.indent("".join(shown), "  ").strip()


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


def is_in_callback() -> bool:
    """Whether a thread that Python did not start, such as gloo's or autograd's, is running Python."""
    started = {thread.ident for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)}
    return not started.issuperset(sys._current_frames())


def _waits_for_ever(frame: FrameType) -> bool:
    """Whether it is in a wait of `threading` with no timeout, which only another thread can end."""
    return _package(frame) == "threading" and frame.f_locals.get("timeout", 0) in (None, -1)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
