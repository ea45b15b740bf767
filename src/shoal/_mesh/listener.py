"""Accepts connections, checks them, and hands each to the service that it asks for."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from shoal._lifecycle import forks
from shoal._mesh.connection import UNIX_PREFIX, Connection
from shoal._mesh.loop import Loop

Service = Callable[[Connection, dict[str, Any]], Awaitable[None]]

_BACKLOG = 4096
_GREETING_TIMEOUT_S = 20
_MAX_STRANGERS = 256  # connections that have yet to pass the trust check; the oldest makes room
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError)

_log = logging.getLogger("shoal")


class Listener:
    def __init__(self, loop: Loop, node_id: str) -> None:
        self.services: dict[str, Service] = {}
        self.secrets: list[bytes] = []  # a process may be in several jobs
        self._loop = loop
        self._id = node_id
        self._strangers: dict[asyncio.Task[Any], None] = {}  # oldest first
        sock = forks.new_socket(socket.AF_UNIX)
        sock.bind(f"\0{UNIX_PREFIX}{node_id}")
        sock.listen(_BACKLOG)
        loop.spawn(self._accept(sock))

    def listen_on_tcp(self, addresses: tuple[str, ...]) -> int:
        """Returns the port."""
        ipv6 = any(":" in address for address in addresses)
        several = len(addresses) > 1
        sock = forks.close_at_fork(
            lambda: socket.create_server(
                ("" if several else addresses[0], 0),
                family=socket.AF_INET6 if ipv6 else socket.AF_INET,
                backlog=_BACKLOG,
                dualstack_ipv6=ipv6 and several,
            )
        )
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port = sock.getsockname()[1]
        self._loop.spawn(self._accept(sock))
        return port

    async def _accept(self, sock: socket.socket) -> None:
        """Not `sock_accept`: it fails when cancelled late, and holds a socket that a fork could copy."""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        sock.setblocking(False)
        with sock:
            while True:
                loop.add_reader(sock, readable.set)
                try:
                    await readable.wait()
                finally:
                    loop.remove_reader(sock)
                    readable.clear()
                try:
                    connection = Connection(forks.close_at_fork(lambda: sock.accept()[0]))
                except BlockingIOError:
                    continue
                except OSError as error:
                    _log.debug("cannot accept a connection: %s", error)
                    await asyncio.sleep(0.1)
                    continue
                if len(self._strangers) >= _MAX_STRANGERS:
                    next(iter(self._strangers)).cancel()
                self._loop.spawn(self._serve(connection))

    async def _serve(self, connection: Connection) -> None:
        with connection, contextlib.suppress(OSError, *_MALFORMED):
            request = await self._greet(connection)
            await self.services[request["ask"]](connection, request)

    async def _greet(self, connection: Connection) -> dict[str, Any]:
        task = asyncio.current_task()
        assert task is not None
        self._strangers[task] = None
        try:
            async with asyncio.timeout(_GREETING_TIMEOUT_S):
                await connection.admit(self._id, self.secrets)
                return await connection.receive()
        finally:
            del self._strangers[task]
