"""A thread pool that takes messages straight from a port, with no dispatcher thread in between."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from shoal._core.engine import Engine

_log = logging.getLogger("shoal")


class _ThisThread(threading.local):
    pool: "Pool | None" = None
    serves = False  # whether it works for RPC, and so must never be held back by backpressure


this_thread = _ThisThread()


class Pool:
    """At most `size` threads are active at once. One that waits for RPC does not count, and another starts."""

    def __init__(self, name: str, size: int, engine: Engine, port: int) -> None:
        self._name, self.size, self._engine, self._port = name, size, engine, port
        self._lock = threading.RLock()
        self._active = 0
        self._idle: list[None] = []  # a counter that needs no lock
        self._senders: dict[threading.Thread, list[int | None]] = {}  # the peer that each thread works for
        self.tasks: deque[Callable[[], object]] = deque()
        self._closed = False

    def start(self, handle: Callable[[bytes, list[Any]], None]) -> None:
        self._handle = handle
        self._grow()

    def submit(self, task: Callable[[], object]) -> None:
        self.tasks.append(task)
        self._engine.send_message(0, self._port, b"")

    def begin_wait(self) -> None:
        with self._lock:
            self._active -= 1
            self._grow()

    def end_wait(self) -> None:
        # This may exceed `size`. Waiting could deadlock, as this thread may hold a lock that the active ones want.
        with self._lock:
            self._active += 1

    def working_for(self) -> list[int]:
        """The peer behind each message that other threads are handling now."""
        me = threading.current_thread()
        peers = [sender[0] for thread, sender in self._senders.copy().items() if thread is not me]
        return [peer for peer in peers if peer is not None]

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._engine.close_port(self._port)

    def join(self, deadline: float) -> int:
        """After `close`: runs the tasks that are left, and returns how many threads outlast the deadline."""
        while self.tasks:
            self._run_task()
        threads = [thread for thread in self._senders.copy() if thread is not threading.current_thread()]
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
        return sum(thread.is_alive() for thread in threads)

    def _grow(self) -> None:
        with self._lock:
            if self._idle or self._active >= self.size or self._closed:
                return
            sender: list[int | None] = [None]
            thread = threading.Thread(target=self._serve, args=(sender,), name=self._name, daemon=True)
            self._active += 1
            self._idle.append(None)
            try:
                thread.start()
                self._senders[thread] = sender
            except RuntimeError as error:
                self._active -= 1
                self._idle.pop()
                _log.warning("RPC could not start another thread, so calls wait for a busy one: %s", error)

    def _serve(self, sender: list[int | None]) -> None:
        this_thread.pool, this_thread.serves = self, True
        receive, port, handle, idle = self._engine.receive_message, self._port, self._handle, self._idle
        while message := receive(port, math.inf):
            sender[0] = message[0]
            idle.pop()
            if not idle and self._active < self.size:
                self._grow()
            try:
                if message[1]:
                    handle(message[1], message[2])
                else:
                    self._run_task()
            except BaseException:
                _log.exception("RPC failed to handle a message")
            sender[0] = message = None
            if self._active > self.size and self._retire():
                return
            idle.append(None)

    def _run_task(self) -> None:
        try:
            task = self.tasks.popleft()
        except IndexError:  # `join` took it
            return
        task()

    def _retire(self) -> bool:
        with self._lock:
            if self._active <= self.size:
                return False
            self._active -= 1
            del self._senders[threading.current_thread()]
            self._grow()
            return True


class Waiting:
    """A block in which this thread waits for RPC, and does not count as active in its pool."""

    def __enter__(self) -> None:
        if pool := this_thread.pool:
            pool.begin_wait()

    def __exit__(self, *_: object) -> None:
        if pool := this_thread.pool:
            pool.end_wait()


waiting = Waiting()


def lock_timeout(seconds: float) -> float | None:
    """The timeout as `threading` takes it, which refuses one that is infinite or nearly so."""
    return seconds if seconds < 1e9 else None
