"""Cuts a job down to what the page draws, in words and in a size that stays readable at any number of ranks.

A rank is named by its place in the overview's list.
"""

import re
from collections import defaultdict
from typing import Any

from shoal import _site
from shoal._diagnosis import costs, health, overview, straggler, timeline
from shoal._diagnosis.overview import Look, Overview

Json = dict[str, Any]

_WAITS = 12
_LINES = 10
_TIMELINE_RANKS = 16
_TIMELINE_CALLS = 256
_TROUBLE = ("frozen", "silent", "gone", "busy")
_FRAME = re.compile(r'  File "(.*?)", line .*?(?=^  File "|\Z)', re.DOTALL | re.MULTILINE)


def of_job(look: Look) -> Json:
    job = look.overview
    ranks, totals, blamed = job["ranks"], job.get("totals"), _blamed(job)
    return {
        "id": job["id"],
        "command": " ".join(job["command"]),
        "health": job["health"],
        "error": job["error"],
        "ended": job.get("ended", False),
        "ranks": [_of_rank(rank, place in blamed) for place, rank in enumerate(ranks)],
        "waits": _waits(ranks),
        "timeline": _timeline(look, blamed),
        "time": _time(totals) if totals and totals["lines"] else None,
    }


def stacks(job: Overview) -> list[Json]:
    """Each distinct stack of a thread, with the ranks that have it."""
    alike = defaultdict(list)
    for place, rank in enumerate(job["ranks"]):
        for thread, stack in rank.get("stacks", {}).items():
            alike[thread, stack].append(place)
    return [
        {
            "thread": thread,
            "frames": _frames(stack),
            "ranks": places,
            "who": health.who([job["ranks"][p] for p in places]),
        }
        for (thread, stack), places in alike.items()
    ]


def _frames(stack: str) -> list[tuple[str, bool]]:
    """Each frame's text, and whether it is the user's own."""
    return [(frame[0], _site.is_users(frame[1])) for frame in _FRAME.finditer(stack)]


def _blamed(job: Overview) -> list[int]:
    """The ranks to look at first."""
    ranks = job["ranks"]
    if job["error"]:
        found = [rank for rank in ranks if rank["rank"] in job["error"]["ranks"]]
    elif job["health"]["state"] in ("stuck", "failed"):
        found = (
            [rank for rank in ranks if rank["state"] in _TROUBLE and rank["detail"] != "has exited"]
            or [rank for rank in ranks if rank["deadlocked"]]
            or [rank for rank in health.awaited_by(ranks, ranks) if not rank["waits_for"]]
        )
    else:
        found = [rank for rank in ranks if job["slowest"] and rank["rank"] == job["slowest"]["rank"]]
    processes = set(map(overview.process_of, found))
    return [place for place, rank in enumerate(ranks) if overview.process_of(rank) in processes]


def _of_rank(rank: Overview, is_blamed: bool) -> Json:
    return {
        **{field: rank[field] for field in ("rank", "host", "pid", "state", "call", "detail")},
        "name": health.name_of(rank),
        "line": costs.short(rank["line"] or ""),
        "since": costs.duration(rank["seconds"]) if (rank["seconds"] or 0) >= 1 else None,
        "blamed": is_blamed,
    }


def _waits(ranks: list[Overview]) -> Json:
    """Ranks that wait at one line for the same ranks share an entry. The longest waits come first."""
    alike = defaultdict(list)
    for place, rank in enumerate(ranks):
        if rank["waits_for"]:
            alike[rank["line"], tuple(rank["waits_for"])].append(place)

    def seconds(places: list[int]) -> float:
        return max(ranks[place]["seconds"] or 0 for place in places)

    shown = []
    for places in sorted(alike.values(), key=lambda places: (-int(seconds(places) // 5), places))[:_WAITS]:
        waiters, first = [ranks[place] for place in places], ranks[places[0]]
        awaited = health.awaited_by([first], ranks)
        states = {rank["state"] for rank in awaited}
        shown.append(
            {
                "place": places[0],
                "who": health.who(waiters),
                "call": first["call"] or "init",
                "line": costs.short(first["line"] or ""),
                "since": costs.duration(seconds(places)) if seconds(places) else "",
                "whom": health.who(awaited) if awaited else f"{len(first['waits_for']):,} more to join",
                "whom_place": ranks.index(awaited[0]) if awaited else None,
                "whom_state": states.pop() if len(states) == 1 else None,
                "in_cycle": first["deadlocked"],
            }
        )
    return {"shown": shown, "more": len(alike) - len(shown)}


def _timeline(look: Look, blamed: list[int]) -> Json:
    """Each call is [start, seconds, seconds of those spent waiting for the last rank, state, label].

    Times count back from the newest. The straggler and the blamed ranks come first, and then an even sample.
    """
    ranks = look.overview["ranks"]
    calls = {place: own for place, rank in enumerate(ranks) if (own := look.calls.get(overview.process_of(rank)))}
    slowest = look.overview["slowest"]
    first = [*(place for place in calls if slowest and ranks[place]["rank"] == slowest["rank"]), *blamed]
    chosen = [place for place in dict.fromkeys(first) if place in calls][: _TIMELINE_RANKS // 2]
    rest = [place for place in calls if place not in chosen]
    count = min(len(rest), _TIMELINE_RANKS - len(chosen))
    chosen += [rest[index * len(rest) // count] for index in range(count)]
    one_clock = len({rank["host"] for rank in ranks}) == 1
    waits = straggler.measure_waits({place: timeline.timings(own) for place, own in calls.items()}, one_clock)
    last_ns = max((call.end_ns for place in chosen for call in calls[place]), default=0)
    labels: dict[tuple[str, str], int] = {}

    def cut(place: int, call: timeline.Call) -> list[Any]:
        waited_s = waits.get((call.group or 0, call.number or 0), {}).get(place, 0)
        seconds = max(waited_s, (call.end_ns - call.start_ns) / 1e9)
        label = labels.setdefault((call.name, costs.short(call.line)), len(labels))
        return [(call.start_ns - last_ns) / 1e9, seconds, waited_s, call.state, label]

    rows = [{"place": p, "calls": [cut(p, call) for call in calls[p][-_TIMELINE_CALLS:]]} for p in sorted(chosen)]
    return {"rows": rows, "labels": list(labels), "of": len(calls)}


def _time(totals: Json) -> Json:
    def shares(figures: Json, whole: float) -> list[float]:
        return [min(1, figures.get(name, 0) / whole) if whole else 0 for name in ("transfer_s", "waiting_s")]

    lines = totals["lines"][:_LINES]
    most = max(line.get("transfer_s", 0) + line.get("waiting_s", 0) for line in lines)
    return {
        "text": costs.shares(totals),
        "shares": shares(totals, totals["seconds"]) if most else None,
        "lines": [{"cells": costs.row(line), "shares": shares(line, most)} for line in lines],
    }
