"""Writes this rank's report."""

import os
import sys
import threading
import time
from collections.abc import Callable

from shoal._diagnosis import stacks
from shoal._diagnosis.groups import GroupTable, TrackedGroup
from shoal._diagnosis.oplog import OpRecord
from shoal._diagnosis.reports import GroupReport, Member, Query, Report, RpcReport
from shoal._diagnosis.totals import LineTotals, Tally, Totals, merge
from shoal._errors import Fault
from shoal._mesh.node import Node
from shoal._mesh.peer import Peer

_SLACK = 64  # ops that may start while a report is made


class Reporter:
    """Runs on the mesh's thread."""

    def __init__(self, node: Node, groups: GroupTable) -> None:
        self.idle_threads: set[int] = set()  # shoal's own, while they run no code of the user's
        self.watched_threads: set[int] = set()  # those that have made a watched group
        self.rpc: Callable[[], RpcReport] | None = None  # while RPC runs
        self.find_free_agents: Callable[[bool], list[str]] = lambda watched: []  # outside shoal: see Report.free_agents
        self.find_collective: Callable[[int, int], OpRecord | None] = lambda group, number: None  # for the query
        self.mismatches: dict[int, Fault] = {}  # by job: those of watched groups, which go on regardless
        self.tally = Tally()  # of the calls that the engine does not run
        self.before_totals: list[Callable[[], None]] = []  # they bring the tally up to date
        self._began: float | None = None
        self._node = node
        self._groups = groups

    def report(self, query: Query) -> Report:
        node, groups, joining, rpc = self._node, self._groups, self._node.join_progress, self.rpc
        ops_started, pending = node.engine.ops_started(), groups.pending()
        busy = {op.group for op in pending}
        names = {thread.native_id: thread.name for thread in threading.enumerate()}
        users = [thread for thread in node.engine.threads() if thread not in self.idle_threads]
        watched = [group.log for group in groups.open.values() if group.log.foreign]
        users += [thread for thread in self.watched_threads if watched and thread in names and thread not in users]
        first = next(iter(groups.open.values()), None)
        report = Report(
            peer=node.me.info,
            rank=node.me.rank,
            time_ns=time.time_ns(),
            job=f"{first.log.job:016x}" if first else None,
            command=list(map(str, sys.argv)),
            master="{MASTER_ADDR}:{MASTER_PORT}".format_map(os.environ) if _has_master() else None,
            ops_started=ops_started + sum(log.counts()[0] for log in watched),
            threads={thread: names.get(thread, "a native thread") for thread in users},
            other_threads=sum(t not in users and not name.startswith("shoal-") for t, name in names.items()),
            groups={key: _report_on(group, key in busy) for key, group in groups.open.items()},
            pending=_share_idleness(pending),
            silent={node.peers[index].id: seconds for index, seconds in node.engine.silences().items()},
            departed={peer.id: peer.departure.describe() for peer in node.liveness.departed if peer.departure},
            stopped_by=self._fault_of_last_call(),
            mismatch=self.mismatches.get(first.log.job) if first else None,
            joining=joining() if joining else None,
            rpc=rpc() if rpc else None,
        )
        if waiters := {thread for op in pending for thread in op.waiters}:
            known = {*users, *waiters, *self.idle_threads}
            report.free_agents = [*stacks.find_free_agents(known), *self.find_free_agents(bool(watched))]
            report.free_agents += ["a callback that is running"] * (bool(watched) and stacks.is_in_callback())
        if query.history:
            report.history = groups.recent(query.history)
        if query.op:
            report.history = [op for op in groups.recent(max(0, ops_started - query.op) + _SLACK) if op.id == query.op]
        if query.parted is not None and (group := groups.open.get(query.parted)):
            report.history = group.log.parted()
        if query.collective and (found := self.find_collective(*query.collective)):
            report.history = [found]
        if query.stacks:
            report.stacks = stacks.capture()
        if query.totals:
            report.totals = self._totals()
        if query.members:
            report.members = [Member(peer.rank, peer.info) for peer in self.members()]
        return report

    def start_clock(self) -> None:
        """Call it when a group or RPC is ready. The totals count their time from the first such call."""
        self._began = self._began or time.monotonic()

    def members(self) -> list[Peer]:
        """The other processes of the job. Those that have gone count only while a group still has them."""
        grouped = {peer for group in self._groups.open.values() for peer in group.log.members}
        return [peer for peer in self._node.peers.others() if peer in grouped or not peer.departure]

    def _totals(self) -> Totals:
        for update in self.before_totals:
            update()
        own = [
            LineTotals(line.site, line.kind, line.calls, line.bytes, line.waiting_ns / 1e9, line.transfer_ns / 1e9)
            for line in self._node.engine.totals()
        ]
        return Totals(time.monotonic() - self._began if self._began else 0, merge([*own, *self.tally.lines()]))

    def _fault_of_last_call(self) -> Fault | None:
        for op in self._groups.recent(1):
            if op.failed and op.id > self._groups.ops_before_regroup and (group := self._groups.find(op.group)):
                return group.log.fault
        return None


def _report_on(group: TrackedGroup, with_members: bool) -> GroupReport:
    log = group.log
    report = GroupReport(log.counts()[0], log.fault)
    if with_members:
        report.members = {peer.id: rank for peer, rank in zip(log.members, log.ranks, strict=True)}
        report.left = [peer.id for rank, peer in enumerate(log.members) if peer.departure or rank in group.left]
    return report


def _share_idleness(ops: list[OpRecord]) -> list[OpRecord]:
    """A collective that is queued behind another has stood still for as long as that one."""
    first: dict[int, OpRecord] = {}
    for op in ops:
        if op.is_collective:
            op.idle_s = first.setdefault(op.group, op).idle_s
    return ops


def _has_master() -> bool:
    return "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ
