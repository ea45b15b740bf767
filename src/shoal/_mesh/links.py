"""Brings up the link to a peer, and hands it to the engine."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable

import msgspec

from shoal._core.engine import Engine, make_link_memory
from shoal._mesh.connection import CONNECT_TIMEOUT_S, Connection, WrongSecret, dial, explain_failure
from shoal._mesh.liveness import Liveness
from shoal._mesh.loop import Loop
from shoal._mesh.peer import Departure, Peer, PeerInfo, PeerTable

_RETRY_S = 0.2
_GOODBYE_QUERIES = 4


class LinkRequest(msgspec.Struct):
    """The reply is a bool: whether the connection becomes the link."""

    dialer: PeerInfo


class Links:
    """Runs on the mesh's thread, except for `connect`."""

    def __init__(self, engine: Engine, loop: Loop, peers: PeerTable, liveness: Liveness) -> None:
        self.on_link_up: list[Callable[[Peer], None]] = []
        self._engine = engine
        self._loop = loop
        self._peers = peers
        self._me = peers.me
        self._liveness = liveness

    def connect(self, peer: Peer) -> None:
        """Starts to bring up the link, unless that has been done. What is sent meanwhile waits for it."""
        if peer.link == "none":
            self._loop.call_soon(self._start_dialing, peer)

    async def accept(self, connection: Connection, request: LinkRequest) -> None:
        with contextlib.ExitStack() as closer:
            theirs = await connection.receive_fds(2, closer) if connection.is_local else None
            peer = self._peers.add(request.dialer, connection.secret)
            # When both dial at once, the connection from the lower id wins.
            if peer.departure or peer.link == "up" or (peer.link == "dialing" and self._me.id < peer.id):
                return await connection.send(False)
            engine, fd = self._engine, connection.socket.fileno()
            # Nothing below awaits, so no other attempt comes in between.
            if theirs:
                rings = make_link_memory()
                closer.callback(os.close, rings)
                connection.send_now(True)
                connection.send_fds([rings, engine.presence_fd, engine.doorbell_fd])
                engine.attach_shared(peer.index, fd, rings, False, theirs[0], theirs[1])
            else:
                connection.send_now(True)
                engine.attach_tcp(peer.index, fd)
            self._mark_up(peer)

    def _start_dialing(self, peer: Peer) -> None:
        if peer.link == "none" and not peer.departure:
            peer.link = "dialing"
            self._loop.spawn(self._dial_until_settled(peer))

    async def _dial_until_settled(self, peer: Peer) -> None:
        """Ends with the link up, or the peer departed."""
        liveness, failing_s = self._liveness, 0.0
        while _is_dialing(peer):
            began = time.monotonic()
            try:
                await self._dial(peer)
            except ConnectionRefusedError as error:
                # A process listens for as long as it lives. So it has gone, unless a firewall answers for it.
                peer.dial_error = explain_failure(self._me.info, peer.info, error.strerror or error)
                await self._await_goodbye(peer)
                if _is_dialing(peer):
                    local = peer.info.host == self._me.info.host
                    gone = Departure("died", "is no longer running")
                    liveness.record(peer, gone if local else Departure("unreachable", peer.dial_error))
            except OSError as error:
                peer.dial_error = explain_failure(self._me.info, peer.info, error)
                # An attempt that took longer was held up by a GIL or a suspension, which is no fault of the link.
                failing_s += min(time.monotonic() - began, CONNECT_TIMEOUT_S, liveness.timeout_s / 2) + _RETRY_S
                if _is_dialing(peer) and (isinstance(error, WrongSecret) or failing_s > liveness.timeout_s):
                    liveness.record(peer, Departure("unreachable", peer.dial_error))
            if _is_dialing(peer):
                await asyncio.sleep(_RETRY_S)

    async def _await_goodbye(self, peer: Peer) -> None:
        """The processes that were linked to the peer know how it left. One with no rank may have had no links."""
        for _ in range(1 if peer.rank is None else _GOODBYE_QUERIES):
            self._liveness.ask_for_goodbye(peer)
            await asyncio.sleep(_RETRY_S)
            if not _is_dialing(peer):
                return

    async def _dial(self, peer: Peer) -> None:
        """Has no time limit: a peer that holds the GIL is slow to answer, and heartbeats show whether it lives."""
        local = self._me.info.can_share_memory_with(peer.info)
        with await dial(peer.info, peer.secret, local=local) as connection, contextlib.ExitStack() as closer:
            await connection.request(LinkRequest(self._me.info))
            engine, fd = self._engine, connection.socket.fileno()
            if local:
                connection.send_fds([engine.presence_fd, engine.doorbell_fd])
            if not await connection.receive(bool):
                return
            if local:
                rings, presence, doorbell = await connection.receive_fds(3, closer)
                engine.attach_shared(peer.index, fd, rings, True, presence, doorbell)
            else:
                engine.attach_tcp(peer.index, fd)
            self._mark_up(peer)

    def _mark_up(self, peer: Peer) -> None:
        peer.link = "up"
        for callback in self.on_link_up:
            callback(peer)


def _is_dialing(peer: Peer) -> bool:
    return peer.link == "dialing" and not peer.departure
