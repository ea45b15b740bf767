"""What every kind of store's watch shares."""

import math
import sys
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from shoal._store.errors import StoreError, StoreTimeout

Event = tuple[str, bytes | None]


class Watch(Iterator[Event], AbstractContextManager["Watch"]):
    """An iterator of (key, value): the keys that were there, then each change. A deletion's value is None."""

    timeout_s = math.inf
    _closed = True  # until there is something to release

    def __init__(self, prefix: bytes) -> None:
        self._prefix = prefix
        self._ready: deque[Event] = deque()
        self._closed = False

    def __next__(self) -> Event:
        if not self._ready and not self._closed:
            try:
                events = self._fetch(self.timeout_s)
                self._ready.extend((key.decode(errors="replace"), value) for key, value in events)
            except StoreError:
                if not self._closed:
                    raise
        if self._closed:
            raise StopIteration
        if not self._ready:
            raise StoreTimeout(f"No key under {self._prefix.decode()!r} changed for {self.timeout_s:g} s.")
        return self._ready.popleft()

    def close(self) -> None:
        """Ends the iteration, also in a thread that is waiting in it."""
        if not self._closed:
            self._closed = True
            self._release()

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then the client has signed out, and modules' globals may be None
            self.close()

    @abstractmethod
    def _fetch(self, timeout_s: float) -> list[tuple[bytes, bytes | None]]:
        """The next events, or none after the timeout."""

    @abstractmethod
    def _release(self) -> None: ...
