"""Reads a trace back as the overview of a job that has ended, for `shoal status FILE`."""

import json
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Annotated, Any

import msgspec

from shoal import _wording
from shoal._diagnosis import costs, overview, straggler, timeline, totals, trace
from shoal._diagnosis.overview import Look, Overview
from shoal._diagnosis.timeline import Call, State
from shoal._errors import Error
from shoal._net import records

_OPENING = re.compile(rb'"shoal_trace_version"\s*:\s*(\d{1,9})')
_PEEK_BYTES = 4096
_PROCESS_NAME = re.compile(r"(?:rank (\d+)|(.*)) \(pid (\d+) on (.*)\)", re.DOTALL)
_JOB_ID = re.compile(r"shoal-trace-([0-9a-f]{8})")


class _Event(msgspec.Struct):
    ph: str
    name: str
    pid: int
    tid: int
    args: dict[str, Any]
    ts: Annotated[float, msgspec.Meta(ge=0, le=1e17)] = 0
    dur: Annotated[float, msgspec.Meta(ge=0, le=1e17)] = 0


class _Slice(msgspec.Struct):
    line: str
    state: State
    number: int | None
    peer: int | str | None


class _Rank(msgspec.Struct):
    """The fields that every rank of an overview has, and their values where a trace does not say."""

    rank: int | None
    worker: str | None
    host: str
    pid: int
    state: str = "running"
    call: str | None = None
    line: str | None = None
    seconds: float | None = None
    waits_for: list[int | str] = []
    detail: str | None = None
    deadlocked: bool = False


def read(path: Path) -> Look:
    with path.open("rb") as file:
        opening = file.read(_PEEK_BYTES)
        if not opening.lstrip().startswith(b"{"):
            raise _not_a_trace(path)
        data = opening + file.read()
    if not (version := _OPENING.search(data)):
        raise _not_a_trace(path)
    if int(version[1]) > trace.FORMAT_VERSION:
        raise Error(f"{path} is a trace of version {int(version[1])}, from a later shoal. Upgrade shoal to read it.")
    try:
        return _assemble(path, records.convert(json.loads(data)["traceEvents"], list[_Event]))
    except (ValueError, KeyError, RecursionError) as error:
        raise Error(f"{path} is damaged or cut short ({error}). Get a whole copy of it.") from None


def render(job: Overview) -> str:
    """The error first, then what `shoal status` would have shown, then the totals."""
    error = job["error"]
    head = f"{error['kind']}: {error['text']}".removeprefix(": ") if error else job["health"]["text"]
    parts = [_wording.printable(head, keep="\n"), overview.render(job, ended=True)]
    return "\n\n".join([*parts, costs.render(job["totals"])] if "totals" in job else parts)


def _not_a_trace(path: Path) -> Error:
    return Error(f"{path} is not a trace of shoal's. Give the file that `shoal trace` or a failing job has written.")


def _assemble(path: Path, events: list[_Event]) -> Look:
    names = {event.pid: str(event.args["name"]) for event in events if event.name == "process_name" and event.ph == "M"}
    tracks = {(e.pid, e.tid): str(e.args["name"]) for e in events if e.name == "thread_name" and e.ph == "M"}
    notes = {e.pid: records.convert(e.args, trace.Note) for e in events if e.name == trace.NOTE and e.ph == "M"}
    calls: dict[int, list[Call]] = defaultdict(list)
    for event in events:
        if event.ph == "X":
            own, track = records.convert(event.args, _Slice), tracks[event.pid, event.tid]
            # Groups may share a name. Without a note, only the world is surely one group.
            groups = notes[event.pid].groups if event.pid in notes else {"group world": 0}
            start_ns = round(event.ts * 1000)
            times = start_ns, start_ns + round(event.dur * 1000)
            calls[event.pid].append(
                Call(event.name, own.line, track, own.state, *times, own.peer, groups.get(track), own.number)
            )
    if not names:
        raise ValueError("it holds no rank")
    present = {pid: _checked(notes[pid].rank) if pid in notes else _infer(names[pid], calls[pid]) for pid in names}
    absent = [_checked(rank) for note in notes.values() for rank in note.absent]
    ranks = {overview.process_of(rank): rank for rank in (*absent, *present.values())}
    timings = {rank["rank"]: timeline.timings(calls[pid]) for pid, rank in present.items() if rank["rank"] is not None}
    first, named = next(iter(notes.values()), None), _JOB_ID.match(path.name)
    head = {
        "id": first.job if first else named[1] if named else path.name,
        "command": first.command if first else [],
        "address": None,
        "slowest": straggler.find(timings, len({rank["host"] for rank in present.values()}) == 1),
        "error": _first_error(list(notes.values())),
    }
    job = overview.complete(head, ranks.values())
    if job["health"]["state"] == "healthy":
        job["health"] = {"state": "ended", "text": "This trace shows no error, and no rank that was stuck."}
    return Look(job, {overview.process_of(rank): calls[pid] for pid, rank in present.items()})


def _first_error(notes: list[trace.Note]) -> Overview | None:
    """A lost peer is a consequence of that peer's own error, if it had one."""
    failed = [(note.error.kind == "PeerLost", note.time_ns, note.error) for note in notes if note.error]
    return msgspec.to_builtins(min(failed, key=lambda each: each[:2])[2]) if failed else None


def _checked(rank: Overview) -> Overview:
    known = msgspec.to_builtins(records.convert(rank, _Rank))
    if "totals" in rank:
        known["totals"] = totals.to_json(records.convert(rank["totals"], totals.Totals))
    return known


def _infer(name: str, calls: list[Call]) -> Overview:
    """What the slices alone tell of a rank. The first release wrote nothing else."""
    if not (parts := _PROCESS_NAME.fullmatch(name)):
        raise ValueError(f"{name!r} names no rank")
    rank = _Rank(int(parts[1]) if parts[1] else None, parts[2], parts[4], int(parts[3]))
    if not calls:
        return msgspec.to_builtins(rank)
    last = next((call for call in calls if call.state == "pending"), calls[-1])
    rank.call, rank.line = last.name + (f" (collective {last.number})" if last.number else ""), last.line
    if last.state == "pending":
        rank.state, rank.seconds = "calling" if last.track == "RPC" else "waiting", (last.end_ns - last.start_ns) / 1e9
        rank.waits_for = [] if last.peer is None else [last.peer]
    elif last.state == "failed":
        rank.state = "failed"
    else:
        rank.call = f"after {rank.call}"
    counts = Counter((call.line, _kind(call)) for call in calls if call.state != "pending")
    lines = totals.merge(totals.LineTotals(*key, count) for key, count in counts.items())
    seconds = (max(call.end_ns for call in calls) - calls[0].start_ns) / 1e9
    return {**msgspec.to_builtins(rank), "totals": totals.to_json(totals.Totals(seconds, lines))}


def _kind(call: Call) -> str:
    return f"rpc {call.name}" if call.track == "RPC" else call.name.partition(" ")[0]
