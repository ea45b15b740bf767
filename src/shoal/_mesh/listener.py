"""Accepts connections, authenticates them, and hands each to the service that it asks for."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from shoal._lifecycle import forks
from shoal._mesh import shortage
from shoal._mesh.connection import UNIX_PREFIX, Connection, Request, service_name
from shoal._mesh.loop import Loop
from shoal._net import records

R = TypeVar("R")
Service = Callable[[Connection, R], Awaitable[None]]

_BACKLOG = 4096
_GREETING_TIMEOUT_S = 20
_MAX_UNAUTHENTICATED = 256  # connections; beyond that the oldest is dropped
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError)

_log = logging.getLogger("shoal")


class _Spare:
    """Holds a descriptor back, so that a process that has none left can still accept a connection, and say so."""

    def __init__(self) -> None:
        self._held: socket.socket | None = None
        self._refill()

    def accept(self, listening: socket.socket) -> socket.socket:
        self._refill()
        with contextlib.suppress(OSError):
            return forks.close_at_fork(lambda: listening.accept()[0])
        self.close()
        try:
            return forks.close_at_fork(lambda: listening.accept()[0])
        finally:
            self._refill()

    def close(self) -> None:
        if held := self._held:
            self._held = None
            forks.close(held)

    def _refill(self) -> None:
        with contextlib.suppress(OSError):
            self._held = self._held or forks.new_socket(socket.AF_UNIX)


class Listener:
    def __init__(self, loop: Loop, node_id: str) -> None:
        self.secrets: list[bytes] = []  # a process may be in several jobs
        self.shortage: str | None = None  # while it keeps a connection waiting
        self._services: dict[str, tuple[type, Service[Any]]] = {}
        self._loop = loop
        self._id = node_id
        self._unauthenticated: dict[asyncio.Task[Any], None] = {}  # oldest first
        sock = forks.new_socket(socket.AF_UNIX)
        sock.bind(f"\0{UNIX_PREFIX}{node_id}")
        sock.listen(_BACKLOG)
        loop.spawn(self._accept(sock))

    def serve(self, kind: type[R], service: Service[R], key: object = "") -> None:
        self._services[service_name(kind, key)] = kind, service

    def stop_serving(self, kind: type, key: object = "") -> None:
        self._services.pop(service_name(kind, key), None)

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
        """Not `sock_accept`, which fails when cancelled late, and whose new socket a forked child would keep."""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        sock.setblocking(False)
        with sock, contextlib.closing(_Spare()) as spare:
            while True:
                loop.add_reader(sock, readable.set)
                try:
                    await readable.wait()
                finally:
                    loop.remove_reader(sock)
                    readable.clear()
                try:
                    connection, self.shortage = Connection(spare.accept(sock)), None
                except BlockingIOError:
                    continue
                except OSError as error:
                    self.shortage = shortage.describe(error)
                    _log.debug("cannot accept a connection: %s", error)
                    await asyncio.sleep(0.1)
                    continue
                if len(self._unauthenticated) >= _MAX_UNAUTHENTICATED:
                    next(iter(self._unauthenticated)).cancel()
                self._loop.spawn(self._serve(connection))

    async def _serve(self, connection: Connection) -> None:
        with connection, contextlib.suppress(OSError, *_MALFORMED):
            request = await self._greet(connection)
            kind, service = self._services[request.service]
            await service(connection, records.convert(request.body, kind))

    async def _greet(self, connection: Connection) -> Request:
        task = asyncio.current_task()
        assert task is not None
        self._unauthenticated[task] = None
        try:
            async with asyncio.timeout(_GREETING_TIMEOUT_S):
                await connection.admit(self._id, self.secrets)
                return await connection.receive(Request)
        finally:
            del self._unauthenticated[task]
