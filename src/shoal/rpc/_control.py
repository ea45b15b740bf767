"""One thread for the agent's own traffic and clocks. It runs no user code, so it is never stuck."""

import logging
import math
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from shoal._core.engine import Engine
from shoal.rpc._workers import Directory, Worker

_log = logging.getLogger("shoal")

_BATCH_S = 0.005  # bookkeeping gathers for this long, and so stays off the path of a call
_BATCH_ITEMS = 100  # keeps a message under the size up to which the links keep order


class Control:
    def __init__(self, engine: Engine, me: Worker, directory: Directory) -> None:
        self.alarm = math.inf
        self._engine = engine
        self._me = me
        self._directory = directory
        self._handlers: dict[str, Callable[..., None]] = {}
        self._flushers: list[Callable[[], None]] = []
        self._clocks: list[Callable[[float], float]] = []
        self._on_stranger: Callable[..., None] | None = None
        self._flush_wanted = False
        self._alarm_moved = False
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="shoal-rpc-control", daemon=True)

    def on(self, subject: str, handler: Callable[..., None]) -> None:
        """The handler gets the sending worker and the message's fields."""
        self._handlers[subject] = handler

    def on_stranger(self, handler: Callable[..., None]) -> None:
        """It sees an unknown worker's message first: the peer's index, the serial, the subject and fields."""
        self._on_stranger = handler

    def on_flush(self, flusher: Callable[[], None]) -> None:
        self._flushers.append(flusher)

    def on_alarm(self, clock: Callable[[float], float]) -> None:
        """The clock gets the time, and returns when it wants to be called next."""
        self._clocks.append(clock)

    def start(self) -> None:
        self._thread.start()

    def send(self, to: Worker, subject: str, *fields: object) -> None:
        if not to.gone:
            head = pickle.dumps((subject, self._me.serial, fields), 5)
            self._engine.send_message(to.index, to.control_port, head)

    def send_list(self, to: Worker, subject: str, items: Sequence[object]) -> None:
        for start in range(0, len(items), _BATCH_ITEMS):
            self.send(to, subject, items[start : start + _BATCH_ITEMS])

    def flush_soon(self) -> None:
        if not self._flush_wanted:
            self._flush_wanted = True
            self._wake()

    def set_alarm(self, when: float) -> None:
        if when < self.alarm:
            self.alarm, self._alarm_moved = when, True
            self._wake()

    def close(self) -> None:
        self._closed = True
        self._engine.close_port(self._me.control_port)
        if self._thread.is_alive():
            self._thread.join()

    def _wake(self) -> None:
        if not self._closed:
            self._engine.send_message(0, self._me.control_port, b"")

    def _run(self) -> None:
        flush_at = alarm_at = math.inf
        while not self._closed:
            wait = max(0, min(flush_at, alarm_at) - time.monotonic())
            message = self._engine.receive_message(self._me.control_port, wait)
            try:
                if message and message[1]:
                    self._dispatch(message[0], *pickle.loads(message[1]))
                now = time.monotonic()
                if now >= flush_at:
                    flush_at, self._flush_wanted = math.inf, False
                    for flusher in self._flushers:
                        flusher()
                if self._flush_wanted:
                    flush_at = min(flush_at, now + _BATCH_S)
                if now >= alarm_at or self._alarm_moved:
                    # Whoever adds a deadline that the clocks miss sees no alarm, and wakes this thread again.
                    self._alarm_moved = False
                    self.alarm = alarm_at = math.inf
                    self.alarm = min(clock(now) for clock in self._clocks)
                    alarm_at = max(self.alarm, now + _BATCH_S)
            except Exception:
                _log.exception("RPC's control thread failed to handle a message")

    def _dispatch(self, index: int, subject: str, serial: int, fields: tuple[Any, ...]) -> None:
        if serial not in self._directory.by_serial and self._on_stranger:
            self._on_stranger(index, serial, subject, fields)
        if sender := self._directory.by_serial.get(serial):
            self._handlers[subject](sender, *fields)
