"""Runs clean-ups as the process ends, and knows the exception that ends it."""

import atexit
import contextlib
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable

_MAX_QUOTE = 2000

_cleanups: list[Callable[[], None]] = []
_hooked = False
_fatal: BaseException | None = None
_users: Callable[[], Iterable[int]] = list


def at_exit(cleanup: Callable[[], None]) -> None:
    """Like atexit.register, but once for each function, and also in children of multiprocessing."""
    global _hooked
    if cleanup not in _cleanups:
        _cleanups.append(cleanup)
    if not _hooked:
        _hooked = True
        atexit.register(_clean_up)
        with contextlib.suppress(AttributeError, RuntimeError):  # nothing public runs before threads are joined
            threading._register_atexit(_on_main_thread_exit)  # type: ignore[attr-defined]
        if multiprocessing.parent_process():
            multiprocessing.util.Finalize(None, _on_child_exit, exitpriority=-100)


def leave_early_without(users: Callable[[], Iterable[int]]) -> None:
    """`users` gives the native ids of the job's threads. No other delays the news of a fatal exception."""
    global _users
    _users = users


def exception_in_flight() -> BaseException | None:
    """The exception that this thread is handling, or that is ending the process."""
    error = sys.exc_info()[1] or _fatal
    if error is None and not threading.main_thread().is_alive():
        error = _last_fatal()
    if isinstance(error, SystemExit):  # torch's spawn turns an exception into sys.exit(1)
        return (error.__context__ or error) if error.code else None
    return error


def quote(error: BaseException | None) -> str:
    """An exception and the line that raised it, for another rank's error message."""
    if error is None:
        return ""
    text = "".join(traceback.format_exception_only(error)).strip()[:_MAX_QUOTE]
    frames = list(traceback.walk_tb(error.__traceback__))
    users = [at for at in frames if at[0].f_globals.get("__name__", "").split(".")[0] not in ("torch", "shoal")]
    if not frames:
        return text
    frame, line = (users or frames)[-1]
    return f"{text} (at {frame.f_code.co_filename}:{line})"


def _clean_up() -> None:
    while _cleanups:
        _cleanups.pop()()


def _on_main_thread_exit() -> None:
    """atexit runs only once all other threads have ended, and one may wait for the main thread for ever."""
    global _fatal
    if not _cleanups or (error := _last_fatal()) is None:
        return
    others = {t.native_id for t in threading.enumerate() if not t.daemon and t is not threading.main_thread()}
    if others and others.isdisjoint(_users()):
        _fatal = error
        _clean_up()


def _last_fatal() -> BaseException | None:
    """At an interactive prompt, the last exception ended nothing."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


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
