"""Watches peers whose heartbeats have stopped: one rank warns of them, and in the end all give them up."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from typing import TYPE_CHECKING, Any, NamedTuple

from shoal import _wording
from shoal._mesh.connection import dial
from shoal._mesh.peer import Departure, Peer

if TYPE_CHECKING:
    from shoal._mesh.node import Node

_WARN_AFTER_S = 10.0
_CHECK_EVERY_S = 0.2
_SAME_EVENT_S = 0.6  # peers whose silences differ by less went silent together
_ELECTION_S = 0.4
_KNOCK_FOR_S = 3.0  # before the timeout
_ANSWER_S = 1.0
_MAX_TIMEOUTS = 3  # a link that stays silent for so many is given up, even if the peer answers beside it

_log = logging.getLogger("shoal")


class _Claim(NamedTuple):
    """An offer to warn of a peer. Of those made at about the same time, the lowest rank's stands."""

    speaker: tuple[float, str]  # rank and id
    heard_at: float


class SilenceWatch:
    """Runs on the mesh's thread, and only while a peer is silent."""

    def __init__(self, node: "Node") -> None:
        self._node = node
        self._timeout_s = node.liveness.timeout_s
        self._warn_after_s = min(_WARN_AFTER_S, self._timeout_s / 2)
        self._watching = False
        self._claims: dict[str, _Claim] = {}  # by the silent peer's id
        self._answered_at_s: dict[int, float] = {}  # by peer: how long into its silence it answered a knock
        self._knocking: set[int] = set()
        node.handlers["claim"] = self._on_claim

    def wake(self) -> None:
        if not self._watching and self._node.engine.silences():
            self._watching = True
            self._node.loop.spawn(self._watch())

    async def _watch(self) -> None:
        noted: set[int] = set()
        while silences := self._node.engine.silences():
            noted &= silences.keys()
            if fresh := _due({i: s for i, s in silences.items() if i not in noted}, self._warn_after_s):
                noted.update(fresh)
                self._node.loop.spawn(self._warn([self._node.peers[index] for index in fresh]))
            self._give_up(silences)
            await asyncio.sleep(_CHECK_EVERY_S)
        self._answered_at_s.clear()
        self._watching = False

    def _give_up(self, silences: dict[int, float]) -> None:
        self._answered_at_s = {i: at for i, at in self._answered_at_s.items() if silences.get(i, 0) >= at}
        unheard = {
            index: max(seconds - self._answered_at_s.get(index, 0), seconds / _MAX_TIMEOUTS)
            for index, seconds in silences.items()
        }
        for index in _due(unheard, self._timeout_s):
            self._node.liveness.record(self._node.peers[index], Departure("silent", f"{self._timeout_s:g} s"))
        for index, seconds in unheard.items():
            if seconds > self._timeout_s - _KNOCK_FOR_S and index not in self._knocking:
                self._node.loop.spawn(self._knock(self._node.peers[index]))

    async def _knock(self, peer: Peer) -> None:
        """TCP doubles its pauses in an outage, so a link can stay silent long after the network is back."""
        if peer.departure or self._node.card.can_share_memory_with(peer.card):
            return
        self._knocking.add(peer.index)
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_ANSWER_S):
                with await dial(peer.card, peer.secret, local=False):
                    self._answered_at_s[peer.index] = self._node.engine.silences().get(peer.index, 0)
        self._knocking.discard(peer.index)

    async def _warn(self, peers: list[Peer]) -> None:
        """Any number of ranks may be watching these peers, and need not be linked to each other."""
        node = self._node
        own = node.peers[0]
        speaker = (math.inf if own.rank is None else own.rank, own.card.id)
        if not (peers := [peer for peer in peers if not self._claim_on(peer.card.id)]):
            return
        claim = {"type": "claim", "ids": [peer.card.id for peer in peers], "speaker": speaker}
        node.flood(secrets.token_hex(8), claim)
        await asyncio.sleep(min(_ELECTION_S, self._timeout_s / 4))
        silences = node.engine.silences()
        peers = [p for p in peers if self._claims[p.card.id].speaker == speaker and p.index in silences]
        if peers:
            _log.warning(
                "shoal: no heartbeat for %.0f s from %s: frozen, or cut off from the network. "
                "The job goes on if it comes back within SHOAL_PEER_TIMEOUT (%g s).",
                max(silences[peer.index] for peer in peers),
                _name_all(peers),
                self._timeout_s,
            )

    def _on_claim(self, _: Peer, fields: dict[str, Any]) -> None:
        claim = _Claim(tuple(fields["speaker"]), time.monotonic())
        for silent in fields["ids"]:
            self._claims[silent] = min(claim, self._claim_on(silent) or claim)

    def _claim_on(self, silent: str) -> _Claim | None:
        """An older one was about an earlier silence."""
        claim = self._claims.get(silent)
        return claim if claim and time.monotonic() - claim.heard_at < self._warn_after_s else None


def _due(silences: dict[int, float], limit_s: float) -> list[int]:
    """The peers that are past the limit, with those that went silent together with them."""
    if max(silences.values(), default=0) < limit_s:
        return []
    return sorted(index for index, seconds in silences.items() if seconds > limit_s - _SAME_EVENT_S)


def _name_all(peers: list[Peer]) -> str:
    ranks = [peer.rank for peer in peers if peer.rank is not None]
    if len(ranks) < len(peers) or len(peers) <= 2:
        return ", ".join(peer.name for peer in peers)
    return f"{_wording.ranks(ranks)} (on {', '.join(sorted({peer.card.hostname for peer in peers}))})"
