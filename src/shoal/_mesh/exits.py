"""Runs clean-ups as the process ends, and knows the exception that ends it."""

import atexit
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable

_MAX_QUOTE = 2000

_cleanups: list[Callable[[], None]] = []
_hooked = False
_fatal: BaseException | None = None


def at_exit(cleanup: Callable[[], None]) -> None:
    """Like atexit.register, but once for each function, and also in children of multiprocessing."""
    global _hooked
    if cleanup not in _cleanups:
        _cleanups.append(cleanup)
    if not _hooked:
        _hooked = True
        atexit.register(_clean_up)
        if multiprocessing.parent_process():
            multiprocessing.util.Finalize(None, _on_child_exit, exitpriority=-100)


def exception_in_flight() -> BaseException | None:
    """The exception that this thread is handling, or that is ending the process."""
    error = sys.exc_info()[1] or _fatal
    if error is None and not threading.main_thread().is_alive() and not hasattr(sys, "ps1"):
        error = getattr(sys, "last_value", None)
    if isinstance(error, SystemExit):  # torch's spawn turns an exception into sys.exit(1)
        return (error.__context__ or error) if error.code else None
    return error


def quote(error: BaseException | None) -> str:
    """An exception and the line that raised it, for another rank's error message."""
    if error is None:
        return ""
    text = "".join(traceback.format_exception_only(error)).strip()[:_MAX_QUOTE]
    frames = list(traceback.walk_tb(error.__traceback__))
    users = [
        at for at in frames if at[0].f_globals.get("__name__", "").split(".")[0] not in ("torch", "shoal")
    ]
    if not frames:
        return text
    frame, line = (users or frames)[-1]
    return f"{text} (at {frame.f_code.co_filename}:{line})"


def _clean_up() -> None:
    while _cleanups:
        _cleanups.pop()()


def _on_child_exit() -> None:
    """Such a child skips atexit, and has not yet waited for its threads, which may still need the job."""
    global _fatal
    _fatal = sys.exc_info()[1]
    others = [t for t in threading.enumerate() if not t.daemon and t is not threading.current_thread()]
    if exception_in_flight() or not others:
        return _clean_up()

    def after_the_others() -> None:
        for thread in others:
            thread.join()
        _clean_up()

    threading.Thread(target=after_the_others, name="shoal-exit").start()


def _forget_in_child() -> None:
    global _hooked
    _cleanups.clear()
    _hooked = False


os.register_at_fork(after_in_child=_forget_in_child)
