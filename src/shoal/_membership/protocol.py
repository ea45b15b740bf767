"""Runs the agreement over the mesh: feeds it messages and departures, and carries out what it decides."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from shoal import _errors
from shoal._diagnosis.monitor import Monitor
from shoal._membership import errors, fencing, stores
from shoal._membership.agreement import Agreement, CutOff, Enter, Message, Send, World
from shoal._mesh.connection import Connection
from shoal._mesh.node import Node
from shoal._mesh.peer import Departure, Peer, PeerInfo
from shoal._signature import fingerprint
from shoal._store.server import Server

_PROOFS_COME_S = 1.0  # how long too few survivors wait for proof that the others are dead
_FINISH_CALLS_S = 1.0  # with nobody lost, ranks get this long to come to `regroup` by themselves
_WARN_AFTER_S = 10.0
_TICK_S = 0.1

_log = logging.getLogger("shoal")


class RegroupMessage(msgspec.Struct):
    job: int
    message: Message
    introductions: list[PeerInfo]  # of members that the receiver may not know
    reasons: dict[str, str]  # how each excluded member went
    store_port: int  # counts only from the world's rank 0


class AdmissionRequest(msgspec.Struct):
    """From a replacement."""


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
        self.agreement = Agreement(node.me.id, None)
        self.on_interruption: Callable[[_errors.Fault], None] = lambda fault: None  # for groups that are not shoal's
        self._monitor = Monitor.of(node)
        self._early: deque[tuple[Peer, RegroupMessage]] = deque(maxlen=4096)  # of a job yet to begin here
        self._applicants: list[Peer] = []
        self._reasons: dict[str, str] = {}  # how others say that a member went
        self._cut_off_by: list[Peer] = []
        self._server: Server | None = None
        self._store_port = 0
        self._changed = asyncio.Event()
        self._acting = False
        self._interrupting: World | None = None
        node.control.on(RegroupMessage, self._on_message)
        node.control.on(AdmissionRequest, self._on_admission_request)
        node.listener.serve(fencing.FenceNotice, self._on_fence_notice)
        node.on_departure(self._on_departure)

    def begin(self, job: int, peers: Sequence[Peer] | None, secret: bytes | None) -> None:
        """Starts from the world that `init_process_group` made, or from none in a replacement."""
        world = World(0, tuple(peer.id for peer in peers)) if peers else None
        self.job, self.secret, self.agreement = job, secret, Agreement(self.node.me.id, world)
        self._applicants, self._cut_off_by, self._interrupting = [], [], None
        self.node.liveness.is_outsider = world is None
        for peer in list(self.node.liveness.departed):
            self._on_departure(peer)
        for _ in range(len(self._early)):
            self._on_message(*self._early.popleft())

    @property
    def has_joined(self) -> bool:
        """False in a replacement that the job has yet to admit."""
        return bool(self.agreement.world.members)

    @property
    def token(self) -> int:
        world = self.agreement.world
        return fingerprint((self.job, world)) >> 1 if world.epoch else self.job

    def newcomer(self) -> str | None:
        """A replacement that waits to be admitted. Any thread may ask."""
        members = self.agreement.world.members
        return next((p.id for p in self._applicants if not p.departure and p.id not in members), None)

    def expelled(self) -> list[str]:
        """Those who were left out, and may still be running."""
        doubtful = self.peers(sorted(self.agreement.gone - self.agreement.dead))
        return [peer.id for peer in doubtful if not (peer.departure and peer.departure.orderly)]

    def open(self) -> None:
        if self.has_joined and not self.node.liveness.expelled:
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
                raise errors.expelled(self.node.me, expelled)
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
        return [peer for member in members if (peer := self.node.peers.find(member))]

    def _late(self) -> list[Peer]:
        awaited = self.agreement.awaited
        return self.peers([member for member in awaited if member not in self.agreement.votes] or awaited)

    def _warn_of_the_late(self, timeout_s: float) -> None:
        late = self._late()
        if next(peer for peer in self.peers(self.agreement.kept) if peer not in late).is_self:
            _log.warning("shoal: %s", errors.waiting(late, timeout_s))

    def _leave_out_the_late(self, timeout_s: float) -> None:
        late = self._late()
        if not self.agreement.is_quorum(len(self.agreement.kept) - len(late)):
            raise errors.too_many_late(late, timeout_s)  # and leave the majority in peace
        departure = Departure("died", f"did not call shoal.regroup() within {timeout_s:g} s")
        for peer in late:
            self.node.liveness.record(peer, departure)

    def _explain_no_quorum(self) -> _errors.Error:
        if self._cut_off_by:
            return errors.cut_off(self.node.me, self._cut_off_by)
        agreement = self.agreement
        doubtful = [member for member in agreement.world.members if member in agreement.gone - agreement.dead]
        return errors.no_quorum(self.peers(agreement.kept), self.peers(doubtful))

    def _on_admission_request(self, sender: Peer, _: AdmissionRequest) -> None:
        self._applicants = [*(peer for peer in self._applicants if not peer.departure), sender]

    async def _on_fence_notice(self, _: Connection, notice: fencing.FenceNotice) -> None:
        if peer := self.node.peers.find(notice.by):
            if notice.lack:
                self.node.liveness.record(peer, Departure("exhausted", notice.lack))
            self._cut_off_by.append(peer)
            self._reasons.setdefault(peer.id, "has given this rank up")
            self.agreement.fenced_by(peer.id)
            self._act()

    def _on_departure(self, peer: Peer) -> None:
        # Only a goodbye over our own link proves the end. A relayed one may come from a peer that has excluded us.
        if peer.departure and peer.departure.orderly and peer.link == "up":
            self.agreement.confirm_death(peer.id)
        else:
            self.agreement.lose(peer.id)
        self._act()

    def _on_message(self, sender: Peer, envelope: RegroupMessage) -> None:
        if envelope.job != self.job:
            return self._early.append((sender, envelope))
        for info in envelope.introductions:
            self.node.peers.add(info, self.secret)
        self._reasons = envelope.reasons | self._reasons
        self.agreement.receive(sender.id, envelope.message)
        self._act()
        world = envelope.message.world
        if world == self.agreement.world and sender.id == world.members[0]:
            self._store_port = envelope.store_port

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
        reasons = {peer.id: peer.departure.describe() for peer in gone if peer.departure}
        for member in to:
            # A newcomer is the last member. It may know none of the others, and they may not know it.
            strangers = list(world.members if member == world.members[-1] else world.members[-1:])
            strangers += [vote.newcomer] if vote and vote.newcomer else []
            infos = [peer.info for peer in self.peers(strangers)]
            self.node.send(self.peers([member])[0], RegroupMessage(self.job, message, infos, reasons, self._store_port))

    def _cut_off(self, member: str) -> None:
        [peer] = self.peers([member])
        self.node.liveness.record(peer, Departure("died", self._reasons.pop(member, "is in another world")))
        if peer.info.host == self.node.me.info.host and member not in self.agreement.dead:
            fencing.fence(self.node.me, peer)
            self.node.loop.spawn(self._probe_death(peer))

    async def _probe_death(self, peer: Peer) -> None:
        await fencing.await_death(self.node.me, peer)
        self.agreement.confirm_death(peer.id)
        self._act()

    def _enter(self, world: World) -> None:
        self.node.liveness.is_outsider = False
        if self._server:
            self._server.close()
        self._server = None
        if world.members[0] == self.node.me.id:
            self._server = stores.host(self.peers(world.members), self.secret)
            self._store_port = self._server.port

    async def _interrupt(self, world: World) -> None:
        """Fails every group of a world that is over, so that ranks that saw no error come to `regroup`."""
        token, until = self.token, time.monotonic() + _FINISH_CALLS_S
        while self._interrupting is world and self.agreement.world is world:
            lost = [peer for peer in self.peers(world.members) if peer.departure]
            if lost or time.monotonic() > until:
                fault = errors.interruption(lost, self.peers(list(self.agreement.votes)[:1]))
                self.on_interruption(fault)
                for group in list(self._monitor.groups.open.values()):
                    if group.log.job == token and not group.log.foreign:
                        self._monitor.notices.fail(group.log, fault)
            await asyncio.sleep(_TICK_S)
