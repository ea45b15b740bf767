"""Sums a job's reports up for `shoal status`: first as JSON, and from that as text. There is no I/O here."""

import dataclasses
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from shoal import _wording
from shoal._diagnosis import health, straggler, timeline, totals, waits
from shoal._diagnosis.jobs import Job
from shoal._diagnosis.oplog import OpRecord
from shoal._diagnosis.reports import Report, Reports
from shoal._diagnosis.timeline import Call

Overview = dict[str, Any]

_SHOWN_NAMES = 4
_DEADLOCK_S = 3  # reports are not made at one instant, so shorter waits may only seem to form a cycle


class Look(NamedTuple):
    """A job at one moment."""

    overview: Overview
    calls: dict[tuple[object, ...], list[Call]]  # each rank's recent ones, by `process_of`


def process_of(rank: Overview) -> tuple[object, ...]:
    """Containers may share both a host name and a pid."""
    return rank["host"], rank["pid"], rank["rank"]


def summarize(job: Job) -> Overview:
    """docs/status.md lists the fields."""
    return look_at(job).overview


def look_at(job: Job) -> Look:
    reports = sorted(job.reports.values(), key=lambda report: report.rank or 0)
    calls = {report.id: timeline.calls_of(report) for report in reports}
    timings = {r.rank: timeline.timings(calls[r.id], r.time_ns) for r in reports if r.rank is not None}
    faults = [report.fault for report in reports if report.fault]
    head = {
        "id": job.id,
        "command": reports[0].command if reports else [],
        "address": next(iter(job.endpoints), None),
        "slowest": straggler.find(timings, len({report.peer.machine for report in reports}) == 1),
        "error": dataclasses.asdict(faults[0]) if faults else None,
    }
    ranks = summarize_ranks(job)
    return Look(complete(head, ranks.values()), {process_of(ranks[member]): own for member, own in calls.items()})


def complete(head: Overview, ranks: Iterable[Overview]) -> Overview:
    """Adds the ranks, in order, and what follows from them."""
    ordered = sorted(ranks, key=lambda rank: (rank["rank"] is None, rank["rank"], rank["pid"]))
    known = [msgspec.convert(rank["totals"], totals.Totals) for rank in ordered if "totals" in rank]
    overview = {**head, "ranks": ordered, **({"totals": totals.of_job(known)} if known else {})}
    return {**overview, "health": health.judge(overview)}


def summarize_ranks(job: Job) -> dict[str, Overview]:
    """By process."""
    stuck = waits.stuck(job.reports, _DEADLOCK_S, provably=True)
    deadlocked = waits.in_cycles(stuck)
    return {member: _summarize_rank(job, member) | {"deadlocked": member in deadlocked} for member in job.members}


def render(overview: Overview, *, ended: bool = False) -> str:
    ranks = overview["ranks"]
    head = f"job {overview['id']}: {len(ranks)} rank{'s' * (len(ranks) != 1)}"
    head += f", at {overview['address']}" if overview["address"] else ""
    lines = [f"{head}  {textwrap.shorten(shlex.join(overview['command']), 120, placeholder=' ...')}".rstrip()]
    alike: dict[Any, list[Overview]] = {}
    for rank in ranks:
        key = (rank["state"], rank["call"], rank["line"], tuple(rank["waits_for"]), rank["detail"])
        alike.setdefault(key, []).append(rank)
    rows = [("RANK", "HOST", "PID", "STATE", "CALL", "LINE", "WAITS FOR"), *map(_row, alike.values())]
    lines.append(_wording.table([[_wording.printable(cell) for cell in row] for row in rows]))
    lines += [f"  {_who(same)}: {same[0]['detail']}" for same in alike.values() if same[0]["detail"]]
    if awaited := Counter(other for rank in ranks for other in rank["waits_for"] if isinstance(other, int)):
        blocked = {rank["rank"] for rank in ranks if rank["waits_for"]}
        if roots := awaited.keys() - blocked:
            lines.append(f"The job {'waited' if ended else 'now waits'} for {_wording.ranks(roots)}.")
        elif ended:
            lines.append("These ranks waited for each other.")
        else:
            lines.append("These ranks now wait for each other. If that lasts, it is a deadlock.")
    if slowest := overview["slowest"]:
        lines.append(
            "The others wait most for rank {rank}: it came last to {came_last} of {collectives} recent "
            "collectives, which cost each of them {cost_s:.3g} s.".format_map(slowest)
        )
    return _wording.printable("\n".join([*lines, *_stacks(ranks)]), keep="\n")


def _summarize_rank(job: Job, member: str) -> Overview:
    peer, report = job.members[member].peer, job.reports.get(member)
    blank: Overview = {"call": None, "line": None, "seconds": None, "waits_for": [], "detail": None}
    summary = {
        "rank": job.members[member].rank,
        "worker": report.rpc.name if report and report.rpc else None,
        "host": peer.hostname,
        "pid": peer.pid,
        **blank,
        **(_activity(report, job.reports) if report else _absence(job, member)),
    }
    if report and report.totals:
        summary["totals"] = totals.to_json(report.totals)
    return {**summary, "stacks": report.stacks} if report and report.stacks is not None else summary


def _absence(job: Job, member: str) -> Overview:
    for report in job.reports.values():
        if member in report.departed:
            return {"state": "gone", "detail": report.departed[member]}
    silence_s = max((report.silent.get(member, 0) for report in job.reports.values()), default=0)
    if member in job.stopped:
        return {
            "state": "frozen",
            "seconds": silence_s or None,
            "detail": "stopped by a signal or a debugger",
        }
    if silence_s:
        return {"state": "silent", "seconds": silence_s, "detail": "frozen, or cut off from the network"}
    return {"state": "busy", "detail": "does not answer; one of its threads may hold the GIL"}


def _activity(report: Report, reports: Reports) -> Overview:
    if joining := report.joining:
        return {"state": "joining", "line": joining.site, "waits_for": joining.missing}
    fault = next((group.fault for group in report.groups.values() if group.fault), None)
    detail = fault and f"{fault.kind}: {fault.text}".partition("\n")[0]
    if blocked := waits.blocking_waits(report, reports):
        awaited = sorted({rank for wait in blocked for rank in wait.awaited.values()})
        return {
            "state": "waiting",
            **_of_op(blocked[0].op, report),
            "waits_for": awaited,
            "detail": detail,
        }
    if report.rpc and (calls := report.rpc.pending):
        oldest = min(calls, key=lambda call: call.start_ns)
        return {
            "state": "calling",
            "call": oldest.name,
            "line": oldest.site,
            "seconds": (report.time_ns - oldest.start_ns) / 1e9,
            "waits_for": sorted({call.peer for call in calls}),
        }
    state = {"state": "failed" if fault else "running", "detail": detail}
    if report.pending:
        return {**state, **_of_op(report.pending[0], report, "started ")}
    if report.history:
        last = report.history[-1]
        return {**state, **_of_op(last, report, "" if last.failed else "after ")}
    return state


def _of_op(op: OpRecord, report: Report, prefix: str = "") -> Overview:
    group = "" if op.group_name == "world" else f' of group "{op.group_name}"'
    seconds = max(0, report.time_ns - (op.end_ns or op.start_ns)) / 1e9
    return {"call": f"{prefix}{op.describe()}{group}", "line": op.site, "seconds": seconds}


def _row(ranks: list[Overview]) -> list[str]:
    first = ranks[0]
    seconds = max(rank["seconds"] or 0 for rank in ranks)
    numbers = [other for other in first["waits_for"] if isinstance(other, int)]
    return [
        _who(ranks).removeprefix("ranks ").removeprefix("rank "),
        _some(list(dict.fromkeys(rank["host"] for rank in ranks))),
        _some([str(rank["pid"]) for rank in ranks]),
        f"{first['state']} {seconds:.0f} s" if seconds >= 1 else first["state"],
        first["call"] or "",
        first["line"] or "",
        _wording.ranks(numbers) if numbers else _some(first["waits_for"]),
    ]


def _who(ranks: list[Overview]) -> str:
    if any(rank["rank"] is None for rank in ranks):
        return _some([rank["worker"] or f"pid {rank['pid']}" for rank in ranks])
    workers = [rank["worker"] for rank in ranks if rank["worker"]]
    return _wording.ranks(rank["rank"] for rank in ranks) + (f" ({_some(workers)})" if workers else "")


def _some(names: list[str]) -> str:
    more = len(names) - _SHOWN_NAMES
    return ",".join(names[:_SHOWN_NAMES]) + (f",+{more}" if more > 0 else "")


def _stacks(ranks: list[Overview]) -> list[str]:
    alike: dict[tuple[str, str], list[Overview]] = {}
    for rank in ranks:
        for thread, stack in rank.get("stacks", {}).items():
            alike.setdefault((thread, stack), []).append(rank)
    return [f"\n{_who(same)}, thread {thread!r}:\n{stack.rstrip()}" for (thread, stack), same in alike.items()]
