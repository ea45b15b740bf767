"""Decides when a group has failed, and makes all its members fail for the same reason."""

import asyncio
import math
import threading
import weakref
from pathlib import Path

import msgspec

from shoal import _errors, _settings
from shoal._diagnosis import losses, mismatch, summary_writer, trace
from shoal._diagnosis.groups import GroupTable, Leave, TrackedGroup
from shoal._diagnosis.notices import GroupFault, Notices
from shoal._diagnosis.oplog import OpLog, OpRecord
from shoal._diagnosis.reporter import Reporter
from shoal._diagnosis.survey import Surveyor
from shoal._diagnosis.watchdog import Watchdog
from shoal._errors import Fault
from shoal._lifecycle import exits
from shoal._mesh.node import Node
from shoal._mesh.peer import Peer
from shoal._mesh.recent import Recent
from shoal._net import records

_UNOPENED_GROUPS = 4096
_LAST_SENDS = 16
_SETTLE_S = 0.03
_MAX_SETTLE_S = 0.5
_MAX_IDLE_S = 1.0  # of a collective that is left to finish after a crash

_monitors: "weakref.WeakKeyDictionary[Node, weakref.ref[Monitor]]" = weakref.WeakKeyDictionary()
_monitors_lock = threading.Lock()


class Monitor:
    """One for each node. Its methods run on the mesh's thread, except for `of` and `note_raised`."""

    def __init__(self, node: Node) -> None:
        self.groups = GroupTable()
        self.reporter = Reporter(node, self.groups)
        self.surveyor = Surveyor(node, self.reporter)
        self.notices = Notices(node, self.groups, self.surveyor)
        self._watchdog = Watchdog(node, self.groups, self.reporter, self.surveyor, self.notices)
        self.on_stall = self._watchdog.wake  # call it when an op has stopped making progress
        self.explain_timeout = self._watchdog.explain_timeout
        self.find_vain_waits = self._watchdog.find_vain_waits
        self._node = node
        # Notices about groups that this rank has not made yet.
        self._early: Recent[int, list[tuple[Peer, GroupFault | Leave]]] = Recent(_UNOPENED_GROUPS)
        self._traced_jobs: set[int] = set()
        self._last_raised: tuple[int, Fault] | None = None  # with the number of ops started until then
        node.control.on(GroupFault, self._on_notice)
        node.control.on(Leave, self._on_notice)
        node.links.on_link_up.append(self._on_link_up)
        node.on_departure(self._on_departure)
        if folder := _settings.summary_folder():
            node.loop.spawn(summary_writer.keep_writing(node, self.reporter, Path(folder)))

    @classmethod
    def of(cls, node: Node) -> "Monitor":
        with _monitors_lock:
            monitor = _monitors[node]() if node in _monitors else None
            if monitor is None:
                monitor = Monitor(node)  # the node's handlers keep it alive
                _monitors[node] = weakref.ref(monitor)
            return monitor

    def open(self, log: OpLog) -> None:
        group = self.groups.open[log.id] = TrackedGroup(log)
        self.reporter.start_clock()
        for sender, notice in self._early.pop(log.id, []):
            self._on_notice(sender, notice)
        for peer in self._node.liveness.departed:
            _read_goodbye(group, peer)
        self._fail_if_crashed(group)

    def leave(
        self, log: OpLog, error: BaseException | None, *, aborted: bool = False, in_handler: bool = False
    ) -> None:
        """Tells the other members that this one makes no more calls, and why."""
        group = self.groups.open.get(log.id)
        if group is None or log.rank in group.left:
            return
        sends = [op for op in log.recent(_LAST_SENDS) if op.signature.kind == "send"]
        cause = self._cause_of_leaving(error)
        leave = Leave(log.id, log.counts()[1], exits.quote(error), aborted, in_handler, cause, sends, log.parted())
        group.left[log.rank] = self._node.goodbye_notes[log.id] = leave
        for peer in log.members:
            if not peer.is_self and peer.link == "up":
                self._node.send(peer, leave)

    def close(self, log: OpLog) -> None:
        self.groups.closed[log.id] = self.groups.open.pop(log.id)

    def on_mismatch(self, log: OpLog, op_id: int, peer: Peer, send_id: int = 0) -> None:
        """Call it when a pending op does not fit the peer's. For a recv, `send_id` is the id of the peer's send."""
        group = self.groups.open.get(log.id)
        op = next((op for op in log.pending() if op.id == op_id), None)
        if group and op and not group.investigating:
            group.investigating = True
            self._node.loop.spawn(self._investigate(group, op, log.members.index(peer), send_id))

    def note_raised(self, log: OpLog, fault: Fault) -> None:
        """Call it when a call raises the fault. One that no call runs into has failed nothing, and leaves no trace."""
        if fault.ranks:
            self._last_raised = (self._node.engine.ops_started(), fault)
            if log.job not in self._traced_jobs:
                self._node.loop.call_soon(self.write_trace, log.job)

    def note_regroup(self, error: BaseException | None) -> None:
        """The job goes on, perhaps with other ranks: no fault so far explains a later one, nor does this error."""
        self.groups.ops_before_regroup = self._node.engine.ops_started()
        self._last_raised = None
        for found in _errors.with_culprits(error):
            found._overcome = True

    def _cause_of_leaving(self, error: BaseException | None) -> Fault | None:
        """One of shoal's errors that is propagating, or that was caught with no call made since."""
        if self._last_raised and self._last_raised[0] == self._node.engine.ops_started():
            return self._last_raised[1]
        return next((Fault.of(found) for found in _errors.with_culprits(error) if not found._overcome), None)

    def _on_link_up(self, peer: Peer) -> None:
        for group in self.groups.all():
            if (leave := group.left.get(group.log.rank)) and peer in group.log.members:
                self._node.send(peer, leave)

    def _on_notice(self, sender: Peer, notice: GroupFault | Leave) -> None:
        group = self.groups.open.get(notice.group)
        if group is None:
            if notice.group not in self.groups.closed:
                self._early[notice.group] = [*self._early.get(notice.group, []), (sender, notice)]
        elif isinstance(notice, Leave):
            group.left[group.log.members.index(sender)] = notice
            self._watchdog.wake()
        elif self._unread(notice) or _may_finish(group.log, notice.finished):
            self._node.loop.spawn(self._fail_after_delivery(group.log, notice))
        else:
            group.disagreed |= notice.fault.kind == "Mismatch"
            _fail(group.log, notice.fault)

    def _unread(self, notice: GroupFault) -> bool:
        """Whether this process has yet to read a dead member's link to its end."""
        return any(peer.id in notice.dead for peer in self._node.peers.linked())

    async def _fail_after_delivery(self, log: OpLog, notice: GroupFault) -> None:
        """News of a fault can overtake data whose send has returned, or whose collective has finished elsewhere."""
        for _ in range(round(_MAX_SETTLE_S / _SETTLE_S)):
            if not self._unread(notice):
                break
            await asyncio.sleep(_SETTLE_S)
        while _may_finish(log, notice.finished):
            await asyncio.sleep(_SETTLE_S)
        _fail(log, notice.fault)

    async def _investigate(self, group: TrackedGroup, op: OpRecord, other: int, send_id: int) -> None:
        try:
            self.notices.fail(group.log, await mismatch.investigate(self.surveyor, group, op, other, send_id))
        finally:
            group.investigating = False

    def _on_departure(self, peer: Peer) -> None:
        assert peer.departure is not None
        self._watchdog.wake()
        for group in list(self.groups.open.values()):
            _read_goodbye(group, peer)
            if not peer.departure.orderly and peer in group.log.members and not group.log.fault:
                self._node.loop.spawn(self._fail_once_idle(group))

    async def _fail_once_idle(self, group: TrackedGroup) -> None:
        """The dead rank may have done its part in the present collective: let that finish if it can."""
        for _ in range(round(_MAX_SETTLE_S / _SETTLE_S)):
            await asyncio.sleep(_SETTLE_S)
            if all(op.idle_s > 0 for op in group.log.pending()[:1]):
                break
        while _may_finish(group.log):
            await asyncio.sleep(_SETTLE_S)
        if group.log.id in self.groups.open:
            self._fail_if_crashed(group)

    def _fail_if_crashed(self, group: TrackedGroup) -> None:
        if fault := losses.find_crash(group, self._node.liveness):
            self.notices.fail(group.log, fault)

    def write_trace(self, job: int, verdict: Fault | None = None) -> None:
        """`verdict` is for a watched job, whose groups do not fail."""
        if job not in self._traced_jobs:
            self._traced_jobs.add(job)
            report = self.reporter.report(msgspec.structs.replace(trace.QUERY, members=True))
            trace.append_to_job_file(job, report, self._error_of(job) or verdict)

    def _error_of(self, job: int) -> Fault | None:
        """Why this rank fails: one of shoal's errors, or an exception of its own, which has no kind."""
        groups = [group for group in reversed(self.groups.all()) if group.log.job == job]
        for group in groups:
            if (leave := group.left.get(group.log.rank)) and (leave.cause or leave.exception):
                rank = group.log.ranks[group.log.rank]
                return leave.cause or Fault("", [rank], f"rank {rank} raised {leave.exception}")
        if self._last_raised:
            return self._last_raised[1]
        return next((group.log.fault for group in groups if group.log.fault), None)


def _fail(log: OpLog, fault: Fault) -> None:
    if not log.fault:
        log.fail(losses.add_own_call(log, fault))


def _may_finish(log: OpLog, last_number: float = math.inf) -> bool:
    """Whether a collective up to this number is running, and has a chance without the members that are gone."""
    if log.counts()[1] >= last_number:
        return False
    return any(op.may_finish and op.idle_s < _MAX_IDLE_S for op in log.pending())


def _read_goodbye(group: TrackedGroup, peer: Peer) -> None:
    """A peer's goodbye repeats its `Leave` notices, for members that it had no link to."""
    if peer.departure and (note := peer.departure.notes.get(group.log.id)):
        group.left.setdefault(group.log.members.index(peer), records.convert(note, Leave))
