"""Recent operations as a timeline, in the Trace Event format that Perfetto opens."""

import fcntl
import json
import logging
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import msgspec

from shoal._diagnosis import overview, timeline
from shoal._diagnosis.jobs import Job
from shoal._diagnosis.overview import Overview
from shoal._diagnosis.reports import Query, Report
from shoal._errors import Fault

QUERY = Query(history=2048, totals=True)
FORMAT_VERSION = 1
NOTE = "shoal_status"
_OPENING = b'{"otherData": {"shoal_trace_version": %d}, "displayTimeUnit": "ms", "traceEvents": [\n' % FORMAT_VERSION
_CLOSING = b"\n]}\n"
_LOCK_TIMEOUT_S = 2.0

_log = logging.getLogger("shoal")


class Note(msgspec.Struct):
    """What `shoal status FILE` needs of a rank besides its slices: a metadata event, which Perfetto skips."""

    job: str
    command: list[str]
    time_ns: int
    rank: Overview  # as in `shoal status --json`
    absent: list[Overview]  # likewise, ranks that cannot write their own
    groups: dict[str, int]  # the id of each track's group, unless several share its name
    error: Fault | None


def render(reports: Iterable[Report], notes: Mapping[str, Note] | None = None) -> bytes:
    return _OPENING + b",\n".join(_events(report, (notes or {}).get(report.id)) for report in reports) + _CLOSING


def notes_on(job: Job) -> dict[str, Note]:
    """For a running job, by process. The first one speaks for the ranks that did not answer."""
    ranks, notes = overview.summarize_ranks(job), {}
    absent = [rank for member, rank in ranks.items() if member not in job.reports or rank["state"] == "joining"]
    for member, report in job.reports.items():
        if report.history is not None:
            notes[member], absent = _note(job.id, report, ranks[member], absent, report.fault), []
    return notes


def path_of(job: int) -> Path:
    """Where the ranks of a failing job write."""
    return Path(tempfile.gettempdir(), f"shoal-trace-{job:016x}.json")


def append_to_job_file(job: int, report: Report, error: Fault | None) -> None:
    """Adds this rank to the job's file on this host. The first rank to do so logs the path."""
    path = path_of(job)
    try:
        with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as file:
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                raise PermissionError("another user owns it")
            events = _events(report, _note_on_failure(job, report, error))
            _lock(file)
            if first := file.seek(0, os.SEEK_END) == 0:
                file.write(_OPENING + events + _CLOSING)
            else:
                file.seek(-len(_CLOSING), os.SEEK_END)
                file.write(b",\n" + events + _CLOSING)
    except OSError as error:
        return _log.warning("shoal: could not write the job's last operations to %s: %s", path, error)
    if first:
        _log.warning(
            "shoal: the job's last operations are in %s; open it with `shoal status`, or at ui.perfetto.dev", path
        )


def _note_on_failure(job_id: int, report: Report, error: Fault | None) -> Note:
    """This rank knows nothing of the others, except for those that have gone or fallen silent."""
    job = Job()
    job.add(report)
    job.members = {m: job.members[m] for m in (report.id, *report.departed, *report.silent) if m in job.members}
    ranks = overview.summarize_ranks(job)
    own: Overview = ranks.pop(report.id) | {"state": "failed", "waits_for": [], "seconds": None, "detail": None}
    return _note(f"{job_id:016x}"[:8], report, own, list(ranks.values()), error)


def _note(job: str, report: Report, rank: Overview, absent: list[Overview], error: Fault | None) -> Note:
    ids = defaultdict(set)
    for op in (*(report.history or ()), *report.pending):
        ids[f"group {op.group_name}"].add(op.group)
    groups = {track: min(found) for track, found in ids.items() if len(found) == 1}
    return Note(job, report.command, report.time_ns, rank, absent, groups, error)


def _lock(file: IO[bytes]) -> None:
    """Raises BlockingIOError rather than wait for a rank that was frozen while it wrote."""
    deadline = time.monotonic() + _LOCK_TIMEOUT_S
    while True:
        try:
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.005)


def _events(report: Report, note: Note | None) -> bytes:
    """One process for the rank. Calls that overlap get tracks of their own, as a track's slices must nest."""
    pid, rpc = int(report.id[:7], 16), report.rpc
    who = f"rank {report.rank}" if report.rank is not None else rpc.name if rpc else "worker"
    events: list[dict[str, Any]] = [
        _label("process_name", pid, 0, name=f"{who} ({report.peer.process})"),
        _label("process_sort_index", pid, 0, sort_index=report.rank or 0),
    ]
    if note:
        events.append(_label(NOTE, pid, 0, **msgspec.to_builtins(note)))
    tracks: list[tuple[str, int]] = []  # each a title and the end of its last slice
    for call in timeline.calls_of(report):
        title, start, end = call.track, call.start_ns, call.end_ns
        tid = next((at for at, (name, busy_until) in enumerate(tracks, 1) if name == title and busy_until <= start), 0)
        if not tid:
            tracks.append((title, end))
            events.append(_label("thread_name", pid, tid := len(tracks), name=title))
        tracks[tid - 1] = title, end
        details = {"line": call.line, "state": call.state, "number": call.number, "peer": call.peer}
        times = {"ts": start / 1000, "dur": max(0, end - start) / 1000}
        events.append({"ph": "X", "name": call.name, "pid": pid, "tid": tid, **times, "args": details})
    return json.dumps(events)[1:-1].encode()


def _label(kind: str, pid: int, tid: int, **args: object) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": args}
