"""What stores do when their process forks, is signalled or ends."""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Protocol

import shoal._net.forks  # noqa: F401 (so that in a child its hook runs before the one below)


class Resident(Protocol):
    def after_fork(self) -> None:
        """In the child: lets go of what belongs to the parent, without touching the parent's use of it."""

    def at_exit(self, failed: bool) -> None: ...


_residents: weakref.WeakSet[Resident] = weakref.WeakSet()
_finalizer_pid = 0
is_exiting = False

# What a process that will leave by `os._exit` must still do, last first, after its residents have been told.
before_abrupt_exit: list[Callable[[], None]] = []


def raise_if_from_signal_handler(error: OSError) -> None:
    """A handler's `raise TimeoutError` is the user's way to end a wait, and no fault of a connection."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    module = trace.tb_frame.f_globals.get("__name__", "") if trace else "socket"
    if module not in ("socket", "ssl", "http.client") and not module.startswith(("shoal._store.", "shoal._net.")):
        raise error


def enrol(resident: Resident) -> None:
    global _finalizer_pid
    _residents.add(resident)
    # The children that multiprocessing forks skip `atexit`, but do run its own finalizers.
    multiprocessing = sys.modules.get("multiprocessing")
    if _finalizer_pid != os.getpid() and multiprocessing and multiprocessing.parent_process():
        _finalizer_pid = os.getpid()
        if multiprocessing.get_start_method(allow_none=True) != "spawn":
            from multiprocessing.util import Finalize

            Finalize(None, _at_abrupt_exit, exitpriority=-200)  # after the mesh has said goodbye


def is_failing() -> bool:
    """Whether an exception is on its way through the caller."""
    error = sys.exception()
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def _at_exit() -> None:
    global is_exiting
    is_exiting = True
    # Python leaves the exception that ended a script there. At a prompt, it is only the last one shown.
    failed = is_failing() or (hasattr(sys, "last_value") and not hasattr(sys, "ps1"))
    for resident in list(_residents):
        resident.at_exit(failed)


def _at_abrupt_exit() -> None:
    # The child's next step would be this wait for its other threads, which may still need a store.
    threading._shutdown()  # type: ignore[attr-defined]
    _at_exit()
    if not is_failing():
        for step in reversed(before_abrupt_exit):
            step()


def _after_fork() -> None:
    for resident in list(_residents):
        resident.after_fork()


atexit.register(_at_exit)
os.register_at_fork(after_in_child=_after_fork)
