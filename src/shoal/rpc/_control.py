"""The control thread, which handles control messages and timers. It runs no user code, so it is never stuck."""

import logging
import math
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from shoal._core.engine import Engine
from shoal.rpc._messages import Envelope, Hello, Message
from shoal.rpc._pool import lock_timeout, waiting
from shoal.rpc._workers import Directory, Worker

M = TypeVar("M", bound=Message)

_log = logging.getLogger("shoal")

_BATCH_S = 0.005  # bookkeeping is batched for this long, which keeps it off the path of a call
_BATCH_ITEMS = 100  # links keep only small messages in order


class Control:
    def __init__(self, engine: Engine, me: Worker, directory: Directory) -> None:
        self.alarm = math.inf  # when the timers run next
        self.timers: list[Callable[[float], float]] = []  # each gets the time, and returns when to run again
        self.flushers: list[Callable[[], None]] = []  # each sends its batch, after `flush_soon`
        self.add_newcomer: Callable[[int, Hello, int], object] | None = None  # (serial, message, peer's index)
        self._engine, self._me, self._workers = engine, me, directory.by_serial
        self._handlers: dict[type, Callable[[Worker, Any], None]] = {}
        self._tasks: deque[Callable[[], None] | None] = deque()
        self._changed = threading.Condition()
        self._flush_wanted = self._alarm_moved = self._closed = False
        self._thread = threading.Thread(target=self._run, name="shoal-rpc-control", daemon=True)

    def on(self, kind: type[M], handler: Callable[[Worker, M], None]) -> None:
        self._handlers[kind] = handler

    def start(self) -> None:
        self._thread.start()

    def send(self, to: Worker, message: Any) -> None:
        if not to.gone:  # pickled, because msgspec's codecs refuse the lone surrogates that a cause may hold
            head = pickle.dumps(msgspec.to_builtins(Envelope(self._me.serial, message)))
            self._engine.send_message(to.index, to.control_port, head)

    def send_batches(self, to: Worker, kind: Callable[[list[Any]], Message], items: list[Any]) -> None:
        for start in range(0, len(items), _BATCH_ITEMS):
            self.send(to, kind(items[start : start + _BATCH_ITEMS]))

    def submit(self, task: Callable[[], None] | None) -> None:
        """Runs the task on the control thread, after the messages that have arrived. None only wakes the thread."""
        if not self._closed:
            self._tasks.append(task)
            self._engine.send_message(0, self._me.control_port, b"")

    def flush_soon(self) -> None:
        if not self._flush_wanted:
            self._flush_wanted = True
            self.submit(None)

    def set_alarm(self, when: float) -> None:
        if when < self.alarm:
            self.alarm, self._alarm_moved = when, True
            self.submit(None)

    def wait_until(self, condition: Callable[[], object], timeout: float) -> bool:
        """For other threads. The condition is checked again after each `notify`, and when a worker is gone."""
        with waiting, self._changed:
            return bool(self._changed.wait_for(condition, lock_timeout(timeout)))

    def notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        self._closed = True
        self._engine.close_port(self._me.control_port)
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        flush_at = alarm_at = math.inf
        while not self._closed:
            wait = max(0, min(flush_at, alarm_at) - time.monotonic())
            message = self._engine.receive_message(self._me.control_port, wait)
            try:
                if message and message[1]:
                    self._dispatch(message[0], msgspec.convert(pickle.loads(message[1]), Envelope))
                elif message and (task := self._tasks.popleft()):
                    task()
                now = time.monotonic()
                if now >= flush_at:
                    flush_at, self._flush_wanted = math.inf, False
                    for flusher in self.flushers:
                        flusher()
                if self._flush_wanted:
                    flush_at = min(flush_at, now + _BATCH_S)
                if now >= alarm_at or self._alarm_moved:
                    # Cleared first: a thread that adds a deadline while the timers run then wakes this one again.
                    self._alarm_moved = False
                    self.alarm = alarm_at = math.inf
                    self.alarm = min(timer(now) for timer in self.timers)
                    alarm_at = max(self.alarm, now + _BATCH_S)
            except Exception:
                _log.exception("RPC's control thread failed to handle a message")

    def _dispatch(self, peer_index: int, envelope: Envelope) -> None:
        message = envelope.message
        if isinstance(message, Hello) and envelope.sender not in self._workers and self.add_newcomer:
            self.add_newcomer(envelope.sender, message, peer_index)
        if sender := self._workers.get(envelope.sender):
            self._handlers[type(message)](sender, message)
