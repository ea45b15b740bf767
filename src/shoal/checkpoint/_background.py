"""The one save that may run beside training, and its future."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from shoal._errors import Error
from shoal._lifecycle import exits, forks, status

_QUIET_EXIT_S = 5.0

_log = logging.getLogger("shoal")


class SaveFuture(Future[None]):
    """Its failure keeps the process from exiting with 0, until `result` or `exception` has handed it to a caller."""

    def __init__(self, place: str) -> None:
        super().__init__()
        self.place = place
        self.set_running_or_notify_cancel()  # one rank cannot call off what the others wait for

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _forget(self)
        return error

    def _wait(self, timeout: float | None = None) -> None:
        super().exception(timeout)

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            try:
                _log.error("the background save to %s failed: %s", self.place, error)
                _unseen[self] = type(error)
                status.add_failure(self, f"the background save to {self.place} failed: {error}")
            finally:
                self.set_exception(error)
        else:
            _forget(self)
            self.set_result(None)


_running: SaveFuture | None = None
_unseen: dict[SaveFuture, type[BaseException]] = {}  # the failures that no caller has seen
_lock = threading.Lock()
_lock_holder: int | None = None


def wait() -> None:
    """Returns once no save runs in the background. That save reports its own failure."""
    if _running is not None:
        _running._wait()


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Inside this no save runs in the background, and no other thread can start one."""
    global _lock_holder
    if _lock_holder == threading.get_ident():
        raise Error("async_save was called while this thread was copying the state for another. Use save here.")
    with _lock:
        try:
            _lock_holder = threading.get_ident()
            wait()
            yield
        finally:
            _lock_holder = None


def start(work: Callable[[], None], place: str) -> Future[None]:
    """Call this inside `exclusive`. If Python is exiting, the work is done by the time that it returns."""
    global _running
    future = SaveFuture(place)
    exits.at_exit(exits.Stage.SAVES, _wait_at_exit)
    if _start_thread(lambda: future._run(work)):
        _running = future
    else:
        future._run(work)
    return future


def forget_failures(keep: type[BaseException]) -> None:
    """Lets the process exit with 0 after all, unless a save has failed with this type of error."""
    for future, kind in list(_unseen.items()):
        if not issubclass(kind, keep):
            _forget(future)


def _forget(future: SaveFuture) -> None:
    _unseen.pop(future, None)
    status.remove_failure(future)


def _start_thread(target: Callable[[], None]) -> bool:
    if not threading.current_thread().is_alive():
        return False  # the main thread, in an exit handler: Python waits for no more threads
    try:
        threading.Thread(target=target, name="shoal-checkpoint", daemon=False).start()
    except RuntimeError:  # Python 3.12.0 to 3.12.2 start none once the main thread has ended
        return False
    return True


def _wait_at_exit() -> None:
    if (future := _running) is None:
        return
    try:
        with contextlib.suppress(TimeoutError):
            return future._wait(_QUIET_EXIT_S)
        _log.warning("this process is ending, and waits for its background save to %s", future.place)
        future._wait()
    except BaseException:  # from a signal handler
        if not future.done():
            status.add_failure(future, f"the wait for the background save to {future.place} was interrupted")
        raise


@forks.in_child
def _forget_parents_saves() -> None:
    global _running, _lock, _lock_holder
    _running, _lock, _lock_holder = None, threading.Lock(), None
    _unseen.clear()
