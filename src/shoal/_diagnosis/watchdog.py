"""Looks after stalled ops: a member may have left, the wait may be a deadlock, or its time may be up."""

import asyncio
import math
import time
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shoal import _settings
from shoal._core.engine import ANY_RANK, Record
from shoal._diagnosis import losses, stalls, waits
from shoal._diagnosis.channel import ABANDONED, Channel
from shoal._diagnosis.reports import Call, Report
from shoal._diagnosis.stalls import Stall
from shoal._diagnosis.waits import Reports, Wait
from shoal._errors import Fault
from shoal._mesh.peer import Peer

if TYPE_CHECKING:
    from shoal._diagnosis.monitor import Monitor

_STALLED_S = 0.08
_PROBES_S = (3.0, 7.0, 11.0)  # of a wait; later ones come with each multiple of _WARN_AFTER_S
_CONFIRM_AFTER_S = 3.0
_CONFIRM_AT_S = 11.0  # where threads run that have never used a group: they might yet
_BLOCKED_S = 1.0
_WARN_AFTER_S = 30.0
_ANSWER_S = 2.0  # a rank that takes longer counts as absent, so this allows for a crowded host
_ALL_PROBE_UP_TO_RANKS = 8  # in a larger group the first ranks probe, and tell the others that they need not


@dataclass
class _Case:
    """What is known about one stalled op."""

    idle_s: float = 0
    probed_at_s: float = 0
    busy: bool = False
    cycle: tuple[Any, ...] = ()  # as the last probe saw it
    confirm_at_s: float = math.inf


class Watchdog:
    def __init__(self, monitor: "Monitor") -> None:
        self._monitor = monitor
        self._node = monitor.node
        self._raises = _settings.deadlock() == "raise"
        self._cases: dict[int, _Case] = {}
        self._quiet_until: dict[str, float] = {}  # by channel and kind of probe
        self._woken = asyncio.Event()
        self._node.handlers.update(probing=self._on_probing)
        self._node.loop.spawn(self._watch())

    def wake(self) -> None:
        self._woken.set()

    async def explain_timeout(self, channel: Channel, op: int, waited_s: float, answer_s: float) -> Fault | None:
        """None if the op has finished meanwhile."""
        stall = await self._examine(channel, op, max(answer_s, _ANSWER_S / 2), stacks=True)
        return stall.timeout(waited_s) if stall else None

    async def _watch(self) -> None:
        while True:
            pause_s = self._look()
            try:
                async with asyncio.timeout(pause_s):
                    await self._woken.wait()
            except TimeoutError:
                pass
            self._woken.clear()

    def _look(self) -> float | None:
        """Returns when to look again, if nothing happens before."""
        cases, pause_s = {}, None
        for record in self._node.engine.pending():
            channel = self._monitor.channels.get(record.channel)
            if not channel or channel.disputed or record.idle_s < _STALLED_S:
                continue
            if record.type == "recv" and record.rank == ANY_RANK:
                for rank in range(len(channel.peers)):  # or a sender could leave unseen
                    channel.connect(rank)
            # A send or recv may be posted long ahead. It is late only while a thread waits for it.
            awaited = record.type == "collective" or bool(record.waiters)
            if (absentee := losses.find_absentee(channel, record)) is not None:
                if awaited:
                    self._monitor.fail(channel, losses.find_crash(channel) or losses.explain(channel, absentee))
                elif not losses.find_crash(channel):
                    self._node.engine.fail_op(record.id, ABANDONED + absentee)
            elif awaited:
                case = self._cases.get(record.id)
                case = cases[record.id] = case if case and case.idle_s <= record.idle_s else _Case()
                self._pursue(channel, record, case)
                pause_s = min(pause_s or 0.5, max(0.05, channel.timeout_s - record.idle_s))
        self._cases = cases
        return pause_s

    def _pursue(self, channel: Channel, record: Record, case: _Case) -> None:
        case.idle_s = record.idle_s
        large = len(channel.peers) > _ALL_PROBE_UP_TO_RANKS
        idle_s = record.idle_s - (0.25 * math.log2(1 + channel.rank) if large else 0)
        if case.busy:
            return
        if idle_s >= channel.timeout_s:
            return self._start(case, self._time_out(channel, record))
        if case.idle_s >= case.confirm_at_s:
            case.confirm_at_s = math.inf
            return self._start(case, self._probe(channel, record, case, confirming=True))
        due_s = max((0, *(at for at in _PROBES_S if at <= idle_s), idle_s // _WARN_AFTER_S * _WARN_AFTER_S))
        if due_s <= case.probed_at_s:
            return
        case.probed_at_s = due_s
        if large and record.type == "collective":
            probe = f"{channel.id} {due_s >= _WARN_AFTER_S}"
            if time.monotonic() < self._quiet_until.get(probe, 0):
                return
            self._on_probing(self._node.peers[0], {"type": "probing", "probe": probe})
        self._start(case, self._probe(channel, record, case, confirming=False))

    def _on_probing(self, sender: Peer, fields: dict[str, Any]) -> None:
        now = time.monotonic()
        self._quiet_until = {probe: until for probe, until in self._quiet_until.items() if until > now}
        if fields["probe"] not in self._quiet_until:
            self._quiet_until[fields["probe"]] = now + _CONFIRM_AFTER_S
            self._node.broadcast(fields)

    def _start(self, case: _Case, coroutine: Coroutine[Any, Any, None]) -> None:
        async def run() -> None:
            try:
                await coroutine
            finally:
                case.busy = False

        case.busy = True
        self._node.loop.spawn(run())

    async def _time_out(self, channel: Channel, record: Record) -> None:
        if fault := await self.explain_timeout(channel, record.id, channel.timeout_s, _ANSWER_S):
            self._monitor.fail(channel, fault)

    async def _probe(self, channel: Channel, record: Record, case: _Case, *, confirming: bool) -> None:
        long = case.probed_at_s >= _WARN_AFTER_S
        stall = await self._examine(channel, record.id, _ANSWER_S, stacks=long)
        if stall is None:
            return
        own, reports = stall.own["id"], stall.reports
        stuck = waits.stuck(reports, _BLOCKED_S, provably=False)
        if own not in stuck:
            case.cycle = ()
            if long and not all(map(stall.is_silent, stall.culprits)):  # silence has a warning of its own
                text = f"{stall.explain(case.probed_at_s)}\nIt will wait up to {channel.timeout_s:g} s."
                self._warn("late", stall.waiting, reports, text)
            return

        proven = waits.stuck(reports, _BLOCKED_S, provably=True)
        certain = self._raises and own in proven
        stuck = waits.around(own, proven if certain else stuck)
        concerned = sorted(waits.reachable([own], stuck) & stuck.keys())
        # Only what a cycle is made of must stand still for a warning: a thread that is free may well be busy.
        cycle = tuple(
            (member, certain and reports[member]["ops_started"], [wait.call["id"] for wait in stuck[member]])
            for member in concerned
        )
        if cycle != case.cycle:
            unsure = any(reports[member]["other_threads"] for member in concerned)
            case.cycle, case.confirm_at_s = cycle, max(case.idle_s + _CONFIRM_AFTER_S, unsure * _CONFIRM_AT_S)
            return
        if not confirming:
            return
        fault = stalls.explain_deadlock(stuck, reports)
        if certain:
            for key in {wait.call["channel"] for found in stuck.values() for wait in found}:
                self._monitor.spread(int(key), fault)
        else:
            doubt = stalls.explain_doubt(concerned, reports, _BLOCKED_S)
            text = f"this looks like a deadlock: {fault.text}\n{doubt}"
            self._warn("cycle", {member: stuck[member] for member in waits.in_cycles(stuck)}, reports, text)

    def _warn(self, kind: str, waiting: dict[str, list[Wait]], reports: Reports, text: str) -> None:
        """Every rank that sees the same event picks the same speaker, whose own wait identifies it."""
        speaker = min(waiting, key=lambda member: reports[member]["rank"])
        channel = waiting[speaker][0].call["channel"]  # it may be blocked in a call behind the one that stalls
        its_call = min(c["id"] for c in reports[speaker]["pending"] if c["channel"] == channel and _is_awaited(c))
        self._monitor.warn(self._node.find(speaker) or self._node.peers[0], f"{kind} {speaker} {its_call}", text)

    async def _examine(self, channel: Channel, op: int, answer_s: float, *, stacks: bool) -> Stall | None:
        """Gathers reports from the op's group, and from the groups that its members wait in, and so on."""
        reports: dict[str, Report] = {}
        asked = {self._node.card.id}
        wanted = {peer.card.id for peer in channel.peers}
        while wanted := wanted - asked:
            asked |= wanted
            peers = [peer for member in wanted if (peer := self._node.find(member))]
            fresh = await self._monitor.surveyor.survey(peers, answer_s, stacks=stacks)
            reports |= fresh
            wanted = {m for r in fresh.values() for group in r["groups"].values() for m in group.get("members", ())}
        own = reports[self._node.card.id] = self._monitor.reporter.report()
        call = next((call for call in own["pending"] if call["id"] == op), None)
        return Stall(channel, call, own, reports) if call else None


def _is_awaited(call: Call) -> bool:
    return call["type"] == "collective" or bool(call["waiters"])
