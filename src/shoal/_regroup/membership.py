"""Runs the agreement over the mesh: feeds it messages and departures, and carries out what it decides."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shoal import _errors
from shoal._collectives.communicator import fingerprint
from shoal._diagnosis.monitor import Monitor
from shoal._mesh.connection import Connection
from shoal._mesh.node import Node
from shoal._mesh.peer import Card, Departure, Peer
from shoal._regroup import stores, verdicts, witness
from shoal._regroup.agreement import Agreement, CutOff, Enter, Message, Send, Vote, World
from shoal._store.server import Server

_PROOFS_COME_S = 1.0  # how long too few survivors wait for proof that the others are dead
_FINISH_CALLS_S = 1.0  # with nobody lost, ranks get this long to come to `regroup` by themselves
_WARN_AFTER_S = 10.0
_TICK_S = 0.1

_log = logging.getLogger("shoal")


@dataclass(frozen=True)
class Formed:
    """A world that all its members have entered."""

    epoch: int
    token: int  # the same on all members, and in no other world
    peers: list[Peer]  # by rank
    store_port: int


class Membership:
    """One for each node that has a default group. Its methods run on the mesh's thread."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.job = 0  # the token of the first world, which marks the messages of all that follow from it
        self.secret: bytes | None = None
        self.agreement = Agreement(node.card.id, None)
        self._monitor = Monitor.of(node)
        self._early: deque[tuple[Peer, dict[str, Any]]] = deque(maxlen=4096)  # of a job yet to begin here
        self._knockers: list[Peer] = []
        self._reasons: dict[str, str] = {}  # how others say that a member went
        self._cut_off_by: list[Peer] = []
        self._server: Server | None = None
        self._store_port = 0
        self._changed = asyncio.Event()
        self._acting = False
        self._interrupting: World | None = None
        node.handlers.update(regroup=self._on_message, knock=self._on_knock)
        node.listener.services[witness.SERVICE] = self._on_word
        node.on_departure(self._on_departure)

    def begin(self, job: int, peers: Sequence[Peer] | None, secret: bytes | None) -> None:
        """Starts from the world that `init_process_group` made, or from none in a replacement."""
        world = World(0, tuple(peer.card.id for peer in peers)) if peers else None
        self.job, self.secret, self.agreement = job, secret, Agreement(self.node.card.id, world)
        self._knockers, self._cut_off_by, self._interrupting = [], [], None
        for peer in list(self.node.liveness.departed):
            self._on_departure(peer)
        for _ in range(len(self._early)):
            self._on_message(*self._early.popleft())

    @property
    def token(self) -> int:
        world = self.agreement.world
        return fingerprint(f"{self.job} {world}") >> 1 if world.epoch else self.job

    def newcomer(self) -> str | None:
        """A replacement that waits to be let in. Any thread may ask."""
        members = self.agreement.world.members
        return next((p.card.id for p in self._knockers if not p.departure and p.card.id not in members), None)

    def expelled(self) -> list[str]:
        """Those who were left out, and may still be running."""
        doubtful = self.peers(sorted(self.agreement.gone - self.agreement.dead))
        return [peer.card.id for peer in doubtful if not (peer.departure and peer.departure.orderly)]

    def open(self) -> None:
        if self.agreement.world.members and not self.node.liveness.expelled:
            self.agreement.open(self.newcomer())
            self._act()

    async def outcome(self, timeout_s: float) -> Formed:
        """Waits for a world to form. Members that are still missing after the timeout are left out of it."""
        agreement = self.agreement
        since = unstuck_at = time.monotonic()
        stage, warned = (agreement.world, agreement.kept), False
        while agreement.regrouping or self.node.liveness.expelled:
            now = time.monotonic()
            if expelled := self.node.liveness.expelled:
                raise verdicts.expelled(self.node.peers[0], expelled)
            if stage != (agreement.world, agreement.kept):  # the others need a moment to follow
                stage, since = (agreement.world, agreement.kept), now
            if not agreement.is_stuck:
                unstuck_at = now
            elif now - unstuck_at > _PROOFS_COME_S:
                raise self._explain_no_quorum()
            if agreement.awaited and now - since > timeout_s:
                self._leave_out_the_late(timeout_s)
                continue
            if agreement.awaited and now - since > _WARN_AFTER_S and not warned:
                warned = True
                self._warn_of_the_late(timeout_s)
            self._changed.clear()
            timer = asyncio.get_running_loop().call_later(_TICK_S, self._changed.set)
            await self._changed.wait()
            timer.cancel()
        peers = self.peers(agreement.world.members)
        return Formed(agreement.world.epoch, self.token, peers, self._store_port)

    def peers(self, members: Sequence[str]) -> list[Peer]:
        return [peer for member in members if (peer := self.node.find(member))]

    def _late(self) -> list[Peer]:
        awaited = self.agreement.awaited
        return self.peers([member for member in awaited if member not in self.agreement.votes] or awaited)

    def _warn_of_the_late(self, timeout_s: float) -> None:
        late = self._late()
        if next(peer for peer in self.peers(self.agreement.kept) if peer not in late).index == 0:
            _log.warning("shoal: %s", verdicts.waiting(late, timeout_s))

    def _leave_out_the_late(self, timeout_s: float) -> None:
        late = self._late()
        if not self.agreement.is_quorum(len(self.agreement.kept) - len(late)):
            raise verdicts.too_many_late(late, timeout_s)  # and leave the majority in peace
        departure = Departure("died", f"did not call shoal.regroup() within {timeout_s:g} s")
        for peer in late:
            self.node.liveness.record(peer, departure)

    def _explain_no_quorum(self) -> _errors.Error:
        if self._cut_off_by:
            return verdicts.cut_off(self.node.peers[0], self._cut_off_by)
        agreement = self.agreement
        doubtful = [member for member in agreement.world.members if member in agreement.gone - agreement.dead]
        return verdicts.no_quorum(self.peers(agreement.kept), self.peers(doubtful))

    def _on_knock(self, sender: Peer, _: dict[str, Any]) -> None:
        self._knockers = [*(peer for peer in self._knockers if not peer.departure), sender]

    async def _on_word(self, _: Connection, request: dict[str, Any]) -> None:
        if peer := self.node.find(request.get("by", "")):
            self._cut_off_by.append(peer)
            self._reasons.setdefault(peer.card.id, "has given this rank up")
            self.agreement.read_word(peer.card.id)
            self._act()

    def _on_departure(self, peer: Peer) -> None:
        # A goodbye that others passed on may have been meant for them alone.
        if peer.departure and peer.departure.orderly and peer.link == "up":
            self.agreement.witness_death(peer.card.id)
        else:
            self.agreement.lose(peer.card.id)
        self._act()

    def _on_message(self, sender: Peer, fields: dict[str, Any]) -> None:
        if fields["job"] != self.job:
            return self._early.append((sender, fields))
        for card in fields["cards"]:
            self.node.meet(Card.from_json(card), self.secret)
        self._reasons = fields["reasons"] | self._reasons
        world, vote = World(fields["epoch"], tuple(fields["members"])), fields["vote"]
        vote = vote and Vote(frozenset(vote["out"]), frozenset(vote["dead"]), vote["newcomer"])
        self.agreement.receive(sender.card.id, Message(world, vote))
        self._act()
        if world == self.agreement.world and sender.card.id == world.members[0]:
            self._store_port = fields["store_port"]

    def _act(self) -> None:
        if self._acting:  # cutting a peer off is a departure too
            return
        self._acting = True
        try:
            while self.agreement.actions:
                match self.agreement.actions.pop(0):
                    case Send(to, message):
                        self._send(to, message)
                    case CutOff(member):
                        self._cut_off(member)
                    case Enter(world):
                        self._enter(world)
        finally:
            self._acting = False
        if self.agreement.votes and self._interrupting != self.agreement.world:
            self._interrupting = self.agreement.world
            self.node.loop.spawn(self._interrupt(self.agreement.world))
        self._changed.set()

    def _send(self, to: Sequence[str], message: Message) -> None:
        world, vote = message.world, message.vote
        gone = self.peers(sorted(vote.out)) if vote else []
        fields = {
            "type": "regroup",
            "job": self.job,
            "epoch": world.epoch,
            "members": world.members,
            "vote": vote and {"out": list(vote.out), "dead": list(vote.dead), "newcomer": vote.newcomer},
            "reasons": {peer.card.id: peer.departure.describe() for peer in gone if peer.departure},
            "store_port": self._store_port,
        }
        for member in to:
            # A newcomer is the last member. It may know none of the others, and they may not know it.
            strangers = list(world.members if member == world.members[-1] else world.members[-1:])
            strangers += [vote.newcomer] if vote and vote.newcomer else []
            cards = [peer.card.to_json() for peer in self.peers(strangers)]
            self.node.tell(self.peers([member])[0], {**fields, "cards": cards})

    def _cut_off(self, member: str) -> None:
        [peer] = self.peers([member])
        self.node.liveness.record(peer, Departure("died", self._reasons.pop(member, "is in another world")))
        if peer.card.host == self.node.card.host and member not in self.agreement.dead:
            witness.leave_word(self.node, peer)
            self.node.loop.spawn(self._witness(peer))

    async def _witness(self, peer: Peer) -> None:
        await witness.see_death(self.node, peer)
        self.agreement.witness_death(peer.card.id)
        self._act()

    def _enter(self, world: World) -> None:
        if self._server:
            self._server.close()
        self._server = None
        if world.members[0] == self.node.card.id:
            self._server = stores.host(self.peers(world.members), self.secret)
            self._store_port = self._server.port

    async def _interrupt(self, world: World) -> None:
        """Fails every group of a world that is over, so that ranks that saw no error come to `regroup`."""
        token, until = self.token, time.monotonic() + _FINISH_CALLS_S
        while self._interrupting is world and self.agreement.world is world:
            lost = [peer for peer in self.peers(world.members) if peer.departure]
            if lost or time.monotonic() > until:
                fault = verdicts.interruption(lost, self.peers(list(self.agreement.votes)[:1]))
                for channel in list(self._monitor.channels.values()):
                    if channel.job == token:
                        self._monitor.fail(channel, fault)
            await asyncio.sleep(_TICK_S)
