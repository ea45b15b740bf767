"""Messages between two `shoal` commands: lines of JSON, once each has proved that it knows the secret."""

import asyncio
import hmac
import json
import os
import socket
from typing import Any

from shoal import _settings
from shoal._errors import Error
from shoal._launch import network

GREETING = b"shoal 1\n"
MAX_MESSAGE_BYTES = 4 << 20
HANDSHAKE_TIMEOUT_S = 10

_NONCE_BYTES = _PROOF_BYTES = 32


class WrongSecret(Error):
    pass


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader = reader
        self.writer = writer
        ours, theirs = writer.get_extra_info("sockname"), writer.get_extra_info("peername")
        over_tcp = isinstance(ours, tuple) and isinstance(theirs, tuple)
        self.own_address = network.plain(ours[0]) if over_tcp else network.LOOPBACK
        self.peer_address = network.plain(theirs[0]) if over_tcp else network.LOOPBACK
        if over_tcp:
            connection = writer.get_extra_info("socket")
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            network.end_when_silent(connection, _settings.peer_timeout_s())

    @classmethod
    async def over(cls, connection: socket.socket) -> "Channel":
        return cls(*await asyncio.open_connection(sock=connection, limit=MAX_MESSAGE_BYTES))

    async def introduce(self) -> None:
        """The caller's side of the handshake."""
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
            ours = os.urandom(_NONCE_BYTES)
            self.writer.write(GREETING + ours)
            if await self.reader.readexactly(len(GREETING)) != GREETING:
                raise ConnectionError("something other than shoal answers there")
            nonces = ours + await self.reader.readexactly(_NONCE_BYTES)
            self.writer.write(_proof(b"caller", nonces))
            if not hmac.compare_digest(await self.reader.readexactly(_PROOF_BYTES), _proof(b"callee", nonces)):
                raise WrongSecret(
                    f"SHOAL_SECRET differs between this host and {self.peer_address}. "
                    "Set it to the same value on every host."
                )

    async def admit(self, already_read: bytes = b"") -> None:
        """The listener's side. A caller with the wrong secret gets nothing made from the right one."""
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
            if already_read + await self.reader.readexactly(len(GREETING) - len(already_read)) != GREETING:
                raise ConnectionError("the caller is not shoal")
            ours = os.urandom(_NONCE_BYTES)
            nonces = await self.reader.readexactly(_NONCE_BYTES) + ours
            self.writer.write(GREETING + ours)
            if not hmac.compare_digest(await self.reader.readexactly(_PROOF_BYTES), _proof(b"caller", nonces)):
                self.writer.write(bytes(_PROOF_BYTES))
                raise WrongSecret(f"{self.peer_address} has another SHOAL_SECRET")
            self.writer.write(_proof(b"callee", nonces))

    def send(self, kind: str, **fields: Any) -> None:
        if not self.writer.is_closing():
            self.writer.write(json.dumps([kind, fields]).encode() + b"\n")

    async def receive(self) -> tuple[str, dict[str, Any]]:
        """Raises ConnectionError when the peer is gone, or sends something that is no message."""
        try:
            kind, fields = json.loads(await self.reader.readuntil(b"\n"))
            return kind, dict(fields)
        except TimeoutError:
            raise ConnectionError("it stopped answering") from None
        except (OSError, EOFError) as error:
            closed = isinstance(error, EOFError | ConnectionError)
            raise ConnectionError("its connection closed" if closed else "it stopped answering") from None
        except (ValueError, TypeError, RecursionError, asyncio.LimitOverrunError):
            raise ConnectionError("it sent something that is no message") from None

    def close(self) -> None:
        self.writer.close()


def _proof(role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(_settings.secret() or b"", GREETING + role + nonces, "sha256")
