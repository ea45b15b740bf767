"""The job's one port, held by the launcher of host 0 from start to end. If that is lost, see hub_search.py.

It serves both the launchers' rendezvous and the ranks' `env://` store. A connection's first byte tells them apart.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable

from shoal import _settings
from shoal._diagnosis.summary import RankSummary
from shoal._launch import agent_store
from shoal._launch.control import MAX_MESSAGE_BYTES, ControlConnection, Refused
from shoal._launch.hub_state import Host, HubState
from shoal._launch.messages import Done, Failed, HostStatus, HubCloses, Join
from shoal._launch.spec import Spec
from shoal._net import sockets
from shoal._net.addresses import is_loopback

_FIRST_BYTE_TIMEOUT_S = 300  # torch's client connects, and then may block on a reverse DNS lookup


class Hub:
    def __init__(self, spec: Spec, address: str, port: int, say: Callable[[str], None]) -> None:
        self._spec = spec
        self._address = address
        self._port = port
        self._say = say
        self._said: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._servers: list[asyncio.Server] = []
        self._store_clients: set[asyncio.StreamWriter] = set()
        self._last_call: asyncio.TimerHandle | None = None
        self._is_closed = False
        self._next_attempt()

    async def serve(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(self._on_connection, sock=listener, limit=MAX_MESSAGE_BYTES, backlog=4096)
        self._servers.append(server)

    def close(self) -> None:
        """For a hub that stood in for host 0's."""
        for server in self._servers:
            server.close()
        self._is_closed = True
        self._state.broadcast(HubCloses())
        for host in self._state.hosts:
            host.control.close()

    async def connect_locally(self) -> ControlConnection:
        """A connection for the launcher that runs this hub."""
        ours, theirs = socket.socketpair()
        self._start_serving(await ControlConnection.over(ours))
        return await ControlConnection.over(theirs)

    async def wait_for_launchers(self) -> None:
        """Each closes its connection once it has read the outcome. Exiting sooner could lose that message."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=2)

    def _next_attempt(self) -> None:
        self._state = HubState(self._spec, self._address, self._port)
        self._store = agent_store.AgentStore()
        for client in self._store_clients:
            client.close()

    async def _on_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            control = ControlConnection(reader, writer)
            if not self._may_connect(control):
                return
            async with asyncio.timeout(_FIRST_BYTE_TIMEOUT_S):
                first_byte = await reader.readexactly(1)
            if first_byte == agent_store.FIRST_BYTE:
                await self._serve_rank(control)
            elif not self._spec.one_host:
                await control.admit(first_byte)
                await self._start_serving(control)
        except Refused as error:
            self._say_once(f"refused a launcher: {error}")
        except (OSError, EOFError):
            pass
        finally:
            writer.close()

    def _may_connect(self, control: ControlConnection) -> bool:
        """A job on one host admits only its own user."""
        ours, theirs = (control.writer.get_extra_info(end) for end in ("sockname", "peername"))
        if theirs is None:
            return False
        if not self._spec.one_host or not is_loopback(self._address):
            return True
        return sockets.tcp_peer_user(ours[:2], theirs[:2]) in (None, os.geteuid())

    async def _serve_rank(self, control: ControlConnection) -> None:
        # torch's client cannot prove the secret, but the launcher on its host has.
        proven = {control.own_address, *(host.control.peer_address for host in self._state.hosts)}
        local = is_loopback(control.peer_address)
        if not self._spec.one_host and _settings.secret() and not local and control.peer_address not in proven:
            self._say_once(f"refused a store client at {control.peer_address}, which is no host of this job")
            return
        self._store_clients.add(control.writer)
        try:
            await agent_store.StoreConnection(self._store, control.reader, control.writer).serve()
        except agent_store.BadRequest as error:
            self._say_once(f"the store dropped a client at {control.peer_address} that sent {error}")
        finally:
            self._store_clients.discard(control.writer)

    def _start_serving(self, launcher: ControlConnection) -> asyncio.Task[None]:
        task = asyncio.create_task(self._serve_launcher(launcher))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _serve_launcher(self, control: ControlConnection) -> None:
        with contextlib.closing(control), contextlib.suppress(ConnectionError):
            host = Host(control, await control.receive(Join))
            state = self._state
            if self._is_closed or not state.join(host):
                return
            self._advance()
            try:
                while True:
                    match await control.receive(Failed | HostStatus | RankSummary | Done):
                        case _ if host not in state.hosts:
                            return
                        case Failed() as message:
                            state.fail(message.on_local_clock(), origin=host)
                        case HostStatus() as status:
                            state.report(host, status)
                        case RankSummary() as summary:
                            state.summaries.append(summary)
                        case Done(stopped):
                            state.finish(host, stopped=stopped)
                    self._advance()
            except ConnectionError as error:
                state.lose(host, str(error))
                self._advance()

    def _advance(self) -> None:
        if self._state.ended:
            self._next_attempt()
        may_start = self._state.has_quorum and not self._state.started
        if may_start and self._last_call is None:
            self._last_call = asyncio.get_running_loop().call_later(self._spec.last_call_s, self._state.start)
        elif not may_start and self._last_call is not None:
            self._last_call.cancel()
            self._last_call = None

    def _say_once(self, text: str) -> None:
        if text not in self._said and len(self._said) < 20:
            self._said.add(text)
            self._say(text)
