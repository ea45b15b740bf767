"""Messages between two `shoal` commands: lines of JSON, once each has proved that it knows the secret."""

import asyncio
import json
import socket
from typing import Any

from shoal import _settings
from shoal._errors import Error
from shoal._net import addresses, handshake, sockets

MAX_MESSAGE_BYTES = 4 << 20

_KNOCK = b"shoal 2\n"  # the caller speaks first, as the hub's port also serves torch's store
_NAME = b"shoal command".ljust(handshake.NAME_BYTES)
_HANDSHAKE_TIMEOUT_S = 10


class Refused(Error):
    """The two commands differ in secret or version. Not an OSError, after which a launcher tries again."""


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader = reader
        self.writer = writer
        ours, theirs = writer.get_extra_info("sockname"), writer.get_extra_info("peername")
        over_tcp = isinstance(ours, tuple) and isinstance(theirs, tuple)
        self.own_address = addresses.plain(ours[0]) if over_tcp else addresses.LOOPBACK_V4
        self.peer_address = addresses.plain(theirs[0]) if over_tcp else addresses.LOOPBACK_V4
        if over_tcp:
            sockets.tune_tcp(writer.get_extra_info("socket"), _settings.peer_timeout_s())

    @classmethod
    async def over(cls, connection: socket.socket) -> "Channel":
        return cls(*await asyncio.open_connection(sock=connection, limit=MAX_MESSAGE_BYTES))

    async def introduce(self) -> None:
        """The caller's side of the handshake."""
        self.writer.write(_KNOCK)
        try:
            async with asyncio.timeout(_HANDSHAKE_TIMEOUT_S):
                await handshake.introduce(self.reader.readexactly, self._write, _NAME, _settings.secret() or b"")
        except handshake.WrongSecret:
            raise Refused(
                f"SHOAL_SECRET differs between this host and {self.peer_address}. "
                "Set it to the same value on every host."
            ) from None

    async def admit(self, already_read: bytes = b"") -> None:
        """The listener's side."""
        try:
            async with asyncio.timeout(_HANDSHAKE_TIMEOUT_S):
                knock = already_read + await self.reader.readexactly(len(_KNOCK) - len(already_read))
                if not knock.startswith(b"shoal "):
                    raise ConnectionError("the caller is not shoal")
                if knock != _KNOCK:
                    raise Refused(f"{self.peer_address} has another version of shoal. Install the same on every host.")
                await handshake.admit(self.reader.readexactly, self._write, _NAME, [_settings.secret() or b""])
        except handshake.WrongSecret:
            raise Refused(f"{self.peer_address} has another SHOAL_SECRET") from None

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

    async def _write(self, data: bytes) -> None:
        self.writer.write(data)
