"""A client's calls to a server, carried over connections that may drop.

Each call under way has a *lane* to itself, so a blocked one holds up no other. The server remembers a lane's
last change, so the call can be sent again over a new connection and is still applied once.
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

RESEND_S = 300.0  # half as long as the server remembers a lane
_REFUSED_S = 1.0  # a closed port means that the server is gone, unless a proxy in between is restarting
_SLACK_S = 2.0  # how late a server may be with its answer before it counts as silent

Reply = tuple[int, int, list[bytes]]


class Lane:
    def __init__(self) -> None:
        self.id = os.urandom(16)
        self.sequence = 0
        self.socket: socket.socket | None = None
        self.descriptor = -1  # of the socket, while that is fit for a new call
        self.ended = False
        self.busy = False


class Session:
    _keeper: threading.Thread | None

    def __init__(self, dialer: Dialer, timeout_s: float) -> None:
        self.dialer = dialer
        self._start()
        process.enrol(self)
        lane = self.new_lane()
        deadline = time.monotonic() + timeout_s
        pause_s = 0.002
        while True:
            try:
                self._connect(lane, deadline)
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
        self._idle.append(lane)

    def call(self, op: int, number: int, parts: list[bytes], timeout_s: float) -> Reply:
        idle = self._idle
        try:
            lane = idle.pop()
        except IndexError:
            lane = self.new_lane()
        try:
            return self.call_on(lane, op, number, parts, timeout_s)
        finally:
            idle.append(lane)

    def call_on(self, lane: Lane, op: int, number: int, parts: list[bytes], timeout_s: float) -> Reply:
        lane.sequence += 1
        lane.busy = True
        # A call that is interrupted leaves its connection in mid-sentence, so only a whole one restores this.
        descriptor, lane.descriptor = lane.descriptor, -1
        started = time.monotonic()
        try:
            if descriptor >= 0 and not lane.ended:
                try:
                    reply = exchange(descriptor, op, lane.sequence, number, parts, timeout_s, timeout_s + _SLACK_S)
                    lane.descriptor = descriptor
                    return reply
                except OSError as error:
                    self._judge(error, op, timeout_s)
            return self._call_anew(lane, op, number, parts, timeout_s, started)
        finally:
            lane.busy = False
            if lane.ended:
                self.end_lane(lane)

    def new_lane(self) -> Lane:
        lane = Lane()
        with self._lock:
            if self._closed:
                raise closed(self.dialer.url)
            self._lanes.add(lane)
        return lane

    def end_lane(self, lane: Lane, whole_client: bool = False) -> bool:
        """Returns whether the server could be told."""
        with self._lock:
            lane.ended = True
            self._lanes.discard(lane)
            if lane.socket is None:
                return False
            if lane.busy:
                sockets.hang_up(lane.socket)
                return False
            connection, lane.socket = lane.socket, None
        with connection, contextlib.suppress(OSError):
            if lane.descriptor >= 0:
                connection.send(wire.REQUEST.pack(wire.LEAVE, 0, 0, whole_client, 0), socket.MSG_NOSIGNAL)
                if whole_client and self._keeper:
                    connection.settimeout(_SLACK_S)
                    connection.recv(1)  # the server's hanging up shows that the ephemeral keys are gone
                return True
        return False

    def keep_alive(self) -> None:
        """Has a thread reconnect at once after a drop, so that an idle client keeps its ephemeral keys."""
        with self._lock:
            if self._keeper is None:
                self._keeper = threading.Thread(target=self._hold, name="shoal-store-keeper", daemon=True)
                self._keeper.start()

    def close(self) -> None:
        self._closed = True
        for lane in self._say_goodbye():
            self.end_lane(lane)

    def after_fork(self) -> None:
        """The child is a new client."""
        for lane in self._lanes:
            lane.socket, lane.descriptor, lane.ended = None, -1, True
        self._start(self._closed)

    def at_exit(self, failed: bool) -> None:
        """Leaves daemon threads in their calls, and the session usable for exit handlers that run later."""
        if not self._closed:
            self._say_goodbye()
            self._start()

    def _say_goodbye(self) -> list[Lane]:
        """Tells the server that this client has gone. Returns the lanes that are in a call."""
        with self._lock:
            busy = [lane for lane in self._lanes if lane.busy]
            idle = self._lanes.difference(busy)
        if not sum(self.end_lane(lane, whole_client=True) for lane in idle) and (busy or idle):
            with contextlib.suppress(OSError, StoreError):
                self._connect(extra := Lane(), time.monotonic())
                self.end_lane(extra, whole_client=True)
        return busy

    def _start(self, is_closed: bool = False) -> None:
        self._id = os.urandom(16)
        self._lock = threading.RLock()  # a signal handler or a finalizer may come in while it is held
        self._lanes: set[Lane] = set()
        self._idle: list[Lane] = []
        self._keeper = None
        self._closed = is_closed

    def _hold(self) -> None:
        with contextlib.suppress(StoreError):  # the client's own next call reports it
            self.call_on(self.new_lane(), wire.HOLD, 0, [], math.inf)
        self._keeper = None

    def _connect(self, lane: Lane, deadline: float) -> int:
        # The old connection closes last, or the server would take the gap for this client's death.
        connection = self.dialer.dial(lane.id, self._id, deadline)
        with self._lock:
            old, lane.socket = lane.socket, connection
        if old:
            old.close()
        lane.descriptor = connection.fileno()
        return lane.descriptor

    def _call_anew(
        self, lane: Lane, op: int, number: int, parts: list[bytes], timeout_s: float, started: float
    ) -> Reply:
        deadline = started + (min(timeout_s, RESEND_S) if op in wire.CHANGES else timeout_s)
        connected = time.monotonic()
        pause_s = 0.0
        while not lane.ended:
            try:
                descriptor = self._connect(lane, deadline)
                lane.descriptor = -1
                if lane.ended or (op in wire.CHANGES and time.monotonic() - started > 1.5 * RESEND_S):
                    raise TimeoutError("this process was stopped for too long")
                try:
                    left_s = max(started + timeout_s - time.monotonic(), 0)
                    reply = exchange(descriptor, op, lane.sequence, number, parts, left_s, left_s + _SLACK_S)
                finally:
                    connected = time.monotonic()
                lane.descriptor = descriptor
                return reply
            except OSError as error:
                self._judge(error, op, timeout_s)
                now = time.monotonic()
                is_gone = isinstance(error, ConnectionRefusedError) and now > min(connected + _REFUSED_S, deadline)
                if is_gone or now > deadline + _SLACK_S:
                    cure = "The process that hosted it has ended" if is_gone else "Check its host and the network"
                    raise (StoreUnreachable if is_gone else ConnectTimeout)(
                        f"Lost {self.dialer.url}: {_reason(error)}. {cure}.{_doubt(op)}"
                    ) from error
            time.sleep(pause_s)
            pause_s = min(pause_s * 2 + 0.001, 0.2)
        raise closed(self.dialer.url)

    def _judge(self, error: OSError, op: int, timeout_s: float) -> None:
        """Raises unless the error is one that a new connection could cure."""
        if error.errno == errno.ETIME:
            raise ConnectTimeout(
                f"Timeout after {timeout_s:g} s: {self.dialer.url} does not answer. "
                f"Its process may be stopped, or its host cut off.{_doubt(op)}"
            ) from None
        process.raise_if_from_signal_handler(error)


def _reason(error: OSError) -> str:
    return error.strerror.lower() if error.strerror else str(error)


def _doubt(op: int) -> str:
    return " This call may or may not have been applied." if op in wire.CHANGES else ""
