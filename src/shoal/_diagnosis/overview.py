"""Sums a job's reports up for `shoal status`: first as JSON, and from that as text. There is no I/O here."""

import shlex
import textwrap
from collections import Counter
from typing import Any

from shoal import _wording
from shoal._diagnosis import waits
from shoal._diagnosis.jobs import Job
from shoal._diagnosis.reports import Call, Report, describe
from shoal._diagnosis.waits import Reports

Overview = dict[str, Any]

_SHOWN_NAMES = 4


def summarize(job: Job) -> Overview:
    """docs/status.md lists the fields."""
    ranks = [_summarize_rank(job, member) for member in job.members]
    ranks.sort(key=lambda rank: (rank["rank"] is None, rank["rank"], rank["pid"]))
    first = min(job.reports.values(), key=lambda report: report["rank"] or 0, default=None)
    return {
        "id": job.id,
        "command": first["command"] if first else [],
        "address": next(iter(job.endpoints), None),
        "ranks": ranks,
        "slowest": find_slowest(job.reports),
    }


def find_slowest(reports: Reports) -> dict[str, Any] | None:
    """The rank that has cost the others most time in recent collectives.

    Ranks leave a collective together, so the one that spent least time in it came last, by any clock.
    """
    spent: dict[tuple[str, int], dict[int, float]] = {}
    for report in reports.values():
        for call in report.get("history", ()):
            if call["type"] == "collective" and call["end_ns"] and not call["failed"]:
                seconds = (call["end_ns"] - call["start_ns"]) / 1e9
                spent.setdefault((call["channel"], call["number"]), {})[report["rank"]] = seconds
    widest: dict[str, int] = {}
    for (channel, _), times in spent.items():
        widest[channel] = max(widest.get(channel, 2), len(times))
    whole = [times for (channel, _), times in spent.items() if len(times) == widest[channel]]
    cost_s: dict[int, float] = {}
    came_last: Counter[int] = Counter()
    for times in whole:
        last = min(times, key=times.__getitem__)
        came_last[last] += 1
        cost_s[last] = cost_s.get(last, 0) + sum(t - times[last] for t in times.values()) / (len(times) - 1)
    if not cost_s:
        return None
    rank = max(cost_s, key=cost_s.__getitem__)
    return {"rank": rank, "came_last": came_last[rank], "collectives": len(whole), "cost_s": cost_s[rank]}


def render(overview: Overview) -> str:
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
            lines.append(f"The job now waits for {_wording.ranks(roots)}.")
        else:
            lines.append("These ranks now wait for each other. If that lasts, it is a deadlock.")
    if slowest := overview["slowest"]:
        lines.append(
            "The others wait most for rank {rank}: it came last to {came_last} of {collectives} recent "
            "collectives, which cost each of them {cost_s:.3g} s.".format_map(slowest)
        )
    return _wording.printable("\n".join([*lines, *_stacks(ranks)]), keep="\n")


def _summarize_rank(job: Job, member: str) -> Overview:
    card, report = job.members[member]["card"], job.reports.get(member)
    blank: Overview = {"call": None, "line": None, "seconds": None, "waits_for": [], "detail": None}
    summary = {
        "rank": job.members[member]["rank"],
        "worker": report["parts"].get("rpc", {}).get("name") if report else None,
        "host": card["hostname"],
        "pid": card["pid"],
        **blank,
        **(_activity(report, job.reports) if report else _absence(job, member)),
    }
    return {**summary, "stacks": report["stacks"]} if report and "stacks" in report else summary


def _absence(job: Job, member: str) -> Overview:
    for report in job.reports.values():
        if member in report["departed"]:
            return {"state": "gone", "detail": report["departed"][member]}
    silence_s = max((report["silent"].get(member, 0) for report in job.reports.values()), default=0)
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
    if joining := report["parts"].get("join"):
        return {"state": "joining", "line": joining["site"], "waits_for": joining["missing"]}
    fault = next((group["fault"] for group in report["groups"].values() if group["fault"]), None)
    detail = fault and fault.partition("\n")[0]
    if blocked := waits.blocking_waits(report, reports):
        awaited = sorted({rank for wait in blocked for rank in wait.awaited.values()})
        return {
            "state": "waiting",
            **_of_call(blocked[0].call, report),
            "waits_for": awaited,
            "detail": detail,
        }
    if calls := report["parts"].get("rpc", {}).get("pending"):
        oldest = min(calls, key=lambda call: call["start_ns"])
        return {
            "state": "calling",
            "call": oldest["name"],
            "line": oldest["site"],
            "seconds": (report["time_ns"] - oldest["start_ns"]) / 1e9,
            "waits_for": sorted({call["peer"] for call in calls}),
        }
    state = {"state": "failed" if fault else "running", "detail": detail}
    if report["pending"]:
        return {**state, **_of_call(report["pending"][0], report, "started ")}
    if report.get("history"):
        return {**state, **_of_call(report["history"][-1], report, "after ")}
    return state


def _of_call(call: Call, report: Report, prefix: str = "") -> Overview:
    group = "" if call["group"] == "world" else f' of group "{call["group"]}"'
    seconds = max(0, report["time_ns"] - (call["end_ns"] or call["start_ns"])) / 1e9
    return {"call": f"{prefix}{describe(call)}{group}", "line": call["site"], "seconds": seconds}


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
