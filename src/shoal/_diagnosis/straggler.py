"""Finds the rank that the others keep waiting for, if the evidence is enough. docs/status.md states the rule."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

RECENT_S = 600
_LATE_S = 0.001
_LEAST_DELAYS = 5
_LEAST_SHARE = 0.05

Who = TypeVar("Who", bound=Hashable)
Key = tuple[int, int]  # a collective's group and number
Waits = dict[Key, dict[Who, float]]


class Timing(NamedTuple):
    """A collective that has succeeded on one rank."""

    group: int
    number: int
    start_ns: int
    end_ns: int  # equal to `start_ns` if the backend does not record the end


def measure_waits(timings: Mapping[Who, Sequence[Timing]], one_clock: bool) -> Waits[Who]:
    """How long each rank waited for the last one. Only collectives that all have finished count.

    With one clock, the starts tell. Otherwise the ends are needed: ranks leave a collective together, so the one that
    spent least time in it came last.
    """
    collectives: dict[Key, dict[Who, Timing]] = defaultdict(dict)
    for who, own in timings.items():
        for timing in own:
            collectives[timing.group, timing.number][who] = timing
    sizes: dict[int, int] = {}
    for (group, _), parts in collectives.items():
        sizes[group] = max(sizes.get(group, 2), len(parts))
    waits = {}
    for key, parts in collectives.items():
        if len(parts) == sizes[key[0]] and (one_clock or all(part.end_ns != part.start_ns for part in parts.values())):
            arrivals = {who: part.start_ns - (0 if one_clock else part.end_ns) for who, part in parts.items()}
            last = max(arrivals.values())
            waits[key] = {who: (last - arrival) / 1e9 for who, arrival in arrivals.items()}
    return waits


def find(timings: Mapping[int, Sequence[Timing]], one_clock: bool) -> dict[str, Any] | None:
    """Takes each rank's recent collectives, oldest first. Returns the `slowest` of `shoal status --json`."""
    waits = measure_waits(timings, one_clock)
    last = {key: min(each, key=each.__getitem__) for key, each in waits.items() if _cost(each) >= _LATE_S}
    delays: dict[int, dict[Key, float]] = defaultdict(dict)  # what each one cost each of the others
    waited: Counter[int] = Counter()
    for key, seconds in _join_overlaps(timings, waits).items():
        waited.update(seconds)
        if key in last and _cost(seconds) >= _LATE_S:
            delays[last[key]][key] = _cost(seconds)
    if not delays:
        return None
    # A rank that is late to one group because it has waited in another is not the cause.
    rank = max(delays, key=lambda rank: sum(delays[rank].values()) - waited[rank])
    late, own = delays[rank], [timing for timing in timings[rank] if timing[:2] in waits]
    cost_s, worst_s = sum(late.values()), max(late.values())
    span_s = (own[-1].end_ns - own[0].start_ns) / 1e9
    if (
        len(late) < _LEAST_DELAYS
        or cost_s - worst_s < max(_LEAST_SHARE * (span_s - worst_s), 2 * waited[rank])
        or not any(last.get(timing[:2]) == rank for timing in own[len(own) * 2 // 3 :])
    ):
        return None
    return {"rank": rank, "came_last": list(last.values()).count(rank), "collectives": len(own), "cost_s": cost_s}


def _cost(seconds: Mapping[int, float]) -> float:
    return sum(seconds.values()) / (len(seconds) - 1)


def _join_overlaps(timings: Mapping[int, Sequence[Timing]], waits: Waits[int]) -> Waits[int]:
    """Async calls such as DDP's buckets all wait out the same delay, so it counts once, against the first of them."""
    joined = {key: dict.fromkeys(seconds, 0.0) for key, seconds in waits.items()}
    for rank, own in timings.items():
        until_ns = 0
        for timing in own:
            if timing[:2] in waits:
                if timing.start_ns >= until_ns:
                    first, until_ns = joined[timing[:2]], timing.start_ns
                more_ns = max(0, timing.start_ns + round(waits[timing[:2]][rank] * 1e9) - until_ns)
                first[rank] += more_ns / 1e9
                until_ns += more_ns
    return joined
