"""Who waits for whom, worked out from reports. Processes are named by their id. There is no I/O here."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shoal._diagnosis.oplog import OpRecord
from shoal._diagnosis.reports import Report, Reports


class Wait(NamedTuple):
    op: OpRecord
    awaited: dict[str, int]  # the ranks that have yet to do their part: id to global rank
    any_will_do: bool


def wait_of(op: OpRecord, report: Report, reports: Reports) -> Wait:
    """A rank with no report counts as not having done its part."""
    group = report.groups[op.group]
    answered = [member for member in group.members if member in reports]
    if op.number is not None:
        theirs = {member: reports[member].groups.get(op.group) for member in answered}
        entered = {member for member, their in theirs.items() if their and their.started >= op.number}
        entered -= {member for member in entered if _is_queued_on_gpu(op, reports[member])}
        return Wait(op, {member: rank for member, rank in group.members.items() if member not in entered}, False)
    if op.peer is None:
        others = {m: rank for m, rank in group.members.items() if m not in (report.id, *group.left)}
    else:
        others = {member: rank for member, rank in group.members.items() if rank == op.peer}

    def matches(other: OpRecord) -> bool:
        opposite = {other.signature.kind, op.signature.kind} == {"send", "recv"}
        same_tag = (other.group, other.tag) == (op.group, op.tag)
        is_spent = 0 < other.ordinal < op.ordinal and not other.waiters  # gloo shows its end only to `wait`
        return opposite and same_tag and not is_spent and other.peer in (None, group.members[report.id])

    if any(matches(other) for member in answered if member in others for other in reports[member].pending):
        return Wait(op, {}, False)  # both sides are there, and wait for the link
    return Wait(op, others, op.peer is None)


def _is_queued_on_gpu(op: OpRecord, report: Report) -> bool:
    """Whether this rank has issued the collective, but its GPU is still in an earlier one of another group."""
    own = same_collective(op, report) if op.foreign else None
    if own is None or own.begun is not False:
        return False
    return any(other.begun and other.group != op.group and other.id < own.id for other in report.pending)


def same_collective(op: OpRecord, report: Report) -> OpRecord | None:
    """If it is pending on that rank too."""
    return next((own for own in report.pending if op.number and (own.group, own.number) == (op.group, op.number)), None)


def blocking_waits(report: Report, reports: Reports, idle_s: float = 0) -> list[Wait]:
    """The calls that a thread has been blocked in, with nothing moving, for at least so long."""
    ops = [op for op in report.pending if op.waiters and op.idle_s >= idle_s]
    return [wait_of(op, report, reports) for op in ops]


def free_agents(report: Report, idle_s: float = 0) -> list[str]:
    """What could yet make a missing call on this rank, apart from callbacks."""
    stalled = [op for op in report.pending if op.idle_s >= idle_s]
    blocked = {thread for op in stalled for thread in op.waiters if thread not in op.timed_waiters}
    free = [f"thread {name!r}" for thread, name in report.threads.items() if thread not in blocked]
    return [*free, *report.free_agents, *(["an RPC agent"] if report.rpc else [])]


def stuck(reports: Reports, idle_s: float, *, provably: bool) -> dict[str, list[Wait]]:
    """The ranks whose waits cannot end, each with its waits.

    Without `provably`, only the blocked threads count. With it, a rank is not stuck if it has a free agent, or an op
    that can end and then run a callback.
    """
    suspects = {
        member: waits
        for member, report in reports.items()
        if (waits := blocking_waits(report, reports, idle_s)) and not (provably and free_agents(report, idle_s))
    }
    ways_out = {member: list(waits) for member, waits in suspects.items()}
    for member in suspects if provably else ():
        ways_out[member] += [wait_of(op, reports[member], reports) for op in reports[member].pending if op.has_future]

    def can_end(wait: Wait) -> bool:
        helpers = [member not in suspects for member in wait.awaited]
        return any(helpers) if wait.any_will_do else all(helpers)

    while freed := [member for member in suspects if any(map(can_end, ways_out[member]))]:
        for member in freed:
            del suspects[member]
    return suspects


def reachable(starts: Iterable[str], waits: Mapping[str, list[Wait]]) -> set[str]:
    found, todo = set(), list(starts)
    while todo:
        if (member := todo.pop()) not in found:
            found.add(member)
            todo += [other for wait in waits.get(member, []) for other in wait.awaited]
    return found


def connected_to(member: str, waits: Mapping[str, list[Wait]]) -> dict[str, list[Wait]]:
    """The ranks that this one waits for, and all that wait for those. So each distinct cycle is reported by itself."""
    found = reachable([member], waits) & waits.keys()
    while more := {
        other for other in waits.keys() - found if any(wait.awaited.keys() & found for wait in waits[other])
    }:
        found |= more
    return {other: waits[other] for other in found}


def in_cycles(waits: Mapping[str, list[Wait]]) -> set[str]:
    """Leaves out the ranks that only wait for a cycle, and that no rank in it waits for."""
    members = set(waits)
    while True:
        awaited = {other for member in members for wait in waits[member] for other in wait.awaited} & members
        if awaited == members:
            return members or set(waits)
        members = awaited
