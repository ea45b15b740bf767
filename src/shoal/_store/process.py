"""What stores do when their process forks or ends."""

import atexit
import os
import socket
import sys
import weakref
from collections.abc import Callable
from typing import Protocol


class Resident(Protocol):
    def after_fork(self) -> None:
        """In the child: lets go of what belongs to the parent, without touching the parent's use of it."""

    def at_exit(self, failed: bool) -> None: ...


_residents: weakref.WeakSet[Resident] = weakref.WeakSet()
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_finalizer_pid = 0

# What a process that will leave by `os._exit` must still do, last first, after its residents have been told.
before_abrupt_exit: list[Callable[[], None]] = []


def new_socket(family: int) -> socket.socket:
    """A stream socket that a forked child closes, or the child would hide its parent's death."""
    created = socket.socket(family, socket.SOCK_STREAM)
    _sockets.add(created)
    return created


def enrol(resident: Resident) -> None:
    global _finalizer_pid
    _residents.add(resident)
    # The children that multiprocessing forks skip `atexit`, but do run its own finalizers.
    multiprocessing = sys.modules.get("multiprocessing")
    if _finalizer_pid != os.getpid() and multiprocessing and multiprocessing.parent_process():
        _finalizer_pid = os.getpid()
        if multiprocessing.get_start_method(allow_none=True) != "spawn":
            from multiprocessing.util import Finalize

            Finalize(None, _at_abrupt_exit, exitpriority=-100)


def is_failing() -> bool:
    """Whether an exception is ending the process, or the block that is being left."""
    error = sys.exception() or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def _at_exit() -> None:
    failed = is_failing()
    for resident in list(_residents):
        resident.at_exit(failed)


def _at_abrupt_exit() -> None:
    _at_exit()
    if not is_failing():
        for step in reversed(before_abrupt_exit):
            step()


def _after_fork() -> None:
    for inherited in list(_sockets):
        if (descriptor := inherited.detach()) >= 0:  # `close` would wait for the socket's file objects
            os.close(descriptor)
    for resident in list(_residents):
        resident.after_fork()


atexit.register(_at_exit)
os.register_at_fork(after_in_child=_after_fork)
