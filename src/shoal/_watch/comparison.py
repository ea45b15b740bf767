"""Finds the first collective in which the ranks of a watched group differ, even if the backend let it pass.

Each rank sends hashes of its new calls to the nearest four in the group, so its traffic does not grow with the job.
Of two ranks, the one that makes a call first has it at hand when the other's hash comes. Hashes that differ are only a
suspicion: the verdict rests on the calls themselves, which are then fetched.
"""

import asyncio
import functools
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from shoal import _settings, _site
from shoal._diagnosis import mismatch, stacks
from shoal._diagnosis.losses import add_line
from shoal._diagnosis.monitor import Monitor
from shoal._diagnosis.oplog import OpRecord
from shoal._diagnosis.reports import Query
from shoal._errors import Fault
from shoal._mesh.node import Node
from shoal._mesh.peer import Peer
from shoal._mesh.recent import Recent
from shoal._signature import Signature, fingerprint
from shoal._watch.log import WatchedLog
from shoal._watch.recorder import Entry

_EXCHANGE_S = 0.5
_ANSWER_S = 1.0
_WAIT_FOR_LATE_RANKS_S = 0.5
_WAIT_FOR_A_MAJORITY_S = 2.0
_UNOPENED_GROUPS = 64
_EARLY_DIGESTS = 16
_ASKED = 64  # members; the first ones of a larger group stand for the rest


class Digest(msgspec.Struct, omit_defaults=True):
    group: int
    hooked: bytes = b""  # see csrc/hooks
    recorded: list[tuple[int, int, int]] = []  # each collective's number, and hashes of its call and its line
    asks: bool = False  # for the receiver's own calls, now, and then for `Compared`


class Compared(msgspec.Struct):
    group: int
    differs_at: int  # or 0


class Parted(msgspec.Struct):
    """All members keep the ops from this one on, in case the job fails later."""

    group: int
    number: int


@dataclass(eq=False)
class _Group:
    log: WatchedLog
    suspect: int = 0  # the first collective whose hashes differ
    accuser: int = 0  # the rank in the group whose hash it was
    cleared: float = 0  # the collectives up to this one need no investigation
    investigation: asyncio.Future[None] | None = None
    recorded_sent: int = 0  # a collective's number
    reads_seen: int = 0
    wants_read: bool = False  # a neighbour has calls that only the recorder can be compared with
    active_at: float = 0
    awaited: set[Peer] = field(default_factory=set)


def neighbours(rank: int, size: int) -> list[int]:
    """Two on each side, so that one late rank hides nothing."""
    return sorted({(rank + distance) % size for distance in (-2, -1, 1, 2)} - {rank})


class Comparison:
    """Runs on the mesh's thread."""

    def __init__(self, node: Node, monitor: Monitor, flush: Callable[[], None]) -> None:
        """`flush` has the hooks' new calls given to `send`."""
        self._node = node
        self._monitor = monitor
        self._flush = flush
        self._groups: dict[int, _Group] = {}
        self._early: Recent[int, list[tuple[Peer, Digest]]] = Recent(_UNOPENED_GROUPS)
        self._mute: set[Peer] = set()  # they let an exchange time out, and have not answered since
        self._checks_lines = _settings.checks_lines()
        node.control.on(Digest, self._on_digest)
        node.control.on(Compared, self._on_compared)
        node.control.on(Parted, self._on_parted)

    def open(self, log: WatchedLog) -> None:
        self._groups[log.id] = _Group(log)
        for sender, digest in self._early.pop(log.id, []):
            self._node.loop.call_soon(self._on_digest, sender, digest)

    def close(self, log: WatchedLog) -> None:
        del self._groups[log.id]

    def wants_read(self, log: WatchedLog) -> bool:
        return self._groups[log.id].wants_read or log.has_unread

    def send(self, log: WatchedLog, hooked: bytes) -> None:
        """Sends what is new, with the recorder's entries if it has been read since."""
        group, recorder, recorded = self._groups[log.id], log.source.recorder, []
        if recorder and recorder.reads != group.reads_seen and (group.wants_read or log.unhooked):
            recorded = [_hashes(entry) for entry in log.source.entries() if entry.number > group.recorded_sent]
            group.recorded_sent = recorded[-1][0] if recorded else group.recorded_sent
            group.reads_seen, group.wants_read = recorder.reads, False
        if hooked or recorded:
            group.active_at = time.monotonic()
            for peer in self._neighbours(log):
                self._node.send(peer, Digest(log.id, hooked, recorded))
        self._investigate(group)

    async def settle(self, log: WatchedLog, *, failing: bool) -> None:
        """For a rank that is leaving: returns once its last calls have been compared, and any mismatch reported."""
        group = self._groups[log.id]
        if failing or self.wants_read(log):
            group.wants_read |= failing
            log.read(in_trouble=failing)
        self._flush()
        if failing or time.monotonic() - group.active_at < 2 * _ANSWER_S:
            await self._exchange(group)
        if group.investigation:
            await asyncio.wait([group.investigation])

    def _neighbours(self, log: WatchedLog) -> list[Peer]:
        peers = [log.members[rank] for rank in neighbours(log.rank, len(log.members))]
        return [peer for peer in peers if not peer.departure]

    async def _exchange(self, group: _Group) -> None:
        group.awaited = set(self._neighbours(group.log)) - {self._node.peers[i] for i in self._node.engine.silences()}
        for peer in group.awaited:
            self._node.send(peer, Digest(group.log.id, asks=True))
        deadline = time.monotonic() + _EXCHANGE_S
        while any(not peer.departure for peer in group.awaited - self._mute) and time.monotonic() < deadline:
            await asyncio.sleep(0.002)
        self._mute |= {peer for peer in group.awaited if not peer.departure}

    def _on_digest(self, sender: Peer, digest: Digest) -> None:
        if group := self._groups.get(digest.group):
            self._note(group, sender, *group.log.source.calls.compare(digest.hooked))
            if digest.recorded:
                self._note(group, sender, *self._compare_recorded(group, digest.recorded))
            if digest.asks:
                if self.wants_read(group.log):
                    group.log.read()
                self._flush()
        elif digest.group not in self._monitor.groups.closed:  # this rank is a moment behind
            self._early[digest.group] = [*self._early.get(digest.group, [])[-_EARLY_DIGESTS:], (sender, digest)]
            return
        if digest.asks:
            self._node.send(sender, Compared(digest.group, group.suspect if group else 0))

    def _compare_recorded(self, group: _Group, theirs: list[tuple[int, int, int]]) -> tuple[int, int]:
        own = {entry.number: entry for entry in group.log.source.entries()}
        group.wants_read |= theirs[-1][0] not in own
        pairs = [(_hashes(own[other[0]]), other) for other in theirs if other[0] in own]
        calls = (mine[0] for mine, other in pairs if mine[1] != other[1])
        lines = (mine[0] for mine, other in pairs if mine[2] and other[2] and mine[2] != other[2])
        return next(calls, 0), next(lines, 0)

    def _on_compared(self, sender: Peer, compared: Compared) -> None:
        self._mute.discard(sender)
        if group := self._groups.get(compared.group):
            self._note(group, sender, compared.differs_at, 0)
            group.awaited.discard(sender)

    def _on_parted(self, _: Peer, parted: Parted) -> None:
        if (group := self._groups.get(parted.group)) and parted.number < (group.log.parted_at or parted.number + 1):
            group.log.parted_at = parted.number
            group.log.keep_parted()

    def _note(self, group: _Group, sender: Peer, call_differs: int, line_differs: int) -> None:
        log = group.log
        if line_differs and line_differs < (log.parted_at or line_differs + 1):
            self._node.control.flood(f"parted {log.id} {line_differs}", Parted(log.id, line_differs))
        for number in (call_differs, line_differs * self._checks_lines):
            if group.cleared < number < (group.suspect or number + 1):
                group.suspect, group.accuser = number, log.members.index(sender)
        self._investigate(group)

    def _investigate(self, group: _Group) -> None:
        async def run(done: asyncio.Future[None]) -> None:
            try:
                await self._decide(group)
            finally:
                group.investigation = None
                done.set_result(None)

        if group.suspect and not group.investigation:
            group.investigation = asyncio.get_running_loop().create_future()
            self._node.loop.spawn(run(group.investigation))

    async def _decide(self, group: _Group) -> None:
        log = group.log
        if log.unhooked:  # an earlier call may have differed, which only the recorders have seen
            log.read()
            self._flush()
            await self._exchange(group)
        number, accuser = group.suspect, group.accuser
        ops, answered = await self._fetch(log, number)
        if differing := find_difference(ops, self._checks_lines):
            group.suspect, group.cleared = 0, float("inf")  # all that follows may differ because of it
            self._monitor.notices.fail_by_id(log.id, await self._explain(log, differing))
        elif group.suspect == number and (accuser in answered or log.members[accuser].departure):
            group.suspect, group.cleared = 0, number

    async def _fetch(self, log: WatchedLog, number: int) -> tuple[dict[int, OpRecord], set[int]]:
        """This collective of each rank that has it, and the ranks that answered."""
        size = len(log.members)
        ops: dict[int, OpRecord] = {}
        answered: set[int] = set()
        wanted = {*range(min(size, _ASKED)), *neighbours(log.rank, size), log.rank}
        began = time.monotonic()
        while True:
            missing = {log.members[rank].id: rank for rank in wanted - ops.keys() if not log.members[rank].departure}
            peers = [log.members[rank] for rank in missing.values()]
            reports = await self._monitor.surveyor.survey(peers, _ANSWER_S, Query(collective=(log.id, number)))
            answered |= {missing[member] for member in reports}
            ops |= {missing[member]: report.history[0] for member, report in reports.items() if report.history}
            patience_s = _WAIT_FOR_LATE_RANKS_S if len(ops) > 2 else _WAIT_FOR_A_MAJORITY_S
            if ops.keys() >= set(missing.values()) or time.monotonic() - began > patience_s:
                return ops, answered
            await asyncio.sleep(0.05)

    async def _explain(self, log: WatchedLog, ops: dict[int, OpRecord]) -> Fault:
        racing = await mismatch.find_racing_threads(self._monitor.surveyor, log, ops)
        fault = mismatch.explain_collective(log, next(iter(ops)), ops, racing)
        sides = stacks.of_sides({log.ranks[rank]: op.stack for rank, op in ops.items()}, fault.ranks)
        return Fault(fault.kind, fault.ranks, add_line(fault.text, sides)) if sides else fault


def find_difference(ops: dict[int, OpRecord], checks_lines: bool) -> dict[int, OpRecord]:
    """The ops that can be compared, if they differ.

    The recorder may name a call otherwise than the hook does: gloo records a reduce_scatter as an all_reduce. So hooked
    calls are compared with hooked ones, and entries with entries.
    """
    hooked = {rank: op for rank, op in ops.items() if op.hooked}
    recorded = {
        rank: msgspec.structs.replace(op, signature=op.recorded, root=None) for rank, op in ops.items() if op.recorded
    }
    for view in (hooked, recorded) if len(hooked) >= len(recorded) else (recorded, hooked):
        if len({op.signature.common() for op in view.values()}) > 1:
            return view
    lines = {_site.line_of(op.site) for op in ops.values()} - {""}
    return max(hooked, recorded, key=len) if checks_lines and len(lines) > 1 else {}


def _hashes(entry: Entry) -> tuple[int, int, int]:
    return entry.number, *_hashes_of(entry.signature, entry.site)


@functools.lru_cache(1024)
def _hashes_of(signature: Signature, site: str) -> tuple[int, int]:
    return fingerprint(signature.common()) >> 32, zlib.crc32(_site.line_of(site).encode(errors="replace"))
