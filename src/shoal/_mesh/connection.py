"""An authenticated connection, which carries one request and its replies as typed records.

On a unix socket each side checks that the other is its own user. On TCP each proves the job's secret.
"""

import asyncio
import contextlib
import errno
import os
import socket
from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from shoal._lifecycle import forks
from shoal._mesh.peer import PeerInfo
from shoal._net import addresses, dialing, handshake, records, sockets
from shoal._net.handshake import WrongSecret

UNIX_PREFIX = "shoal/node/"  # in the abstract namespace, which leaves nothing behind
CONNECT_TIMEOUT_S = 5.0  # the kernel answers, so this does not depend on the other process
_MAX_RECORD_BYTES = 64 << 20
_NEXT_ADDRESS_AFTER_S = 0.2


class OtherUser(PermissionError):
    """The other end of a unix socket is not this process's user."""


class Request(msgspec.Struct):
    """The first record on a connection."""

    service: str
    body: Any

    @classmethod
    def of(cls, body: object, key: object = "") -> "Request":
        return cls(service_name(type(body), key), body)


def service_name(kind: type, key: object = "") -> str:
    """A listener has one service for each type of request, or several that differ in `key`."""
    return f"{kind.__name__}{key}"


class Connection:
    """The socket must come from `forks`, so that a forked child closes it."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.socket = sock
        self.secret: bytes | None = None  # the one that was proved, on TCP
        self._loop = asyncio.get_running_loop()

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self.socket.fileno() >= 0:
            # A cancelled wait unregisters later, when the number may be another socket's.
            self._loop.remove_reader(self.socket.fileno())
            self._loop.remove_writer(self.socket.fileno())
            forks.close(self.socket)

    @property
    def is_local(self) -> bool:
        return self.socket.family == socket.AF_UNIX

    async def request(self, body: object, key: object = "") -> None:
        await self.send(Request.of(body, key))

    async def send(self, record: object) -> None:
        await self.send_bytes(records.frame(record))

    def send_now(self, record: object) -> None:
        """Sends a small record without yielding to other tasks."""
        self.socket.sendall(records.frame(record))

    async def send_bytes(self, data: bytes) -> None:
        await self._loop.sock_sendall(self.socket, data)

    async def receive(self, kind: Any) -> Any:
        return await records.read_frame(self._read, kind, _MAX_RECORD_BYTES)

    def send_fds(self, fds: Sequence[int]) -> None:
        socket.send_fds(self.socket, [b"\0"], fds)

    async def readable(self) -> None:
        readable = asyncio.Event()
        self._loop.add_reader(self.socket.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            self._loop.remove_reader(self.socket.fileno())

    def take_fds(self, count: int, closer: contextlib.ExitStack) -> list[int]:
        """The connection must be readable."""
        _, fds, flags, _ = socket.recv_fds(self.socket, 1, count)
        for fd in fds:
            closer.callback(os.close, fd)
        if flags & socket.MSG_CTRUNC:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if len(fds) != count:
            raise ConnectionError("the other side sent no descriptors")
        return fds

    async def admit(self, own_id: str, known_secrets: Collection[bytes]) -> None:
        """The listener's half of the authentication."""
        if self.is_local:
            return self._check_user()
        self.secret = await handshake.admit(self._read, self.send_bytes, bytes.fromhex(own_id), known_secrets)

    async def introduce(self, expected_id: str | None, secret: bytes | None) -> None:
        """The dialer's half."""
        if self.is_local:
            return self._check_user()
        self.secret = secret or b""
        await handshake.introduce(self._read, self.send_bytes, bytes.fromhex(expected_id or ""), self.secret)

    def credentials(self) -> sockets.Credentials:
        return sockets.credentials(self.socket)

    def _check_user(self) -> None:
        if (user := self.credentials().user) != os.geteuid():
            raise OtherUser(f"the other side belongs to user {user}")

    async def _read(self, size: int) -> bytes:
        """Never reads ahead: on a link, what follows is the engine's."""
        data = bytearray()
        while len(data) < size:
            piece = await self._loop.sock_recv(self.socket, min(size - len(data), 1 << 20))
            if not piece:
                raise ConnectionResetError("the other side closed the connection")
            data += piece
        return bytes(data)


async def dial(peer: PeerInfo, secret: bytes | None, *, local: bool) -> Connection:
    """Raises ConnectionRefusedError if the process is no longer there. The caller sets the time limit."""
    if local:
        return await dial_unix(peer.id)
    if not peer.addresses:
        raise ConnectionError("it does not listen for other hosts")
    tries = [
        dial_tcp(address, peer.port, secret, peer.id, turn * _NEXT_ADDRESS_AFTER_S)
        for turn, address in enumerate(peer.addresses)
    ]
    return await dialing.first_to_connect(tries, _refusal_only_if_all_refused)


def _refusal_only_if_all_refused(errors: list[OSError]) -> OSError:
    return next((error for error in errors if not isinstance(error, ConnectionRefusedError)), errors[0])


async def dial_unix(node_id: str) -> Connection:
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(Connection(forks.new_socket(socket.AF_UNIX)))
        while True:
            try:
                connection.socket.connect(f"\0{UNIX_PREFIX}{node_id}")
                break
            except BlockingIOError:  # its backlog is full
                await asyncio.sleep(0.05)
        await connection.introduce(node_id, None)
        on_failure.pop_all()
        return connection


async def dial_nearest(own: PeerInfo, peer: PeerInfo, secret: bytes | None) -> Connection:
    """For a peer that may only look like a process of this host: if its unix socket is of no use, this tries TCP."""
    if peer.host == own.host:
        try:
            return await dial_unix(peer.id)
        except (ConnectionRefusedError, OtherUser):
            if not peer.addresses:
                raise
    return await dial(peer, secret, local=False)


async def dial_tcp(
    address: str, port: int, secret: bytes | None, expected_id: str | None = None, delay_s: float = 0
) -> Connection:
    await asyncio.sleep(delay_s)
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(Connection(forks.new_socket(addresses.family(address))))
        connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await dialing.connect(connection.socket, address, port, CONNECT_TIMEOUT_S)
        await connection.introduce(expected_id, secret)
        on_failure.pop_all()
        return connection


def explain_failure(own: PeerInfo, peer: PeerInfo, reason: object) -> str:
    """Why a dial failed, with both addresses and the setting to try."""
    if not peer.addresses:
        cure = ". To link over TCP, set SHOAL_INTERFACE=lo for both" if isinstance(reason, OtherUser) else ""
        return f"{reason}{cure}"
    theirs = " or ".join(addresses.endpoint(address, peer.port) for address in peer.addresses)
    ours = addresses.source_toward(peer.addresses[0]) or " or ".join(own.addresses or addresses.advertised(None))
    advice = "Check the firewall, or set SHOAL_INTERFACE on each host to the interface that they share"
    text = f"connecting from {ours} to {theirs} failed: {reason}"
    return text if isinstance(reason, WrongSecret) else f"{text}. {advice}"
