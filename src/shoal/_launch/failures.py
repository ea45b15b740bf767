"""Finds the first cause among the failures of an attempt, and writes the summary."""

import signal
import time
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from shoal import _wording
from shoal._net.records import Message

# A killed process closes its links before its parent hears of the death, so a peer's exit can be seen first.
_SUDDEN_DEATH_HEAD_START_S = 0.1
_SUDDEN_DEATHS = {128 + number for number in (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS)}
_SIDES_SHOWN = 4


class Failure(Message):
    what: str  # for a rank, a predicate such as "raised ValueError"; for a launcher, a whole sentence
    code: int = 1
    at: float = msgspec.field(default_factory=time.monotonic)
    rank: int | None = None  # None for what happened to a launcher
    where: str = ""
    message: str = ""
    detail: str = ""  # the traceback
    stack: str = ""  # where it was, if it raised a Mismatch or a Deadlock
    odd: bool = False  # that error blames this rank
    consequence: bool = False  # the rank only noticed that a peer was gone
    late: bool = False  # the rank had been told to stop
    signal: int = 0  # for a launcher that was signalled: what every rank of the job is to get


class Outcome(Message):
    code: int = 0
    summary: str = ""
    grows: bool = False  # the attempt ended only to let another host in


def first_cause(failures: Sequence[Failure]) -> Failure:
    def order(failure: Failure) -> tuple[bool, bool, float]:
        head_start = _SUDDEN_DEATH_HEAD_START_S if failure.code in _SUDDEN_DEATHS else 0
        return failure.late, failure.consequence, failure.at - head_start

    return min(failures, key=order)


def summarize(failures: Sequence[Failure]) -> Outcome:
    """The first cause in full and last, after one line for each other way in which ranks failed."""
    if not failures:
        return Outcome()
    cause = first_cause(failures)
    sides = _sides(failures) if cause.stack else []
    cause = sides[0][0] if sides else cause
    others = [failure for failure in failures if failure is not cause and failure.rank is not None]
    if len(sides) > 1:
        others = [failure for failure in others if not any(failure in side for side in sides)]
        closing = in_full(cause) + "".join(map(_other_side, sides[1:]))
    elif cause.rank is not None:
        closing = in_full(cause, " first" if others else "")
    else:
        closing = f"shoal: {cause.what}\n"
        # Show one traceback: preferably an error raised while stopping, or else where Ctrl-C interrupted a rank.
        if traced := [failure for failure in others if failure.detail and not failure.consequence]:
            shown = min(traced, key=lambda failure: (failure.code == 128 + signal.SIGINT, failure.rank))
            others.remove(shown)
            closing = in_full(shown) + closing
    return Outcome(cause.code, _in_brief(others, cause) + closing, grows=cause.code == 0)


def _sides(failures: Sequence[Failure]) -> list[list[Failure]]:
    """The ranks that raised a Mismatch or a Deadlock, by where they were. The odd ones come first."""
    sides = defaultdict(list)
    for failure in sorted(failures, key=lambda failure: (not failure.odd, failure.rank or 0)):
        if failure.stack:
            sides[failure.odd, failure.stack].append(failure)
    return list(sides.values())[:_SIDES_SHOWN]


def _other_side(side: Sequence[Failure]) -> str:
    ranks = _wording.ranks(failure.rank or 0 for failure in side)
    return f"shoal: {ranks} {side[0].what} too, at:\n{side[0].stack}"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def in_full(failure: Failure, order: str = "") -> str:
    detail = failure.detail.rstrip("\n")
    heading = f"shoal: rank {failure.rank} ({failure.where}) failed{order}: it {failure.what}\n"
    return heading + (detail and f"{detail}\n")


def _in_brief(failures: Sequence[Failure], cause: Failure) -> str:
    alike = defaultdict(list)
    for failure in failures:
        is_new = not failure.consequence and failure.message not in ("", cause.message)
        if failure.rank is not None:
            alike[f"{failure.what}: {failure.message}" if is_new else failure.what].append(failure.rank)
    lines = []
    for what, ranks in sorted(alike.items(), key=lambda item: min(item[1])):
        verb = what.replace("was ", "were ", 1) if len(ranks) > 1 and what.startswith("was ") else what
        lines.append(f"shoal: later, {_wording.ranks(ranks)} {verb}\n")
    return "".join(lines)
