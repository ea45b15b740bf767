"""Notices that a peer has gone, and spreads the news."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shoal import _settings
from shoal._mesh.peer import Departure, Peer

if TYPE_CHECKING:
    from shoal._mesh.node import Node

_WARN_AFTER_S = 10.0
_CHECK_EVERY_S = 0.2
_SAME_EVENT_S = 0.6  # peers whose silences differ by less went silent together

_log = logging.getLogger("shoal")


class Liveness:
    """Runs on the mesh's thread."""

    def __init__(self, node: "Node") -> None:
        self.timeout_s = _settings.peer_timeout_s()
        self.departed: list[Peer] = []  # in the order in which this process heard of it
        self.expelled: Departure | None = None  # set once the others have given this process up
        self.callbacks: list[Callable[[Peer], None]] = []
        self._node = node
        self._watching = False
        node.handlers["goodbye"] = self._on_goodbye
        node.handlers["departed"] = self._on_news

    def record(self, peer: Peer, departure: Departure) -> None:
        if peer.departure:
            return
        if not departure.orderly and not self.expelled:
            # This reaches the peer too, should it be alive or come back.
            self._node.broadcast({"type": "departed", "id": peer.card.id, **dataclasses.asdict(departure)})
        self._node.engine.disconnect(peer.index)
        peer.departure = departure
        self.departed.append(peer)
        for callback in list(self.callbacks):
            callback(peer)

    def on_link_ended(self, peer: Peer, reason: str) -> None:
        self.record(peer, Departure("died", reason))

    def on_attention(self) -> None:
        if not self._watching:
            self._watching = True
            self._node.loop.spawn(self._watch_silences())

    def _on_goodbye(self, peer: Peer, fields: dict[str, Any]) -> None:
        exception = fields["exception"]
        self.record(peer, Departure("raised", exception) if exception else Departure("exited"))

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

    async def _watch_silences(self) -> None:
        warned: set[int] = set()
        while silences := self._node.engine.silences():
            warned &= silences.keys()
            longest = max(silences.values())
            together = [self._node.peers[i] for i, s in silences.items() if s > longest - _SAME_EVENT_S]
            if longest >= self.timeout_s:
                for peer in together:
                    self.record(peer, Departure("silent", f"{self.timeout_s:g} s"))
            late = [i for i, seconds in silences.items() if seconds >= min(_WARN_AFTER_S, self.timeout_s / 2)]
            if fresh := set(late) - warned:
                seconds = max(silences[index] for index in fresh)
                fresh = {i for i, s in silences.items() if s > seconds - _SAME_EVENT_S} - warned
                warned |= fresh
                self._warn(sorted(fresh), seconds, silences)
            await asyncio.sleep(_CHECK_EVERY_S)
        self._watching = False

    def _warn(self, indices: list[int], seconds: float, silences: dict[int, float]) -> None:
        """Only the lowest of the ranks that still hear each other speaks."""
        peers = self._node.peers
        heard = [
            p for p in peers if p.link == "up" and not p.departure and silences.get(p.index, 0) < seconds / 2
        ]
        if min(heard, key=lambda peer: (peer.rank is None, peer.rank, peer.card.id)) is peers[0]:
            _log.warning(
                "shoal: no heartbeat for %.0f s from %s: frozen, or cut off from the network. "
                "The job goes on if it comes back within SHOAL_PEER_TIMEOUT (%g s).",
                seconds,
                ", ".join(peers[index].name for index in indices),
                self.timeout_s,
            )
