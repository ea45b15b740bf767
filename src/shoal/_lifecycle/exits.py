"""Runs clean-ups in the order of `Stage` as the process ends, and knows the exception that ends it.

A process can end in three ways that Python lets us see:

- A script runs `atexit` handlers, once its non-daemon threads have ended.
- If its main thread raised, those threads may never end. So the peers are told before Python waits for them.
- A child of multiprocessing runs that module's finalizers, and a forked one then calls `os._exit`. Python 3.11 runs
  them first, and skips `atexit` after a fork. 3.13 waits for the threads first, and runs them from `atexit`,
  when the exception is gone (child_exception.py).

Last come two C exit handlers, which know the exit status. One turns 0 into 1 after a failure that nobody saw
(status.py). In the other, the store's server waits for its clients (csrc/store/module.cpp).
"""

import atexit
import contextlib
import enum
import functools
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from typing import NoReturn

from shoal import _site
from shoal._lifecycle import child_exception, forks


class Stage(enum.IntEnum):
    SAVES = enum.auto()  # background checkpoints finish, while thread pools and process groups still work
    CALLS = enum.auto()  # process groups and RPC shut down
    MESH = enum.auto()  # the peers are told that this process leaves, and why
    STORES = enum.auto()  # store clients sign out
    # Only in a forked child that ends well, where neither Python's finalization nor C exit handlers run:
    GLOO = enum.auto()  # gloo's connections close
    SERVERS = enum.auto()  # store servers wait for their clients to leave


_MAX_QUOTE = 2000
_GOODBYE_S = 2.0
_AFTER_MULTIPROCESSINGS_OWN = -100  # a finalizer's priority; its queues flush at -5

_cleanups: dict[Callable[[], None], Stage] = {}
_hooked: object = None  # the process that has the hooks
_fatal: BaseException | None = None
_inherited: BaseException | None = None  # what the parent was handling when it forked this process
_job_threads: Callable[[], Iterable[int]] = list


def at_exit(stage: Stage, cleanup: Callable[[], None]) -> None:
    """Call this whenever something is made that needs the clean-up: in a forked child that renews the hooks.

    Within a stage, the clean-up that was registered last runs first. It may run twice, or with nothing to do.
    """
    # Hooks run last in, first out. The modules imported here register theirs first, so ours run before them.
    import multiprocessing.util

    global _hooked
    _cleanups.setdefault(cleanup, stage)
    parent = multiprocessing.parent_process()  # None in a spawned child too, while it imports the main module
    if _hooked == (os.getpid(), parent):
        return
    _hooked = os.getpid(), parent
    atexit.unregister(_on_python_exit)
    atexit.register(_on_python_exit)
    with contextlib.suppress(RuntimeError):  # Python is shutting down already
        import concurrent.futures.thread  # noqa: F401

        threading._register_atexit(_on_main_thread_exit)  # type: ignore[attr-defined]
    if parent:
        vars(sys).pop("last_value", None)  # it could only be the parent's
        child_exception.watch(_note_fatal)
        multiprocessing.util.Finalize(None, _on_child_exit, exitpriority=_AFTER_MULTIPROCESSINGS_OWN)


def also_at_os_exit() -> None:
    """Has `os._exit(0)` say goodbye to the peers, who could not otherwise tell it from a crash."""
    plain_exit, pid = os._exit, os.getpid()

    def exit_after_goodbye(status: int) -> NoReturn:
        try:
            if status == 0 and os.getpid() == pid:
                goodbye = threading.Thread(target=_run, args=(Stage.CALLS, Stage.MESH), name="shoal-exit", daemon=True)
                goodbye.start()
                goodbye.join(_GOODBYE_S)
        finally:
            plain_exit(status)

    exit_after_goodbye.__module__, exit_after_goodbye.__qualname__ = "os", "_exit"  # so that it still pickles
    os._exit = exit_after_goodbye


def finish_saves() -> None:
    """Runs the first stage early, for a caller that is about to have this job's processes killed."""
    _run(Stage.SAVES, Stage.SAVES)


def set_job_threads(find: Callable[[], Iterable[int]]) -> None:
    """`find` gives the native ids of the threads that communicate. Only they delay the news of a fatal exception."""
    global _job_threads
    _job_threads = find


def exception_in_flight() -> BaseException | None:
    """The exception that this thread is handling, or that is ending the process."""
    error = _handled() or _fatal
    if error is None and not threading.main_thread().is_alive():
        error = _uncaught()
    if isinstance(error, SystemExit):  # torch's spawn turns an exception into sys.exit(1)
        return (error.__context__ or error) if error.code else None
    return error


def quote(error: BaseException | None) -> str:
    """An exception and the line that raised it, for another rank's error message."""
    if error is None:
        return ""
    text = "".join(traceback.format_exception_only(error)).strip()[:_MAX_QUOTE]
    frames = [(at.f_code.co_filename, line, at.f_code.co_name) for at, line in traceback.walk_tb(error.__traceback__)]
    return f"{text} (at {_site.of_frames(reversed(frames))})" if frames else text


def _run(first: Stage, last: Stage) -> None:
    """A clean-up that raises does not keep the later ones from running."""
    with contextlib.ExitStack() as stack:
        for cleanup, stage in sorted(_cleanups.items(), key=lambda item: -item[1]):
            if first <= stage <= last:
                # A wait for a save raises only what a signal handler raised, which must end the wait for threads too.
                stack.callback(cleanup if stage is Stage.SAVES else functools.partial(_without_traceback, cleanup))


def _without_traceback(cleanup: Callable[[], None]) -> None:
    """A traceback at exit would hide the program's own, or make a run that went well look like a crash."""
    try:
        cleanup()
    except BaseException as error:
        logging.getLogger("shoal").warning("shoal: a clean-up at exit was cut short by %s", quote(error))


def _handled() -> BaseException | None:
    return None if sys.exception() is _inherited else sys.exception()


def _note_fatal() -> None:
    """In a child of multiprocessing, once its target has ended."""
    global _fatal
    _fatal = _fatal or _handled()


def _uncaught() -> BaseException | None:
    """The exception that ended the script. At an interactive prompt, the last one ended nothing."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _on_python_exit() -> None:
    _run(Stage.SAVES, Stage.STORES)


def _on_main_thread_exit() -> None:
    """Runs before Python waits for the non-daemon threads, one of which may wait for the main thread for ever."""
    global _fatal
    finish_saves()
    if _fatal and exception_in_flight():  # a child of multiprocessing has failed
        _run(Stage.CALLS, Stage.MESH)
        return
    others = {t.native_id for t in threading.enumerate() if not t.daemon and t is not threading.main_thread()}
    if (error := _uncaught()) and others and others.isdisjoint(_job_threads()):
        _fatal = error
        _run(Stage.CALLS, Stage.MESH)


def _on_child_exit() -> None:
    """May run before the child has waited for its threads, which may still need the job unless it has failed."""
    import multiprocessing

    _note_fatal()
    if failed := exception_in_flight():
        _run(Stage.SAVES, Stage.MESH)
    threading._shutdown()  # type: ignore[attr-defined]
    if multiprocessing.get_start_method(allow_none=True) == "spawn":  # `atexit` will follow
        _run(Stage.SAVES, Stage.MESH)
    else:
        _run(Stage.SAVES, Stage.STORES if failed else Stage.SERVERS)


@forks.in_child
def _forget_parents_exception() -> None:
    global _fatal, _inherited
    _fatal, _inherited = None, sys.exception()
