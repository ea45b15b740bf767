"""A client's calls to a server, carried over connections that may drop.

Each call in flight has a *slot* with its own connection, so a blocked call holds up no other. The server caches the
reply to a slot's last write, so a write can be resent after a reconnect and is still applied once.
"""

import contextlib
import errno
import math
import os
import socket
import threading
import time

from shoal._core.store import exchange
from shoal._net import sockets
from shoal._store import process, wire
from shoal._store.dialer import Dialer
from shoal._store.errors import ConnectTimeout, StoreError, StoreUnreachable, closed

RESEND_S = 300.0  # half as long as the server remembers a slot
_REFUSED_S = 1.0  # a closed port means that the server is gone, unless a proxy in between is restarting
_SLACK_S = 2.0  # how late a server may be with its answer before it counts as silent

Reply = tuple[int, int, list[bytes]]


class Slot:
    def __init__(self) -> None:
        self.id = os.urandom(16)
        self.sequence = 0
        self.socket: socket.socket | None = None
        self.descriptor = -1  # of the socket, while that is fit for a new call
        self.ended = False
        self.busy = False


class Session:
    _keepalive: threading.Thread | None

    def __init__(self, dialer: Dialer, timeout_s: float) -> None:
        self.dialer = dialer
        self._start()
        process.in_child(self._after_fork)
        process.at_exit(self._at_exit)
        slot = self.new_slot()
        deadline = time.monotonic() + timeout_s
        pause_s = 0.002
        while True:
            try:
                self._connect(slot, deadline)
                break
            except OSError as error:
                process.raise_if_from_signal_handler(error)
                dialer.forget()
                if (left_s := deadline - time.monotonic()) <= 0:
                    raise ConnectTimeout(
                        f"Connecting to {dialer.url} timed out after {timeout_s:g} s: {_reason(error)}. "
                        "Check that its host has started it, and that this host can reach that address."
                    ) from error
                time.sleep(min(pause_s, left_s))
                pause_s = min(pause_s * 1.5, 0.25)
        self._idle.append(slot)

    def call(self, op: int, number: int, parts: list[bytes], timeout_s: float) -> Reply:
        idle = self._idle
        try:
            slot = idle.pop()
        except IndexError:
            slot = self.new_slot()
        try:
            return self.call_on(slot, op, number, parts, timeout_s)
        finally:
            idle.append(slot)

    def call_on(self, slot: Slot, op: int, number: int, parts: list[bytes], timeout_s: float) -> Reply:
        slot.sequence += 1
        slot.busy = True
        # An interrupted call leaves half a message on the connection, so only a completed call restores this.
        descriptor, slot.descriptor = slot.descriptor, -1
        started = time.monotonic()
        try:
            if descriptor >= 0 and not slot.ended:
                try:
                    reply = exchange(descriptor, op, slot.sequence, number, parts, timeout_s, timeout_s + _SLACK_S)
                    slot.descriptor = descriptor
                    return reply
                except OSError as error:
                    self._raise_if_final(error, op, timeout_s)
            return self._reconnect_and_call(slot, op, number, parts, timeout_s, started)
        finally:
            slot.busy = False
            if slot.ended:
                self.end_slot(slot)

    def new_slot(self) -> Slot:
        slot = Slot()
        with self._lock:
            if self._closed:
                raise closed(self.dialer.url)
            self._slots.add(slot)
        return slot

    def end_slot(self, slot: Slot, whole_client: bool = False) -> bool:
        """Returns whether the server could be told."""
        with self._lock:
            slot.ended = True
            self._slots.discard(slot)
            if slot.socket is None:
                return False
            if slot.busy:
                sockets.hang_up(slot.socket)
                return False
            connection, slot.socket = slot.socket, None
        with connection, contextlib.suppress(OSError):
            if slot.descriptor >= 0:
                connection.send(wire.REQUEST.pack(wire.LEAVE, 0, 0, whole_client, 0), socket.MSG_NOSIGNAL)
                if whole_client and self._keepalive:
                    connection.settimeout(_SLACK_S)
                    connection.recv(1)  # the server closes once it has deleted the ephemeral keys
                return True
        return False

    def keep_alive(self) -> None:
        """Has a thread reconnect at once after a drop, so that an idle client keeps its ephemeral keys."""
        with self._lock:
            if self._keepalive is None:
                self._keepalive = threading.Thread(target=self._hold, name="shoal-store-keeper", daemon=True)
                self._keepalive.start()

    def close(self) -> None:
        self._closed = True
        for slot in self._sign_out():
            self.end_slot(slot)

    def _after_fork(self) -> None:
        """The child is a new client."""
        for slot in self._slots:
            slot.socket, slot.descriptor, slot.ended = None, -1, True
        self._start(self._closed)

    def _at_exit(self) -> None:
        """Leaves daemon threads in their calls, and the session usable for exit handlers that run later."""
        if not self._closed:
            self._sign_out()
            self._start()

    def _sign_out(self) -> list[Slot]:
        """Tells the server that this client has gone. Returns the slots that are in a call."""
        with self._lock:
            busy = [slot for slot in self._slots if slot.busy]
            idle = self._slots.difference(busy)
        if not sum(self.end_slot(slot, whole_client=True) for slot in idle) and (busy or idle):
            with contextlib.suppress(OSError, StoreError):
                self._connect(extra := Slot(), time.monotonic())
                self.end_slot(extra, whole_client=True)
        return busy

    def _start(self, is_closed: bool = False) -> None:
        self._id = os.urandom(16)
        self._lock = threading.RLock()  # a signal handler or a finalizer may come in while it is held
        self._slots: set[Slot] = set()
        self._idle: list[Slot] = []
        self._keepalive = None
        self._closed = is_closed

    def _hold(self) -> None:
        with contextlib.suppress(StoreError):  # the client's own next call reports it
            self.call_on(self.new_slot(), wire.HOLD, 0, [], math.inf)
        self._keepalive = None

    def _connect(self, slot: Slot, deadline: float) -> int:
        # Close the old connection last: the server treats a client with no connection as dead.
        connection = self.dialer.dial(slot.id, self._id, deadline)
        with self._lock:
            old, slot.socket = slot.socket, connection
        if old:
            old.close()
        slot.descriptor = connection.fileno()
        return slot.descriptor

    def _reconnect_and_call(
        self, slot: Slot, op: int, number: int, parts: list[bytes], timeout_s: float, started: float
    ) -> Reply:
        deadline = started + (min(timeout_s, RESEND_S) if op in wire.WRITES else timeout_s)
        connected = time.monotonic()
        pause_s = 0.0
        while not slot.ended:
            try:
                descriptor = self._connect(slot, deadline)
                slot.descriptor = -1
                if slot.ended or (op in wire.WRITES and time.monotonic() - started > 1.5 * RESEND_S):
                    raise TimeoutError("this process was stopped for too long")
                try:
                    left_s = max(started + timeout_s - time.monotonic(), 0)
                    reply = exchange(descriptor, op, slot.sequence, number, parts, left_s, left_s + _SLACK_S)
                finally:
                    connected = time.monotonic()
                slot.descriptor = descriptor
                return reply
            except OSError as error:
                self._raise_if_final(error, op, timeout_s)
                now = time.monotonic()
                is_gone = isinstance(error, ConnectionRefusedError) and now > min(connected + _REFUSED_S, deadline)
                if is_gone or now > deadline + _SLACK_S:
                    cure = "The process that hosted it has ended" if is_gone else "Check its host and the network"
                    raise (StoreUnreachable if is_gone else ConnectTimeout)(
                        f"Lost {self.dialer.url}: {_reason(error)}. {cure}.{_maybe_applied(op)}"
                    ) from error
            time.sleep(pause_s)
            pause_s = min(pause_s * 2 + 0.001, 0.2)
        raise closed(self.dialer.url)

    def _raise_if_final(self, error: OSError, op: int, timeout_s: float) -> None:
        """Raises unless the error is one that a new connection could cure."""
        if error.errno == errno.ETIME:
            raise ConnectTimeout(
                f"Timeout after {timeout_s:g} s: {self.dialer.url} does not answer. "
                f"Its process may be stopped, or its host cut off.{_maybe_applied(op)}"
            ) from None
        process.raise_if_from_signal_handler(error)


def _reason(error: OSError) -> str:
    return error.strerror.lower() if error.strerror else str(error)


def _maybe_applied(op: int) -> str:
    return " This call may or may not have been applied." if op in wire.WRITES else ""
