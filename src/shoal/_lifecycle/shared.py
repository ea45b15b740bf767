"""An object of which a process has at most one."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from shoal._lifecycle import forks

T = TypeVar("T")


class Shared(Generic[T]):
    """Makes the object for its first user, and closes it after its last. A forked child starts with none."""

    def __init__(self, make: Callable[[], T], close: Callable[[T], None]) -> None:
        self.current: T | None = None
        self._make = make
        self._close = close
        self._users = 0
        self._lock = threading.RLock()
        self._inherited: list[T] = []  # kept alive: their clean-up would act on the parent's epoll
        forks.in_child(self._forget_in_child)

    @property
    def users(self) -> int:
        return self._users

    def acquire(self) -> T:
        with self._lock:
            if self.current is None:
                self.current, self._users = self._make(), 0
            self._users += 1
            return self.current

    def release(self, used: T) -> None:
        """Does nothing for an object that has been closed, or that is a parent process's."""
        with self._lock:
            if used is self.current:
                self._users -= 1
                if not self._users:
                    self.close()

    def close(self) -> None:
        """Closes the object, whoever still uses it."""
        with self._lock:
            used, self.current = self.current, None
            if used is not None:
                self._close(used)

    def _forget_in_child(self) -> None:
        if self.current is not None:
            self._inherited.append(self.current)
        self.current, self._lock = None, threading.RLock()
