"""Brings up the link to a peer, and hands it to the engine."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Iterator

import msgspec

from shoal._core.engine import Engine, make_link_memory
from shoal._mesh import shortage
from shoal._mesh.connection import (
    CONNECT_TIMEOUT_S,
    Connection,
    OtherUser,
    WrongSecret,
    dial,
    dial_nearest,
    explain_failure,
)
from shoal._mesh.control import as_last_words
from shoal._mesh.liveness import Crash, Liveness
from shoal._mesh.loop import Loop
from shoal._mesh.peer import Departure, Peer, PeerInfo, PeerTable

_RETRY_S = 0.2
_GOODBYE_QUERIES = 4


class LinkRequest(msgspec.Struct):
    """The reply is whether the connection becomes the link, or a `str`: what the other side has run out of."""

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
        if connection.is_local:
            await connection.readable()
        # Nothing below awaits, so no other attempt comes in between.
        peer = self._peers.add(request.dialer, connection.secret)
        # When both dial at once, the connection from the lower id wins.
        if peer.departure or peer.link == "up" or (peer.link == "dialing" and self._me.id < peer.id):
            return connection.send_now(peer.forgone_for or False)
        engine, fd = self._engine, connection.socket.fileno()
        with contextlib.ExitStack() as closer:
            if connection.is_local:
                with self._forgoing_if_short(peer):
                    presence, doorbell = connection.take_fds(2, closer)
                    here = sum(not p.departure and p.info.host == self._me.info.host for p in self._peers)
                    closer.callback(os.close, rings := make_link_memory(here))
            connection.send_now(peer.forgone_for or True)
            if peer.departure:
                return
            with self._forgoing_if_short(peer):
                if connection.is_local:
                    connection.send_fds([rings, engine.presence_fd, engine.doorbell_fd])
                    engine.attach_shared(peer.index, fd, rings, False, presence, doorbell)
                else:
                    engine.attach_tcp(peer.index, fd)
        self._conclude(peer, connection)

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
                with self._forgoing_if_short(peer):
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
                if _is_dialing(peer) and (isinstance(error, WrongSecret | OtherUser) or failing_s > liveness.timeout_s):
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
        own, engine = self._me.info, self._engine
        local = own.can_share_memory_with(peer.info)
        # Only a join, which gives a rank, makes sure that a peer is on the host where it seems to be.
        unproven = local and peer.rank is None
        dialing = dial_nearest(own, peer.info, peer.secret) if unproven else dial(peer.info, peer.secret, local=local)
        with await dialing as connection:
            await connection.request(LinkRequest(own))
            if connection.is_local:
                connection.send_fds([engine.presence_fd, engine.doorbell_fd])
            if (reply := await connection.receive(bool | str)) is not True:
                if reply and _is_dialing(peer):
                    self._liveness.record(peer, Departure("exhausted", reply))
                return
            fd = connection.socket.fileno()
            with self._forgoing_if_short(peer), contextlib.ExitStack() as closer:
                if connection.is_local:
                    await connection.readable()
                    rings, presence, doorbell = connection.take_fds(3, closer)
                    engine.attach_shared(peer.index, fd, rings, True, presence, doorbell)
                else:
                    engine.attach_tcp(peer.index, fd)
            self._conclude(peer, connection)

    @contextlib.contextmanager
    def _forgoing_if_short(self, peer: Peer) -> Iterator[None]:
        """If the block runs out of descriptors or memory, this process does without the link, and takes the blame."""
        try:
            yield
        except (OSError, MemoryError) as error:
            if not (lack := shortage.describe(error)):
                raise
            if peer.link != "up":
                self._liveness.record(peer, Departure("forgone", lack))

    def _conclude(self, peer: Peer, connection: Connection) -> None:
        """The peer takes the connection for a link by now, and would take its bare end for a crash."""
        if lack := peer.forgone_for:
            return connection.socket.sendall(as_last_words(Crash(self._me.id, Departure("exhausted", lack))))
        peer.link = "up"
        for callback in self.on_link_up:
            callback(peer)


def _is_dialing(peer: Peer) -> bool:
    return peer.link == "dialing" and not peer.departure
