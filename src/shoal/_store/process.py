"""What stores do when their process forks, is signalled or ends."""

import weakref
from typing import Protocol

from shoal._lifecycle import exits, forks


class Resident(Protocol):
    def after_fork(self) -> None:
        """In the child: lets go of what belongs to the parent, without touching the parent's use of it."""

    def at_exit(self, failed: bool) -> None: ...


_residents: weakref.WeakSet[Resident] = weakref.WeakSet()
is_exiting = False


def raise_if_from_signal_handler(error: OSError) -> None:
    """A handler's `raise TimeoutError` is the user's way to end a wait, and no fault of a connection."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    module = trace.tb_frame.f_globals.get("__name__", "") if trace else "socket"
    if module not in ("socket", "ssl", "http.client") and not module.startswith(("shoal._store.", "shoal._net.")):
        raise error


def enrol(resident: Resident) -> None:
    _residents.add(resident)
    exits.at_exit(exits.Stage.STORES, _at_exit)


def _at_exit() -> None:
    global is_exiting
    is_exiting = True
    failed = exits.exception_in_flight() is not None
    for resident in list(_residents):
        resident.at_exit(failed)


@forks.in_child
def _after_fork() -> None:
    for resident in list(_residents):
        resident.after_fork()
