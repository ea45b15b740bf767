"""Records that a peer has gone, and spreads the news.

News of a crash goes to everybody. A goodbye goes only over the leaver's own links, or the end of a large job would
cost a quadratic number of messages. A process that later dials the leaver in vain asks the others for its goodbye.
"""

import asyncio
import secrets
from collections.abc import Callable

import msgspec

from shoal import _settings
from shoal._core.engine import Engine
from shoal._mesh.control import Control
from shoal._mesh.peer import Departure, Peer, PeerTable

_DIAL_ENDS_S = 0.2


class Goodbye(msgspec.Struct):
    """From the leaver itself, or relayed in answer to a `GoodbyeQuery`."""

    peer_id: str
    departure: Departure


class GoodbyeQuery(msgspec.Struct):
    peer_id: str


class Crash(msgspec.Struct):
    peer_id: str
    departure: Departure


class Liveness:
    """Runs on the mesh's thread."""

    def __init__(self, engine: Engine, peers: PeerTable, control: Control) -> None:
        self.timeout_s = _settings.peer_timeout_s()
        self.expelled: Departure | None = None  # set once the others count this process as lost
        self.on_departure: list[Callable[[Peer], None]] = []
        self.may_wait_for_ever: Callable[[], bool] = bool  # for a silent peer, as where the mesh only watches
        self.is_outsider = False  # a replacement, before it has joined: what it cannot reach is its own affair
        self._engine = engine
        self._peers = peers
        self._control = control
        control.on(Goodbye, self._on_goodbye)
        control.on(GoodbyeQuery, self._on_query)
        control.on(Crash, self._on_crash)

    @property
    def departed(self) -> list[Peer]:
        return self._peers.departed()

    def record(self, peer: Peer, departure: Departure) -> None:
        if peer.departure:
            return
        if not departure.orderly and departure.kind != "forgone" and not self.expelled and not self.is_outsider:
            self._control.broadcast(Crash(peer.id, departure))  # to the peer too, in case it is alive or comes back
        self._engine.disconnect(peer.index)
        self._peers.mark_departed(peer, departure)
        for callback in list(self.on_departure):
            callback(peer)

    def ask_for_goodbye(self, peer: Peer) -> None:
        self._control.flood(secrets.token_hex(8), GoodbyeQuery(peer.id))

    def _on_query(self, _: Peer, query: GoodbyeQuery) -> None:
        peer = self._peers.find(query.peer_id)
        if peer and peer.departure and peer.departure.orderly:
            self._control.flood(f"goodbye {peer.id}", Goodbye(peer.id, peer.departure))

    def _on_goodbye(self, sender: Peer, goodbye: Goodbye) -> None:
        peer = self._peers.find(goodbye.peer_id)
        if peer and (peer is sender or peer.link != "up"):  # a relayed one could overtake data on the link
            self.record(peer, goodbye.departure)

    def _on_crash(self, sender: Peer, crash: Crash, waited: bool = False) -> None:
        peer = self._peers.find(crash.peer_id)
        if peer is self._peers.me:
            self.expelled = self.expelled or crash.departure
        elif peer is sender:  # its last words
            self.record(sender, crash.departure)
        elif peer and not sender.departure and not self.expelled:
            if peer.link == "up" and crash.departure.kind in ("died", "unreachable", "exhausted"):
                return  # if that is true our own link will end too, after delivering the peer's last messages
            if peer.link == "dialing" and not waited:  # the peer may have accepted, and sent something
                asyncio.get_running_loop().call_later(_DIAL_ENDS_S, self._on_crash, sender, crash, True)
                return
            self.record(peer, crash.departure)
