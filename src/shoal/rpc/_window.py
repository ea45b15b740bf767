"""Backpressure: bounds what one worker has asked of another and not had answered."""

import threading

MAX_CALLS = 2048
MAX_BYTES = 256 << 20


class Window:
    """The unanswered calls to one worker. A call that timed out stays, since it still waits over there."""

    def __init__(self) -> None:
        self.full = False
        self._sizes: dict[int, int] = {}
        self._bytes = 0
        self._lock = threading.RLock()
        self._room = threading.Condition(self._lock)

    def __len__(self) -> int:
        return len(self._sizes)

    def add(self, call: int, size: int) -> None:
        with self._lock:
            self._sizes[call] = size
            self._bytes += size
            if len(self._sizes) >= MAX_CALLS or self._bytes >= MAX_BYTES:
                self.full = True

    def remove(self, call: int) -> None:
        with self._lock:
            self._bytes -= self._sizes.pop(call, 0)
            # Opening with room to spare wakes the caller once for many replies.
            if self.full and len(self._sizes) <= MAX_CALLS * 3 // 4 and self._bytes < MAX_BYTES:
                self.full = False
                self._room.notify_all()

    def clear(self) -> None:
        with self._lock:
            self._sizes.clear()
            self._bytes = 0
            self.full = False
            self._room.notify_all()

    def wait(self, seconds: float) -> bool:
        """Whether there is room, now or within this time."""
        with self._lock:
            return self._room.wait_for(lambda: not self.full, seconds)
