"""Calls, bytes and time for each of the user's lines. A figure that a backend cannot tell is None, and absent in JSON.

The engine keeps its own totals (csrc/engine/totals.h). RPC and watched groups add theirs to a `Tally`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from shoal._signature import Signature

MAX_LINES = 256
OTHER_LINES = "other lines"
FIGURES = ("calls", "bytes", "waiting_s", "transfer_s")


class LineTotals(msgspec.Struct, omit_defaults=True, gc=False):
    line: str  # see shoal._site
    call: str  # such as "all_reduce", or "rpc" and a function's name
    calls: int
    bytes: int | None = None
    waiting_s: float | None = None  # with a thread blocked for a peer that had not arrived, or for an RPC's reply
    transfer_s: float | None = None  # from the last peer's arrival to the end

    @property
    def seconds(self) -> float:
        return (self.waiting_s or 0) + (self.transfer_s or 0)


class RpcTotals(LineTotals):
    """A caller cannot tell an RPC's transfer from the time that the callee takes.

    Threads add to it without a lock, so no `+=` may have a call in it, at which another thread could run.
    """

    bytes: int
    waiting_s: float


class Totals(msgspec.Struct):
    """Of one process."""

    seconds: float  # since its first group, or RPC, was ready
    lines: list[LineTotals]  # the costliest first


class _Table(dict[tuple[str, str], Any]):
    """By site and name. Makes an entry on first use, and shares one once it is full."""

    def __init__(self, make: Callable[[str, str], LineTotals]) -> None:
        self._make = make

    def __missing__(self, key: tuple[str, str]) -> Any:
        key = key if len(self) < MAX_LINES else (OTHER_LINES, "")
        return self.setdefault(key, self._make(*key))


class Tally:
    """Any thread may add to it."""

    def __init__(self) -> None:
        self.rpcs: dict[tuple[str, str], RpcTotals] = _Table(
            lambda site, function: RpcTotals(site, function and f"rpc {function}", 0, 0, 0.0)
        )
        self._ops: dict[tuple[str, str], LineTotals] = _Table(lambda site, kind: LineTotals(site, kind, 0))

    def add(self, site: str, signature: Signature, calls: int = 1) -> None:
        """Counts a collective, a send or a recv. For several, the signature has their elements together."""
        _add(self._ops[site, signature.kind], LineTotals("", "", calls, signature.nbytes))

    def add_waiting(self, site: str, kind: str, seconds: float) -> None:
        """For a backend that cannot tell a wait for a peer from the transfer that follows."""
        _add(self._ops[site, kind], LineTotals("", "", 0, waiting_s=seconds))

    def add_unseen(self, calls: int) -> None:
        """Counts calls of which nothing else is known."""
        self._ops[OTHER_LINES, ""].calls += calls

    def lines(self) -> list[LineTotals]:
        return [line for table in (self.rpcs, self._ops) for line in list(table.values()) if line.calls]


def merge(lines: Iterable[LineTotals]) -> list[LineTotals]:
    """One entry for each line and call, the costliest first. Those past `MAX_LINES` are summed into one."""
    merged: dict[tuple[str, str], LineTotals] = {}
    for line in lines:
        key = (line.line or OTHER_LINES, line.call)
        _add(merged.setdefault(key, LineTotals(*key, 0)), line)
    others = [merged.pop((OTHER_LINES, ""))] if (OTHER_LINES, "") in merged else []
    ordered = sorted(merged.values(), key=lambda line: (-line.seconds, -(line.bytes or 0), -line.calls, line.line))
    others += ordered[MAX_LINES:]
    return ordered[:MAX_LINES] + ([total(others)] if others else [])


def total(lines: Iterable[LineTotals]) -> LineTotals:
    whole = LineTotals(OTHER_LINES, "", 0)
    for line in lines:
        _add(whole, line)
    return whole


def to_json(totals: Totals) -> dict[str, Any]:
    whole = msgspec.to_builtins(total(totals.lines))
    figures = {name: whole[name] for name in FIGURES if name in whole}
    return {"seconds": totals.seconds, **figures, "lines": msgspec.to_builtins(totals.lines)}


def of_job(ranks: Sequence[Totals]) -> dict[str, Any]:
    """The sums over the ranks, as JSON. The whole, and each line, says how many ranks it covers."""
    summed = to_json(Totals(sum(rank.seconds for rank in ranks), merge(x for rank in ranks for x in rank.lines)))
    keys = [{(line.line, line.call) for line in rank.lines} for rank in ranks]
    for line in summed["lines"]:
        key = line["line"], line["call"]
        line["ranks"] = len(ranks) if key[0] == OTHER_LINES else sum(key in known for known in keys)
    return {"ranks": len(ranks), **summed}


def _add(whole: LineTotals, part: LineTotals) -> None:
    for name in FIGURES:
        if (figure := getattr(part, name)) is not None:
            setattr(whole, name, (getattr(whole, name) or 0) + figure)
