"""The one save that may run beside training."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from shoal._lifecycle import exits, forks

_log = logging.getLogger("shoal")
_running: Future[None] | None = None
_turn = threading.Lock()


def wait() -> None:
    """Returns once no save runs in the background. That save reports its own failure."""
    if _running is not None:
        _running.exception()


@contextlib.contextmanager
def turn() -> Iterator[None]:
    """Inside this no save runs in the background, and no other thread can start one."""
    with _turn:
        wait()
        yield


def start(work: Callable[[], None], place: str) -> Future[None]:
    """Call this inside a `turn`."""
    global _running
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()  # one rank cannot call off what the others wait for

    def run() -> None:
        try:
            work()
        except BaseException as error:
            _log.error("the background save to %s failed: %s", place, error)  # nobody may look at the future
            future.set_exception(error)
        else:
            future.set_result(None)

    exits.at_exit(exits.Stage.SAVES, wait)
    threading.Thread(target=run, name="shoal-checkpoint", daemon=False).start()
    _running = future
    return future


@forks.in_child
def _forget_parents_save() -> None:
    global _running, _turn
    _running, _turn = None, threading.Lock()
