"""Who waits for whom, worked out from reports. Ranks are named by their node's id. There is no I/O here."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shoal._diagnosis.reports import Call, Report

Reports = Mapping[str, Report]


class Wait(NamedTuple):
    call: Call
    awaited: dict[str, int]  # the ranks that have yet to do their part: id to global rank
    any_will_do: bool


def wait_of(call: Call, report: Report, reports: Reports) -> Wait:
    """A rank with no report counts as not having done its part."""
    own_group = report["groups"].get(call["channel"], {})
    members = own_group.get("members", {})
    if call["type"] == "collective":

        def has_entered(member: str) -> bool:
            group = reports.get(member, {}).get("groups", {}).get(call["channel"], {})
            return group.get("started", 0) >= call["number"]

        return Wait(call, {member: rank for member, rank in members.items() if not has_entered(member)}, False)
    if call["peer"] is None:
        others = {m: rank for m, rank in members.items() if m not in (report["id"], *own_group["left"])}
    else:
        others = {member: rank for member, rank in members.items() if rank == call["peer"]}

    def answers(other: Call) -> bool:
        same_line = (other["channel"], other["tag"]) == (call["channel"], call["tag"])
        opposite = {other["type"], call["type"]} == {"send", "recv"}
        return same_line and opposite and other["peer"] in (None, members[report["id"]])

    if any(answers(other) for member in others for other in reports.get(member, {}).get("pending", ())):
        return Wait(call, {}, False)  # both sides are there, and wait for the link
    return Wait(call, others, call["peer"] is None)


def blocking_waits(report: Report, reports: Reports, idle_s: float = 0) -> list[Wait]:
    """The calls that a thread has been blocked in, with nothing moving, for at least so long."""
    calls = [call for call in report["pending"] if call["waiters"] and call["idle_s"] >= idle_s]
    return [wait_of(call, report, reports) for call in calls]


def free_threads(report: Report, idle_s: float = 0) -> list[str]:
    """What could yet make a missing call: RPC, and threads that have used a group and are not blocked."""
    blocked = {thread for call in report["pending"] if call["idle_s"] >= idle_s for thread in call["waiters"]}
    free = [f"thread {name!r}" for thread, name in report["threads"].items() if thread not in blocked]
    return [*free, "an RPC agent"] if "rpc" in report["parts"] else free


def stuck(reports: Reports, idle_s: float, *, provably: bool) -> dict[str, list[Wait]]:
    """The ranks whose waits cannot end, each with its waits.

    Without `provably`, threads that are not blocked are taken never to help.
    """
    suspects = {
        member: waits
        for member, report in reports.items()
        if (waits := blocking_waits(report, reports, idle_s)) and not (provably and free_threads(report, idle_s))
    }

    def can_end(wait: Wait) -> bool:
        helpers = [member not in suspects for member in wait.awaited]
        return any(helpers) if wait.any_will_do else all(helpers)

    while freed := [member for member, waits in suspects.items() if any(map(can_end, waits))]:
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


def around(member: str, waits: Mapping[str, list[Wait]]) -> dict[str, list[Wait]]:
    """The ranks that this one waits for, and all that wait for those: another knot is another event."""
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
