"""A connection that has passed the trust check, and carries JSON objects.

On a unix socket each side checks that the other is its own user. On TCP each proves that it knows the job's
secret, by HMAC over two fresh nonces. Until then only fields of a fixed size are read, and none is parsed.
"""

import asyncio
import contextlib
import hmac
import json
import os
import secrets
import socket
import struct
import weakref
from collections.abc import Collection, Sequence
from typing import Any

from shoal._mesh import addresses
from shoal._mesh.peer import Card

UNIX_PREFIX = "shoal/node/"  # in the abstract namespace, which leaves nothing behind
CONNECT_TIMEOUT_S = 5.0  # the kernel answers, so this does not depend on the other process
_MAGIC = b"shoal\0\0\1"
_ID_BYTES = 16
_NONCE_BYTES = 32
_PROOF_BYTES = 32
_MAX_OBJECT_BYTES = 64 << 20
_NEXT_ADDRESS_AFTER_S = 0.2

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class WrongSecret(ConnectionError):
    pass


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        self.socket = adopt(sock)
        self.secret: bytes | None = None  # the one that was proved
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
            self.socket.close()

    @property
    def is_local(self) -> bool:
        return self.socket.family == socket.AF_UNIX

    async def send(self, fields: dict[str, Any]) -> None:
        await self.send_encoded(encode(fields))

    async def send_encoded(self, data: bytes) -> None:
        await self._loop.sock_sendall(self.socket, data)

    async def receive(self) -> dict[str, Any]:
        size = int.from_bytes(await self._read(4), "little")
        if size > _MAX_OBJECT_BYTES:
            raise ConnectionError(f"the other side announced {size} bytes")
        try:
            fields = json.loads(await self._read(size))
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise ConnectionError("the other side sent something that is not a JSON object")
        return fields

    def send_fds(self, fds: Sequence[int]) -> None:
        socket.send_fds(self.socket, [b"\0"], fds)

    async def receive_fds(self, count: int, closer: contextlib.ExitStack) -> list[int]:
        readable = asyncio.Event()
        self._loop.add_reader(self.socket.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            self._loop.remove_reader(self.socket.fileno())
        fds = socket.recv_fds(self.socket, 1, count)[1]
        for fd in fds:
            closer.callback(os.close, fd)
        if len(fds) != count:
            raise ConnectionError("descriptors were lost on the way; is `ulimit -n` too low?")
        return fds

    async def admit(self, own_id: str, known_secrets: Collection[bytes]) -> None:
        """The listener's half of the trust check."""
        if self.is_local:
            return self._check_user()
        greeting = _MAGIC + bytes.fromhex(own_id) + secrets.token_bytes(_NONCE_BYTES)
        await self.send_encoded(greeting)
        if await self._read(len(_MAGIC)) != _MAGIC:
            raise ConnectionError("the other side is not shoal")
        challenge = greeting + await self._read(_NONCE_BYTES)
        proof = await self._read(_PROOF_BYTES)
        for secret in known_secrets:
            if hmac.compare_digest(proof, _proof(secret, b"dialer", challenge)):
                self.secret = secret
                return await self.send_encoded(_proof(secret, b"listener", challenge))
        await self.send_encoded(bytes(_PROOF_BYTES))
        raise WrongSecret

    async def _prove(self, expected_id: str | None, secret: bytes) -> None:
        greeting = await self._read(len(_MAGIC) + _ID_BYTES + _NONCE_BYTES)
        if not greeting.startswith(_MAGIC + bytes.fromhex(expected_id or "")):
            raise ConnectionRefusedError("another program listens there")
        nonce = secrets.token_bytes(_NONCE_BYTES)
        await self.send_encoded(_MAGIC + nonce + _proof(secret, b"dialer", greeting + nonce))
        if not hmac.compare_digest(await self._read(_PROOF_BYTES), _proof(secret, b"listener", greeting + nonce)):
            raise WrongSecret("the two have different secrets. Give SHOAL_SECRET one value on all hosts")
        self.secret = secret

    def credentials(self) -> tuple[int, int, int]:
        """The pid, user and group at the other end of a unix socket."""
        return struct.unpack("iII", self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))

    def _check_user(self) -> None:
        _, uid, _ = self.credentials()
        if uid != os.geteuid():
            raise PermissionError(f"the other side belongs to user {uid}")

    async def _read(self, size: int) -> bytes:
        """Never reads ahead: on a link, what follows is the engine's."""
        data = bytearray()
        while len(data) < size:
            piece = await self._loop.sock_recv(self.socket, min(size - len(data), 1 << 20))
            if not piece:
                raise ConnectionResetError("the other side closed the connection")
            data += piece
        return bytes(data)


def encode(fields: dict[str, Any]) -> bytes:
    data = json.dumps(fields).encode()
    return len(data).to_bytes(4, "little") + data


async def dial(card: Card, secret: bytes | None, *, local: bool) -> Connection:
    """Raises ConnectionRefusedError if the process is no longer there. The caller sets the time limit."""
    if local:
        return await dial_unix(card.id)
    if not card.addresses:
        raise ConnectionError("it does not listen for other hosts")
    attempts = [
        asyncio.ensure_future(dial_tcp(address, card.port, secret, card.id, turn * _NEXT_ADDRESS_AFTER_S))
        for turn, address in enumerate(card.addresses)
    ]
    winner = None
    errors: list[OSError] = []
    try:
        for attempt in asyncio.as_completed(attempts):
            try:
                winner = await attempt
                return winner
            except WrongSecret:
                raise
            except OSError as error:
                errors.append(error)
        raise next((error for error in errors if not isinstance(error, ConnectionRefusedError)), errors[0])
    finally:
        for loser in attempts:
            if not loser.cancel() and not loser.cancelled() and not loser.exception():
                connection = loser.result()
                if connection is not winner:
                    connection.close()


async def dial_unix(node_id: str) -> Connection:
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(Connection(socket.socket(socket.AF_UNIX)))
        while True:
            try:
                connection.socket.connect(f"\0{UNIX_PREFIX}{node_id}")
                break
            except BlockingIOError:  # its backlog is full
                await asyncio.sleep(0.05)
        connection._check_user()
        on_failure.pop_all()
        return connection


async def dial_tcp(
    address: str, port: int, secret: bytes | None, expected_id: str | None = None, delay_s: float = 0
) -> Connection:
    await asyncio.sleep(delay_s)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(Connection(socket.socket(family)))
        connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                await asyncio.get_running_loop().sock_connect(connection.socket, (address, port))
        except TimeoutError:
            raise TimeoutError("no answer") from None
        await connection._prove(expected_id, secret or b"")
        on_failure.pop_all()
        return connection


def explain_failure(own: Card, card: Card, reason: object) -> str:
    """Why a dial failed, with both addresses and the setting to try."""
    if not card.addresses:
        return str(reason)
    theirs = " or ".join(addresses.endpoint(address, card.port) for address in card.addresses)
    ours = addresses.source_toward(card.addresses[0]) or " or ".join(own.addresses or addresses.advertised(None))
    advice = "Check the firewall, or set SHOAL_INTERFACE on each host to the interface that they share"
    text = f"connecting from {ours} to {theirs} failed: {reason}"
    return text if isinstance(reason, WrongSecret) else f"{text}. {advice}"


def adopt(sock: socket.socket) -> socket.socket:
    """Makes a socket non-blocking, and keeps it from forked children."""
    sock.setblocking(False)
    _sockets.add(sock)
    return sock


def _proof(secret: bytes, role: bytes, challenge: bytes) -> bytes:
    return hmac.digest(secret, role + challenge, "sha256")


def _close_in_child() -> None:
    for sock in list(_sockets):
        with contextlib.suppress(OSError):
            sock.close()


os.register_at_fork(after_in_child=_close_in_child)
