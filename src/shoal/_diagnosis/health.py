"""Says in one sentence whether a job is healthy, and if not, why. It reads the JSON of `shoal status`."""

from collections.abc import Sequence
from typing import Any

from shoal import _wording
from shoal._diagnosis import costs

Json = dict[str, Any]

STATES = ("healthy", "starting", "slow", "stuck", "failed", "ended")
_LONG_WAIT_S = 10
_SHOWN_NAMES = 4
_MAX_LIST = 60
_ABSENT = {"frozen": "frozen", "silent": "frozen or cut off"}


def judge(job: Json) -> Json:
    state, text = _find_trouble(job) or _describe_health(job)
    return {"state": state, "text": text}


def who(ranks: Sequence[Json]) -> str:
    """Such as "ranks 0-2", and short however many they are."""
    if all(rank["rank"] is not None and not rank["worker"] for rank in ranks):
        text = _wording.ranks(rank["rank"] for rank in ranks)
        return text if len(text) <= _MAX_LIST else f"{len(ranks):,} ranks"
    names = list(map(name_of, ranks))
    more = len(names) - _SHOWN_NAMES
    return ", ".join(names[:_SHOWN_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def name_of(rank: Json) -> str:
    return rank["worker"] or (f"pid {rank['pid']}" if rank["rank"] is None else f"rank {rank['rank']}")


def awaited_by(waiters: Sequence[Json], ranks: Sequence[Json]) -> list[Json]:
    names = {name for rank in waiters for name in rank["waits_for"]}
    return [rank for rank in ranks if rank["rank"] in names or rank["worker"] in names]


def _find_trouble(job: Json) -> tuple[str, str] | None:
    ranks = job["ranks"]
    if error := job["error"]:
        return "failed", f"The job has failed: {error['text'].partition(chr(10))[0].rstrip('.:')}."
    if failed := [rank for rank in ranks if rank["state"] == "failed"]:
        return "failed", f"The job has failed: a call on {who(failed)} ended with an error{_at(failed)}."
    if crashed := [rank for rank in ranks if rank["state"] == "gone" and rank["detail"] != "has exited"]:
        return "failed", f"The job has lost {who(crashed[:1])}, which {crashed[0]['detail'].partition(chr(10))[0]}."
    for state, words in _ABSENT.items():
        if absent := [rank for rank in ranks if rank["state"] == state]:
            return "stuck", f"The job is stuck: {who(absent)} {'is' if len(absent) == 1 else 'are'} {words}."
    if cycle := [rank for rank in ranks if rank["deadlocked"]]:
        return "stuck", f"The job is deadlocked: {who(cycle)} wait for each other{_at(cycle)}."
    if joining := [rank for rank in ranks if rank["state"] == "joining"]:
        missing = [number for rank in joining for number in rank["waits_for"]]
        return (
            "starting",
            f"The job is starting: it waits for {_wording.ranks(missing) if missing else 'its ranks'} to join.",
        )
    blocked = [rank for rank in ranks if rank["state"] in ("waiting", "calling")]
    if long := [rank for rank in blocked if (rank["seconds"] or 0) >= _LONG_WAIT_S]:
        least = costs.duration(round(min(rank["seconds"] for rank in long)))
        waited = f"{who(long)} {'has' if len(long) == 1 else 'have'} waited {least}"
        awaited = awaited_by(long, ranks)
        if roots := [rank for rank in awaited if not rank["waits_for"]] or awaited:
            return "stuck", f"The job is held up: {waited} for {who(roots)}{_at(long)}."
        return "stuck", f"The job is held up: {waited}{_at(long)}, although every rank has made the call."
    if busy := [rank for rank in ranks if rank["state"] == "busy"]:
        return "slow", f"The job may be held up: {who(busy)} did not answer, perhaps because a thread holds the GIL."
    if slowest := job["slowest"]:
        return "slow", f"The job is slowed by {costs.straggler(slowest)}."
    return None


def _describe_health(job: Json) -> tuple[str, str]:
    if (count := sum(rank["state"] != "gone" for rank in job["ranks"])) == 1:
        return "healthy", "The job is healthy: its one rank is not stuck."
    return "healthy", f"The job is healthy: none of its {count:,} ranks is stuck or holds the others up."


def _at(ranks: Sequence[Json]) -> str:
    lines = list(dict.fromkeys(costs.short(rank["line"]) for rank in ranks if rank["line"]))
    more = f" and {len(lines) - 2} more lines" if len(lines) > 3 else ""
    return f" at {(', ' if more else ' and ').join(lines[: 2 if more else 3])}{more}" if lines else ""
