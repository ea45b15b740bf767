"""An authenticated connection between two `shoal` commands, which carries typed records (_net/records.py)."""

import asyncio
import socket
from typing import Any

from shoal import _settings
from shoal._errors import Error
from shoal._net import addresses, handshake, records, sockets

MAX_MESSAGE_BYTES = 4 << 20

_PREAMBLE = b"shoal 3\n"  # with the protocol's version; the caller speaks first, as the port also serves torch's store
_NAME = b"shoal command".ljust(handshake.NAME_BYTES)
_HANDSHAKE_TIMEOUT_S = 10


class Refused(Error):
    """The two commands differ in secret or version. It is not an OSError, so a launcher does not retry."""


class ControlConnection:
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
    async def over(cls, connection: socket.socket) -> "ControlConnection":
        return cls(*await asyncio.open_connection(sock=connection, limit=MAX_MESSAGE_BYTES))

    async def introduce(self) -> None:
        """The caller's side of the handshake."""
        self.writer.write(_PREAMBLE)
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
                preamble = already_read + await self.reader.readexactly(len(_PREAMBLE) - len(already_read))
                if not preamble.startswith(b"shoal "):
                    raise ConnectionError("the caller is not shoal")
                if preamble != _PREAMBLE:
                    raise Refused(f"{self.peer_address} has another version of shoal. Install the same on every host.")
                await handshake.admit(self.reader.readexactly, self._write, _NAME, [_settings.secret() or b""])
        except handshake.WrongSecret:
            raise Refused(f"{self.peer_address} has another SHOAL_SECRET") from None

    def send(self, message: object) -> None:
        if not self.writer.is_closing():
            self.writer.write(records.frame(message))

    async def receive(self, kind: Any) -> Any:
        """Raises ConnectionError when the peer is gone, or sends anything but a `kind`."""
        try:
            return await records.read_frame(self.reader.readexactly, kind, MAX_MESSAGE_BYTES)
        except (OSError, EOFError) as error:
            if type(error) is ConnectionError:  # from read_frame: a socket raises only its subclasses
                raise ConnectionError("it sent something that is no message") from None
            closed = isinstance(error, EOFError | ConnectionError)
            raise ConnectionError("its connection closed" if closed else "it stopped answering") from None

    def close(self) -> None:
        self.writer.close()

    async def _write(self, data: bytes) -> None:
        self.writer.write(data)
