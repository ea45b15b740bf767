"""Brings up the link to a peer, and gives it to the engine."""

import asyncio
import contextlib
import os
import time
from typing import TYPE_CHECKING, Any

from shoal._core.engine import make_link_memory
from shoal._mesh.connection import CONNECT_TIMEOUT_S, Connection, WrongSecret, dial, encode, explain_failure
from shoal._mesh.peer import Card, Departure, Peer

if TYPE_CHECKING:
    from shoal._mesh.node import Node

_RETRY_S = 0.2
_INQUIRIES = 4


async def dial_link(node: "Node", peer: Peer) -> None:
    """Ends with the link up, or the peer departed."""
    failing_s = 0.0
    while _is_wanted(peer):
        began = time.monotonic()
        try:
            await _offer(node, peer)
        except ConnectionRefusedError as error:
            # Its listener is as old as its card. So it has gone, unless a firewall answers for it.
            peer.trouble = explain_failure(node.card, peer.card, error.strerror or error)
            await _await_news(node, peer)
            if _is_wanted(peer):
                local = peer.card.host == node.card.host
                gone = Departure("died", "is no longer running")
                node.liveness.record(peer, gone if local else Departure("unreachable", peer.trouble))
        except OSError as error:
            peer.trouble = explain_failure(node.card, peer.card, error)
            # An attempt that took longer was held up by a GIL or a suspension, which is no fault of the link.
            failing_s += min(time.monotonic() - began, CONNECT_TIMEOUT_S, node.liveness.timeout_s / 2) + _RETRY_S
            if _is_wanted(peer) and (isinstance(error, WrongSecret) or failing_s > node.liveness.timeout_s):
                node.liveness.record(peer, Departure("unreachable", peer.trouble))
        if _is_wanted(peer):
            await asyncio.sleep(_RETRY_S)


def _is_wanted(peer: Peer) -> bool:
    return peer.link == "dialing" and not peer.departure


async def _await_news(node: "Node", peer: Peer) -> None:
    """Those who were linked to the peer know how it went. One that has no rank may have had no links."""
    for _ in range(1 if peer.rank is None else _INQUIRIES):
        node.liveness.inquire(peer)
        await asyncio.sleep(_RETRY_S)
        if not _is_wanted(peer):
            return


async def _offer(node: "Node", peer: Peer) -> None:
    local = node.card.can_share_memory_with(peer.card)
    # A peer that holds the GIL is slow to answer. That is no fault while somebody hears its heartbeats, and
    # those who do not will say so.
    with await dial(peer.card, peer.secret, local=local) as connection, contextlib.ExitStack() as closer:
        await connection.send({"ask": "link", "card": node.card.to_json()})
        engine, fd = node.engine, connection.socket.fileno()
        if local:
            connection.send_fds([engine.presence_fd, engine.doorbell_fd])
        if not (await connection.receive()).get("accepted"):
            return
        if local:
            rings, presence, doorbell = await connection.receive_fds(3, closer)
            engine.attach_shared(peer.index, fd, rings, True, presence, doorbell)
        else:
            engine.attach_tcp(peer.index, fd)
        node.note_link(peer)


async def accept_link(node: "Node", connection: Connection, request: dict[str, Any]) -> None:
    with contextlib.ExitStack() as closer:
        theirs = await connection.receive_fds(2, closer) if connection.is_local else None
        peer = node.meet(Card.from_json(request["card"]), connection.secret)
        # When both dial at once, the call of the one with the lower id stands.
        if peer.departure or peer.link == "up" or (peer.link == "dialing" and node.card.id < peer.card.id):
            return await connection.send({"accepted": False})
        engine, fd = node.engine, connection.socket.fileno()
        # Nothing below waits, so no other attempt comes in between.
        if theirs:
            rings = make_link_memory()
            closer.callback(os.close, rings)
            connection.socket.sendall(encode({"accepted": True}))
            connection.send_fds([rings, engine.presence_fd, engine.doorbell_fd])
            engine.attach_shared(peer.index, fd, rings, False, theirs[0], theirs[1])
        else:
            connection.socket.sendall(encode({"accepted": True}))
            engine.attach_tcp(peer.index, fd)
        node.note_link(peer)
