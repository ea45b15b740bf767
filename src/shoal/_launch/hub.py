"""The job's one port, held by the launcher of host 0 from start to end.

Launchers meet here, and ranks find the store of `env://` here. A connection's first byte tells which it is.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable

from shoal import _settings
from shoal._launch.channel import MAX_MESSAGE_BYTES, Channel, Refused
from shoal._launch.roster import Host, Roster, unpack_failure
from shoal._launch.spec import Spec
from shoal._net import sockets
from shoal._net.addresses import is_loopback
from shoal._torch import agent_store

_FIRST_BYTE_TIMEOUT_S = 300  # torch's client connects, and then waits for a name server


class Hub:
    def __init__(self, spec: Spec, address: str, port: int, say: Callable[[str], None]) -> None:
        self._spec = spec
        self._address = address
        self._port = port
        self._say = say
        self._said: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._store_clients: set[asyncio.StreamWriter] = set()
        self._last_call: asyncio.TimerHandle | None = None
        self._next_attempt()

    async def serve(self, listener: socket.socket) -> None:
        await asyncio.start_server(self._on_connection, sock=listener, limit=MAX_MESSAGE_BYTES, backlog=4096)

    async def own_channel(self) -> Channel:
        """A connection for the launcher that runs this hub."""
        ours, theirs = socket.socketpair()
        self._attend(await Channel.over(ours))
        return await Channel.over(theirs)

    async def see_launchers_off(self) -> None:
        """Each closes its connection once it has read the verdict, which an exit here could cut short."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=2)

    def _next_attempt(self) -> None:
        self._roster = Roster(self._spec, self._address, self._port)
        self._store = agent_store.AgentStore()
        for client in self._store_clients:
            client.close()

    async def _on_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            channel = Channel(reader, writer)
            if not self._may_connect(channel):
                return
            async with asyncio.timeout(_FIRST_BYTE_TIMEOUT_S):
                first_byte = await reader.readexactly(1)
            if first_byte == agent_store.FIRST_BYTE:
                await self._serve_rank(channel)
            elif not self._spec.one_host:
                await channel.admit(first_byte)
                await self._attend(channel)
        except Refused as error:
            self._say_once(f"refused a launcher: {error}")
        except (OSError, EOFError):
            pass
        finally:
            writer.close()

    def _may_connect(self, channel: Channel) -> bool:
        """A job on one host admits only its own user."""
        ours, theirs = (channel.writer.get_extra_info(end) for end in ("sockname", "peername"))
        if theirs is None:
            return False
        if not self._spec.one_host or not is_loopback(self._address):
            return True
        return sockets.tcp_peer_user(ours[:2], theirs[:2]) in (None, os.geteuid())

    async def _serve_rank(self, channel: Channel) -> None:
        # torch's client cannot prove the secret, but the launcher on its host has.
        proven = {channel.own_address, *(host.line.peer_address for host in self._roster.hosts)}
        local = is_loopback(channel.peer_address)
        if not self._spec.one_host and _settings.secret() and not local and channel.peer_address not in proven:
            self._say_once(f"refused a store client at {channel.peer_address}, which is no host of this job")
            return
        self._store_clients.add(channel.writer)
        try:
            await self._store.serve(channel.reader, channel.writer)
        except agent_store.BadRequest as error:
            self._say_once(f"the store dropped a client at {channel.peer_address} that sent {error}")
        finally:
            self._store_clients.discard(channel.writer)

    def _attend(self, launcher: Channel) -> asyncio.Task[None]:
        task = asyncio.create_task(self._serve_launcher(launcher))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _serve_launcher(self, channel: Channel) -> None:
        with contextlib.closing(channel), contextlib.suppress(ConnectionError, TypeError):
            host = Host(channel, **(await channel.receive())[1])
            roster = self._roster
            if not roster.join(host):
                return
            self._review()
            try:
                while True:
                    kind, fields = await channel.receive()
                    if kind == "failed":
                        roster.fail(unpack_failure(fields), origin=host)
                    elif kind == "census":
                        roster.relay(host, kind, **fields)
                    else:
                        roster.finish(host, stopped=fields["stopped"])
                    self._review()
            except (ConnectionError, TypeError, KeyError) as error:
                roster.lose(host, str(error))
                self._review()

    def _review(self) -> None:
        if self._roster.ended:
            self._next_attempt()
        may_start = self._roster.has_quorum and not self._roster.started
        if may_start and self._last_call is None:
            self._last_call = asyncio.get_running_loop().call_later(self._spec.last_call_s, self._roster.start)
        elif not may_start and self._last_call is not None:
            self._last_call.cancel()
            self._last_call = None

    def _say_once(self, text: str) -> None:
        if text not in self._said and len(self._said) < 20:
            self._said.add(text)
            self._say(text)
