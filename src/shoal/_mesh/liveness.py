"""Notices that a peer has gone, and spreads the news.

News of a crash goes to everybody. A goodbye goes only over the leaver's own links, or the end of a large
job would be a storm of news. Whoever finds out later, by dialing in vain, asks around for it.
"""

import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shoal import _settings
from shoal._mesh.peer import Departure, Peer

if TYPE_CHECKING:
    from shoal._mesh.node import Node


class Liveness:
    """Runs on the mesh's thread."""

    def __init__(self, node: "Node") -> None:
        self.timeout_s = _settings.peer_timeout_s()
        self.departed: list[Peer] = []  # in the order in which this process heard of it
        self.expelled: Departure | None = None  # set once the others have given this process up
        self.callbacks: list[Callable[[Peer], None]] = []
        self._node = node
        node.handlers.update(
            goodbye=self._on_goodbye,
            departed=self._on_news,
            inquiry=self._on_inquiry,
            hearsay=self._on_hearsay,
        )

    def record(self, peer: Peer, departure: Departure) -> None:
        if peer.departure:
            return
        if not departure.orderly and not self.expelled:
            # This reaches the peer too, should it be alive or come back.
            news = {"id": peer.card.id, "kind": departure.kind, "detail": departure.detail}
            self._node.broadcast({"type": "departed", **news})
        self._node.engine.disconnect(peer.index)
        peer.departure = departure
        self.departed.append(peer)
        for callback in list(self.callbacks):
            callback(peer)

    def on_link_ended(self, peer: Peer, reason: str) -> None:
        self.record(peer, Departure("died", reason))

    def inquire(self, peer: Peer) -> None:
        """Asks everybody whether the peer said goodbye to them."""
        self._node.flood(secrets.token_hex(8), {"type": "inquiry", "id": peer.card.id})

    def _on_goodbye(self, peer: Peer, fields: dict[str, Any]) -> None:
        exception = fields["exception"]
        self.record(peer, Departure("raised" if exception else "exited", exception, fields["last_words"]))

    def _on_inquiry(self, _: Peer, fields: dict[str, Any]) -> None:
        peer = self._node.find(fields["id"])
        if peer and peer.departure and peer.departure.orderly:
            goodbye = {"exception": peer.departure.detail, "last_words": peer.departure.last_words}
            self._node.flood(f"goodbye {peer.card.id}", {"type": "hearsay", "id": peer.card.id, **goodbye})

    def _on_hearsay(self, _: Peer, fields: dict[str, Any]) -> None:
        peer = self._node.find(fields["id"])
        if peer and peer.link != "up":  # or it would overtake what the link still holds
            self._on_goodbye(peer, fields)

    def _on_news(self, sender: Peer, fields: dict[str, Any]) -> None:
        departure = Departure(fields["kind"], fields["detail"])
        peer = self._node.find(fields["id"])
        if peer is self._node.peers[0]:
            self.expelled = self.expelled or departure
        elif peer and not sender.departure and not self.expelled:
            if peer.link == "up" and departure.kind in ("died", "unreachable"):
                # The link will say the same if it is true, after the peer's last words.
                return
            self.record(peer, departure)
