"""Writes the launcher's output on a thread, so that a slow reader holds up neither signals nor the store."""

import asyncio
import contextlib
import os
import queue
import select
import threading
from collections.abc import Callable

_MAX_BACKLOG_BYTES = 1 << 20


class Writer:
    """Calls `on_error(fd, error)` once for a file that fails, and drops what is meant for it from then on."""

    def __init__(self, on_error: Callable[[int, OSError], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_error = on_error
        self._queue: queue.SimpleQueue[tuple[int, bytes] | asyncio.Future[None]] = queue.SimpleQueue()
        self._queued_bytes = 0
        self._written_bytes = 0  # the thread's alone
        threading.Thread(target=self._work, name="shoal-output", daemon=True).start()

    @property
    def behind(self) -> bool:
        return self._queued_bytes - self._written_bytes > _MAX_BACKLOG_BYTES

    def write(self, fd: int, data: bytes) -> None:
        if data:
            self._queued_bytes += len(data)
            self._queue.put((fd, data))

    def flushed(self) -> asyncio.Future[None]:
        """Done once everything that was queued before has been written."""
        future = self._loop.create_future()
        self._queue.put(future)
        return future

    def _work(self) -> None:
        broken = set()
        while True:
            item = self._queue.get()
            if not isinstance(item, tuple):
                self._on_loop(_complete, item)
                continue
            fd, data = item
            try:
                if fd not in broken:
                    _write_all(fd, data)
            except OSError as error:
                broken.add(fd)
                self._on_loop(self._on_error, fd, error)
            self._written_bytes += len(data)

    def _on_loop(self, function: Callable[..., None], *args: object) -> None:
        with contextlib.suppress(RuntimeError):  # the launcher is exiting, and has given up on a stuck reader
            self._loop.call_soon_threadsafe(function, *args)


def _complete(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def _write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:  # another program left the file non-blocking
            select.select([], [fd], [])
