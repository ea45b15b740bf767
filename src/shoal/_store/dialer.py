"""Connects to one store server: finds it by TCP, moves to its unix socket if it is local, and authenticates."""

import contextlib
import os
import socket
import struct
import time
from collections.abc import Sequence
from typing import NamedTuple

from shoal import _settings
from shoal._lifecycle import forks
from shoal._net import addresses, handshake, names, sockets
from shoal._store import process, wire
from shoal._store.errors import Refused

_CONNECT_S = 3.0  # for one address, so that a dead end leaves time for the others
_TICK = struct.pack("ll", 0, 100_000)  # after this long, `exchange` moves from a blocking recv to a timed poll


class _Greeting(NamedTuple):
    magic: bytes
    instance: bytes
    nonce: bytes
    admits: int
    key: bytes


class Dialer:
    """See `Client` for the arguments."""

    def __init__(self, host: str, port: int, secret: bytes, nearby: Sequence[str], guest: bool, tcp_only: bool) -> None:
        self.url = f"shoal://{addresses.endpoint(host, port)}"
        self.address = ""  # where the server was found
        self.instance = b""
        self._host, self._port, self._secret, self._guest = host, port, secret, guest
        self._nearby = nearby or (addresses.LOOPBACK if names.is_this_host(host) else [])
        self._tcp_only = tcp_only or _settings.transport() == "tcp"
        self._silence_s = _settings.peer_timeout_s()
        self._is_local = False
        self._key = secret

    def dial(self, slot: bytes, client: bytes, deadline: float) -> socket.socket:
        """One attempt. Raises OSError if another might succeed."""
        if self._is_local and not self._tcp_only:
            connection, greeting = self._greeted(socket.AF_UNIX, wire.unix_address(self.instance), deadline)
        elif self.address:
            connection, greeting = self._over_tcp([self.address], deadline)
        else:
            connection, greeting = self._find(deadline)
        with sockets.closed_on_error(connection):
            self._prove(connection, greeting, slot, client)
            connection.settimeout(None)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TICK)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _TICK)
        return connection

    def forget(self) -> None:
        """Lets the next attempt accept any server at the address, not only the one that was found before."""
        self.address, self.instance, self._is_local, self._key = "", b"", False, self._secret

    def _find(self, deadline: float) -> tuple[socket.socket, _Greeting]:
        try:
            tcp, greeting = self._over_tcp(self._nearby, deadline)
        except OSError as error:
            process.raise_if_from_signal_handler(error)
            tcp, greeting = self._over_tcp(names.resolve(self._host, _left(deadline)), deadline)
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(tcp)
            address, unix, local = tcp.getpeername()[0], None, greeting
            with contextlib.suppress(ConnectionRefusedError):  # the server is on another host
                unix, local = self._greeted(socket.AF_UNIX, wire.unix_address(greeting.instance), deadline)
                on_failure.enter_context(unix)
            self._key = self._choose_key(local, unix is not None and sockets.credentials(unix).user == os.geteuid())
            on_failure.pop_all()
        self.address, self.instance, self._is_local = address, greeting.instance, unix is not None
        if unix and not self._tcp_only:
            tcp.close()
            return unix, local
        if unix:
            unix.close()
        return tcp, greeting

    def _choose_key(self, greeting: _Greeting, is_own: bool) -> bytes:
        if greeting.admits == wire.ADMITS_SECRET:
            if not self._secret:
                raise Refused(f"{self.url} asks for a secret. Set SHOAL_SECRET to the value that its host has.")
            return self._secret
        if greeting.admits == wire.ADMITS_OWN_USER:
            if not is_own:
                raise Refused(
                    f"{self.url} admits only the user who runs it, on its own host. "
                    "To admit others, give it and them the same SHOAL_SECRET."
                )
            return greeting.key
        if self._secret and not is_own:
            raise Refused(
                f"{self.url} has no secret, so it cannot prove that it belongs to this job. "
                "Set SHOAL_SECRET on its host too."
            )
        return b""

    def _over_tcp(self, candidates: Sequence[str], deadline: float) -> tuple[socket.socket, _Greeting]:
        failures = []
        for index, address in enumerate(candidates):
            try:
                share_s = _left(deadline) / (len(candidates) - index)
                return self._greeted(addresses.family(address), (address, self._port), deadline, share_s)
            except OSError as error:
                process.raise_if_from_signal_handler(error)
                failures.append(error)
        raise failures[0] if failures else OSError("the host has no address")

    def _greeted(
        self, family: int, address: str | tuple[str, int], deadline: float, connect_s: float = _CONNECT_S
    ) -> tuple[socket.socket, _Greeting]:
        with sockets.closed_on_error(forks.new_socket(family)) as connection:
            connection.settimeout(min(connect_s, _CONNECT_S))
            connection.connect(address)
            if family != socket.AF_UNIX:
                sockets.refuse_self(connection)
                sockets.tune_tcp(connection, self._silence_s)
            connection.settimeout(min(_left(deadline), self._silence_s))
            try:
                magic = _receive(connection, len(wire.MAGIC))
            except TimeoutError as error:
                process.raise_if_from_signal_handler(error)
                raise OSError("what listens there is silent, as a TCPStore of torch would be") from None
            if magic != wire.MAGIC:
                what = "another version of shoal" if magic[:-1] == wire.MAGIC[:-1] else "something else"
                raise Refused(f"{self.url} is not a store that this shoal can use: {what} answers there.")
            rest = _receive(connection, wire.GREETING.size - len(magic))
            return connection, _Greeting(*wire.GREETING.unpack(magic + rest))

    def _prove(self, connection: socket.socket, greeting: _Greeting, slot: bytes, client: bytes) -> None:
        if greeting.instance != self.instance:
            raise Refused(f"{self.url} has been restarted, and the keys that it had are gone. Open it anew.")
        fields = wire.HELLO_FIELDS.pack(slot, client, not self._guest and not process.is_exiting)
        answer = handshake.Answer(wire.GREETING.pack(*greeting), self._key, fields)
        connection.sendall(answer.data)
        try:
            answer.verify(_receive(connection, handshake.PROOF_BYTES))
        except handshake.WrongSecret:
            raise Refused(f"{self.url} has another secret. Set SHOAL_SECRET to the same value on every host.") from None


def _left(deadline: float) -> float:
    """The time left, but at least enough for a healthy server to answer."""
    return max(deadline - time.monotonic(), 0.25)


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (piece := connection.recv(size - len(data))):
            raise ConnectionResetError("the connection was closed")
        data += piece
    return data
