"""Watches peers whose heartbeats have stopped: one rank warns of them, and at the timeout all count them as lost."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from typing import NamedTuple

import msgspec

from shoal import _wording
from shoal._core.engine import Engine
from shoal._mesh.connection import dial
from shoal._mesh.control import Control
from shoal._mesh.liveness import Liveness
from shoal._mesh.loop import Loop
from shoal._mesh.peer import Departure, Peer, PeerTable

_WARN_AFTER_S = 10.0
_CHECK_EVERY_S = 0.2
_SAME_EVENT_S = 0.6  # peers whose silences differ by less went silent together
_ELECTION_S = 0.4
_PROBE_FOR_S = 3.0  # before the timeout
_ANSWER_S = 1.0
_MAX_TIMEOUTS = 3  # a link that stays silent for so many is lost, even if the peer answers probes

_log = logging.getLogger("shoal")


class OfferToWarn(msgspec.Struct):
    """Elects the one process that logs the warning: of offers made at about the same time, the lowest rank's wins."""

    silent_ids: list[str]
    speaker: tuple[float, str]  # rank and id


class _Offer(NamedTuple):
    speaker: tuple[float, str]
    heard_at: float


class SilenceWatch:
    """Runs on the mesh's thread, and only while a peer is silent."""

    def __init__(self, engine: Engine, loop: Loop, peers: PeerTable, control: Control, liveness: Liveness) -> None:
        self._engine = engine
        self._loop = loop
        self._peers = peers
        self._control = control
        self._liveness = liveness
        self._timeout_s = liveness.timeout_s
        self._warn_after_s = min(_WARN_AFTER_S, self._timeout_s / 2)
        self._watching = False
        self._offers: dict[str, _Offer] = {}  # by the silent peer's id
        self._answered_at_s: dict[int, float] = {}  # by peer: how long into its silence it answered a probe
        self._probing: set[int] = set()
        control.on(OfferToWarn, self._on_offer)

    def wake(self) -> None:
        if not self._watching and self._engine.silences():
            self._watching = True
            self._loop.spawn(self._watch())

    async def _watch(self) -> None:
        noted: set[int] = set()
        while silences := self._engine.silences():
            noted &= silences.keys()
            if fresh := _due({i: s for i, s in silences.items() if i not in noted}, self._warn_after_s):
                noted.update(fresh)
                self._loop.spawn(self._warn([self._peers[index] for index in fresh]))
            if not self._liveness.may_wait_for_ever():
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
            self._liveness.record(self._peers[index], Departure("silent", f"{self._timeout_s:g} s"))
        for index, seconds in unheard.items():
            if seconds > self._timeout_s - _PROBE_FOR_S and index not in self._probing:
                self._loop.spawn(self._probe(self._peers[index]))

    async def _probe(self, peer: Peer) -> None:
        """Dials anew: TCP backs off in an outage, so a link can stay silent long after the network is back."""
        if peer.departure or self._peers.me.info.can_share_memory_with(peer.info):
            return
        self._probing.add(peer.index)
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_ANSWER_S):
                with await dial(peer.info, peer.secret, local=False):
                    self._answered_at_s[peer.index] = self._engine.silences().get(peer.index, 0)
        self._probing.discard(peer.index)

    async def _warn(self, peers: list[Peer]) -> None:
        """Any number of ranks may be watching these peers, and need not be linked to each other."""
        own = self._peers.me
        speaker = (math.inf if own.rank is None else own.rank, own.id)
        if not (peers := [peer for peer in peers if not self._offer_on(peer.id)]):
            return
        self._control.flood(secrets.token_hex(8), OfferToWarn([peer.id for peer in peers], speaker))
        await asyncio.sleep(min(_ELECTION_S, self._timeout_s / 4))
        silences = self._engine.silences()
        peers = [p for p in peers if self._offers[p.id].speaker == speaker and p.index in silences]
        if peers:
            limit = f" within SHOAL_PEER_TIMEOUT ({self._timeout_s:g} s)" * (not self._liveness.may_wait_for_ever())
            _log.warning(
                "shoal: no heartbeat for %.0f s from %s: frozen, or cut off from the network. "
                "The job goes on if it comes back%s.",
                max(silences[peer.index] for peer in peers),
                _name_all(peers),
                limit,
            )

    def _on_offer(self, _: Peer, message: OfferToWarn) -> None:
        offer = _Offer(message.speaker, time.monotonic())
        for silent in message.silent_ids:
            self._offers[silent] = min(offer, self._offer_on(silent) or offer)

    def _offer_on(self, silent: str) -> _Offer | None:
        """The winning offer, unless it is so old that it was about an earlier silence."""
        offer = self._offers.get(silent)
        return offer if offer and time.monotonic() - offer.heard_at < self._warn_after_s else None


def _due(silences: dict[int, float], limit_s: float) -> list[int]:
    """The peers that are past the limit, with those that went silent together with them."""
    if max(silences.values(), default=0) < limit_s:
        return []
    return sorted(index for index, seconds in silences.items() if seconds > limit_s - _SAME_EVENT_S)


def _name_all(peers: list[Peer]) -> str:
    ranks = [peer.rank for peer in peers if peer.rank is not None]
    if len(ranks) < len(peers) or len(peers) <= 2:
        return ", ".join(peer.name for peer in peers)
    return f"{_wording.ranks(ranks)} (on {', '.join(sorted({peer.info.hostname for peer in peers}))})"
