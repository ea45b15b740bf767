"""Examines stalled ops: a member may have left, the wait may be a deadlock, or its time may be up."""

import asyncio
import math
import time
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

import msgspec

from shoal import _settings
from shoal._diagnosis import losses, stalls, waits
from shoal._diagnosis.groups import GroupTable, TrackedGroup
from shoal._diagnosis.notices import Notices
from shoal._diagnosis.oplog import OpLog, OpRecord
from shoal._diagnosis.reporter import Reporter
from shoal._diagnosis.reports import Query, Report, Reports
from shoal._diagnosis.stalls import Stall
from shoal._diagnosis.survey import Surveyor
from shoal._diagnosis.waits import Wait
from shoal._errors import Fault
from shoal._mesh.node import Node
from shoal._mesh.peer import Peer

_STALLED_S = 0.08
_PROBES_S = (3.0, 7.0, 11.0)  # of a wait; later ones come with each multiple of _WARN_AFTER_S
_CONFIRM_AFTER_S = 3.0
_CONFIRM_AT_S = 11.0  # if a rank has threads that have never used a group, as they still might
_BLOCKED_S = 1.0
_WARN_AFTER_S = 30.0
_ANSWER_S = 2.0  # a rank that takes longer counts as absent, so this allows for a crowded host
_REST_PER_OP_S = 1e-4  # a look reads every pending op, so the more there are, the rarer it must be
_ALL_PROBE_UP_TO_RANKS = 8  # in a larger group the first ranks probe, and tell the others that they need not


@dataclass
class _Case:
    """What is known about one stalled op."""

    idle_s: float = 0
    probed_at_s: float = 0
    busy: bool = False
    warned: bool = False
    cycle: tuple[Any, ...] = ()  # as the last probe saw it
    confirm_at_s: float = math.inf


class Probing(msgspec.Struct):
    """A rank of a large group is surveying it, so the others need not for a while."""

    key: str  # the group, and the kind of probe


class Watchdog:
    """Runs on the mesh's thread. A *probe* surveys the ranks that a stalled op waits for, and looks for a cycle."""

    def __init__(
        self, node: Node, groups: GroupTable, reporter: Reporter, surveyor: Surveyor, notices: Notices
    ) -> None:
        self._node = node
        self._groups = groups
        self._reporter = reporter
        self._surveyor = surveyor
        self._notices = notices
        self._raises = _settings.deadlock() == "raise"
        self._cases: dict[int, _Case] = {}  # by op
        self._quiet_until: dict[str, float] = {}  # by Probing.key
        self._woken = asyncio.Event()
        node.control.on(Probing, self._on_probing)
        node.loop.spawn(self._watch())

    def wake(self) -> None:
        self._woken.set()

    async def explain_timeout(self, log: OpLog, op_id: int, waited_s: float, answer_s: float) -> Fault | None:
        """None if the op has finished meanwhile."""
        stall = await self._examine(log, op_id, max(answer_s, _ANSWER_S / 2), stacks=True)
        return stall.timeout(waited_s) if stall else None

    async def find_vain_waits(self, log: OpLog) -> set[tuple[str, int]]:
        """For a rank that is leaving this group: the ops, by member, that wait for it there or in a cycle with it.

        Reports are made at different moments, so only an op that two calls both find is evidence.
        """
        ops = [op for op in log.pending() if op.waiters]
        if not ops or (stall := await self._examine(log, ops[0].id, _ANSWER_S, stacks=False)) is None:
            return set()
        own, stuck = stall.own.id, waits.stuck(stall.reports, _STALLED_S, provably=False)
        found = {(own, wait.op.id) for wait in stuck[own]} if own in waits.in_cycles(stuck) else set()
        for member, report in stall.reports.items():
            for op, awaited, any_will_do in waits.blocking_waits(report, stall.reports, _STALLED_S):
                if op.group == log.id and own in awaited and not any_will_do:
                    found.add((member, op.id))
        return found

    async def _watch(self) -> None:
        while True:
            pending = self._groups.pending()
            pause_s, rest_s = self._look(pending), len(pending) * _REST_PER_OP_S
            del pending
            await asyncio.sleep(rest_s)
            try:
                async with asyncio.timeout(pause_s):
                    await self._woken.wait()
            except TimeoutError:
                pass
            self._woken.clear()

    def _look(self, pending: list[OpRecord]) -> float | None:
        """Returns when to look again, if nothing happens before."""
        cases, pause_s, pursued = {}, None, set()
        is_blocked = any(op.waiters for op in pending)
        for op in pending:
            group = self._groups.open[op.group]
            if op.watched or op.waiters:  # its idle time may have started anew, of which no event will tell
                pause_s = pause_s or 0.5
            if group.investigating or op.idle_s < _STALLED_S:
                continue
            if not op.is_collective and op.peer is None:
                for peer in group.log.members:  # any of them may be the sender, and could leave unseen
                    self._node.connect(peer)
            if (absentee := losses.find_absentee(group, op)) is not None:
                self._fail_for_absentee(group, op, absentee)
            elif op.watched and not op.waiters and is_blocked:
                pass  # the call that a thread is blocked in explains the stall
            elif op.is_awaited and (waiter := (op.group, op.is_collective, *op.waiters)) not in pursued:
                pursued.add(waiter)  # of the many ops that one `wait_all` or one polling loop may await, one will do
                case = self._cases.get(op.id)
                case = cases[op.id] = case if case and case.idle_s <= op.idle_s else _Case()
                self._pursue(group.log, op, case)
                pause_s = min(pause_s or 0.5, 0.5 if op.foreign else max(0.05, group.log.timeout_s - op.idle_s))
        self._cases = cases
        return pause_s

    def _fail_for_absentee(self, group: TrackedGroup, op: OpRecord, absentee: int) -> None:
        crash = losses.find_crash(group, self._node.liveness)
        # A GPU's recv may only be queued behind other work, long after its send has ended.
        is_blocked = op.waiters and not (op.foreign and op.timed_waiters and not op.failed)
        cause = group.left[absentee].cause if absentee in group.left else None
        # Each group of a deadlock has its own notice, which the leaving of a rank from another group can overtake.
        if cause and cause.kind == "Deadlock" and op.waiters and not op.foreign and op.idle_s >= _CONFIRM_AFTER_S:
            self._notices.fail(group.log, cause)
        elif op.is_collective or is_blocked:
            self._notices.fail(group.log, crash or losses.explain(group, absentee))
        elif not crash:
            group.log.fail_op(op.id, losses.explain(group, absentee))

    def _pursue(self, log: OpLog, op: OpRecord, case: _Case) -> None:
        """Starts whatever is due for an op that has stalled this long."""
        case.idle_s = op.idle_s
        large = len(log.members) > _ALL_PROBE_UP_TO_RANKS
        idle_s = op.idle_s - (0.25 * math.log2(1 + log.rank) if large else 0)
        if case.busy:
            return
        if idle_s >= log.timeout_s and not log.foreign:
            return self._start(case, self._time_out(log, op))
        if case.idle_s >= case.confirm_at_s:
            case.confirm_at_s = math.inf
            return self._start(case, self._probe(log, op, case, confirming=True))
        due_s = max((0, *(at for at in _PROBES_S if at <= idle_s), idle_s // _WARN_AFTER_S * _WARN_AFTER_S))
        if due_s <= case.probed_at_s:
            return
        case.probed_at_s = due_s
        if large and op.is_collective:
            key = f"{log.id} {due_s >= _WARN_AFTER_S}"
            if time.monotonic() < self._quiet_until.get(key, 0):
                return
            self._on_probing(self._node.me, Probing(key))
        self._start(case, self._probe(log, op, case, confirming=False))

    def _on_probing(self, _: Peer, probing: Probing) -> None:
        now = time.monotonic()
        self._quiet_until = {key: until for key, until in self._quiet_until.items() if until > now}
        if probing.key not in self._quiet_until:
            self._quiet_until[probing.key] = now + _CONFIRM_AFTER_S
            self._node.control.broadcast(probing)

    def _start(self, case: _Case, coroutine: Coroutine[Any, Any, None]) -> None:
        async def run() -> None:
            try:
                await coroutine
            finally:
                case.busy = False

        case.busy = True
        self._node.loop.spawn(run())

    async def _time_out(self, log: OpLog, op: OpRecord) -> None:
        if fault := await self.explain_timeout(log, op.id, log.timeout_s, _ANSWER_S):
            if op.watched and not op.waiters:  # a polling loop would just end
                self._notices.warn(self._node.me, f"timeout {op.id}", fault.text)
            self._notices.fail(log, fault)

    async def _probe(self, log: OpLog, op: OpRecord, case: _Case, *, confirming: bool) -> None:
        long = case.probed_at_s >= _WARN_AFTER_S
        stall = await self._examine(log, op.id, _ANSWER_S, stacks=long or confirming)
        if stall is None:
            return
        own, reports = stall.own.id, stall.reports
        stuck = waits.stuck(reports, _BLOCKED_S, provably=False)
        if own not in stuck:
            case.cycle = ()
            is_silence = all(map(stall.is_silent, stall.culprits)) and (stall.culprits or not log.foreign)
            is_mismatch = not stall.culprits and (group := self._groups.find(log.id)) and group.disagreed
            if long and not is_silence and not is_mismatch:  # each has a message of its own
                text = f"{stall.explain(case.probed_at_s)}\nIt will wait up to {log.timeout_s:g} s."
                if not (log.foreign and stall.culprits and stall.culprits.keys() <= reports.keys()):
                    self._warn("late", stall.waiting, reports, text)
                elif not case.warned:
                    case.warned = True
                    self._warn_of_absence(stall, text)
            return

        proven = waits.stuck(reports, _BLOCKED_S, provably=True)
        certain = self._raises and own in proven
        stuck = waits.connected_to(own, proven if certain else stuck)
        concerned = sorted(waits.reachable([own], stuck) & stuck.keys())
        # A cycle counts once two probes have seen it unchanged. To raise, its ranks must have started no op between.
        cycle = tuple(
            (member, certain and reports[member].ops_started, [wait.op.id for wait in stuck[member]])
            for member in concerned
        )
        if cycle != case.cycle:
            unsure = any(reports[member].other_threads for member in concerned)
            case.cycle, case.confirm_at_s = cycle, max(case.idle_s + _CONFIRM_AFTER_S, unsure * _CONFIRM_AT_S)
            return
        if not confirming:
            return
        fault = stalls.explain_deadlock(stuck, reports)
        ops = [wait.op for found in stuck.values() for wait in found]
        if watched := {op.group for op in ops if op.foreign}:  # then it is only reported, and shoal's groups go on too
            fault = stalls.add_stacks(fault, stuck, reports)
        if certain:
            for group_id in watched or {op.group for op in ops}:
                self._notices.fail_by_id(group_id, fault)
        else:
            forbidden = "SHOAL_DEADLOCK is warn, so shoal waits for the group's timeout."
            doubt = forbidden if own in proven else stalls.explain_doubt(concerned, reports, _BLOCKED_S)
            text = f"this looks like a deadlock: {fault.text}\n{doubt}"
            self._warn("cycle", {member: stuck[member] for member in waits.in_cycles(stuck)}, reports, text)

    def _warn(self, kind: str, waiting: dict[str, list[Wait]], reports: Reports, text: str) -> None:
        """Every rank that sees the same stall picks the same rank to log it, and that rank's op identifies it."""
        speaker = min(waiting, key=lambda member: reports[member].rank or 0)
        group = waiting[speaker][0].op.group  # it may be blocked in an op behind the one that stalls
        first = min(op.id for op in reports[speaker].pending if op.group == group and op.is_awaited)
        self._notices.warn(self._node.peers.find(speaker) or self._node.me, f"{kind} {speaker} {first}", text)

    def _warn_of_absence(self, stall: Stall, text: str) -> None:
        """Ranks that wait in different groups do not see each other, so the absent rank identifies the event."""
        absent = min(stall.culprits, key=stall.culprits.__getitem__)
        present = (peer for peer in self._node.peers if peer.rank is not None and not peer.departure)
        speaker = min(present, key=lambda peer: peer.rank or 0, default=self._node.me)
        self._notices.warn(speaker, f"absent {absent} {stall.reports[absent].ops_started}", text)

    async def _examine(self, log: OpLog, op_id: int, answer_s: float, *, stacks: bool) -> Stall | None:
        """Gathers reports from the op's group, and from the groups that its members wait in, and so on."""
        reports: dict[str, Report] = {}
        asked = {self._node.me.id}
        wanted = {peer.id for peer in log.members}
        while wanted := wanted - asked:
            asked |= wanted
            peers = [peer for member in wanted if (peer := self._node.peers.find(member))]
            fresh = await self._surveyor.survey(peers, answer_s, Query(stacks=stacks))
            reports |= fresh
            wanted = {m for report in fresh.values() for group in report.groups.values() for m in group.members}
        own = reports[self._node.me.id] = self._reporter.report(Query(stacks=stacks))
        op = next((op for op in own.pending if op.id == op_id), None)
        return Stall(op, own, reports) if op else None
