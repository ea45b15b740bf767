"""A rank's recent calls, of groups and of RPC alike, as traces and the page show them."""

from collections.abc import Iterable
from typing import Literal

import msgspec

from shoal._diagnosis.reports import Report
from shoal._diagnosis.straggler import RECENT_S, Timing

State = Literal["done", "pending", "failed"]


class Call(msgspec.Struct, gc=False):
    name: str
    line: str
    track: str  # "RPC", or "group" and its name
    state: State
    start_ns: int
    end_ns: int  # of a pending call: when it was seen
    peer: int | str | None = None
    group: int | None = None
    number: int | None = None  # of a collective


def calls_of(report: Report) -> list[Call]:
    """Oldest first."""
    calls = []
    for op in {op.id: op for op in (*(report.history or ()), *report.pending)}.values():
        state: State = "pending" if op.end_ns is None else "failed" if op.failed else "done"
        times = op.start_ns, op.end_ns or report.time_ns
        calls.append(Call(op.name, op.site, f"group {op.group_name}", state, *times, op.peer, op.group, op.number))
    for rpc in (*report.rpc.recent, *report.rpc.pending) if report.rpc else ():
        state = "pending" if rpc.end_ns is None else "done"
        calls.append(Call(rpc.name, rpc.site, "RPC", state, rpc.start_ns, rpc.end_ns or report.time_ns, rpc.peer))
    return sorted(calls, key=lambda call: call.start_ns)


def timings(calls: Iterable[Call], now_ns: int = 0) -> list[Timing]:
    """Of the collectives that have succeeded; with `now_ns`, only of those that are recent enough to be evidence."""
    return [
        Timing(call.group, call.number, call.start_ns, call.end_ns)
        for call in calls
        if call.group is not None and call.number and call.state == "done" and now_ns - call.end_ns < RECENT_S * 1e9
    ]


def history_for(ranks: int, most: int) -> int:
    """How many recent ops to ask of each rank, so that the ops of a large job stay few enough to gather."""
    return max(32, min(most, 32768 // max(1, ranks)))
