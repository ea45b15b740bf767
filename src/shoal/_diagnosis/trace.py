"""Recent operations as a timeline, in the Trace Event format that Perfetto opens."""

import fcntl
import json
import logging
import os
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from shoal._diagnosis.oplog import OpRecord
from shoal._diagnosis.reports import Report, RpcRecord

RECENT_OPS = 2048
FORMAT_VERSION = 1
_OPENING = b'{"otherData": {"shoal_trace_version": %d}, "displayTimeUnit": "ms", "traceEvents": [\n' % FORMAT_VERSION
_CLOSING = b"\n]}\n"
_LOCK_TIMEOUT_S = 2.0

_log = logging.getLogger("shoal")


def render(reports: Iterable[Report]) -> bytes:
    return _OPENING + b",\n".join(map(_events, reports)) + _CLOSING


def append_to_job_file(job: int, report: Report) -> None:
    """Adds this rank to the job's file on this host. The first rank to do so logs the path."""
    path = Path(tempfile.gettempdir(), f"shoal-trace-{job:016x}.json")
    try:
        with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as file:
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                raise PermissionError("another user owns it")
            events = _events(report)
            _lock(file)
            if first := file.seek(0, os.SEEK_END) == 0:
                file.write(_OPENING + events + _CLOSING)
            else:
                file.seek(-len(_CLOSING), os.SEEK_END)
                file.write(b",\n" + events + _CLOSING)
    except OSError as error:
        return _log.warning("shoal: could not write the job's last operations to %s: %s", path, error)
    if first:
        _log.warning("shoal: the job's last operations are in %s; open it at ui.perfetto.dev", path)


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


def _events(report: Report) -> bytes:
    """One process for the rank. Calls that overlap get tracks of their own, as a track's slices must nest."""
    pid, rpc = int(report.id[:7], 16), report.rpc
    who = f"rank {report.rank}" if report.rank is not None else rpc.name if rpc else "worker"
    events: list[dict[str, Any]] = [
        _label("process_name", pid, 0, name=f"{who} ({report.peer.process})"),
        _label("process_sort_index", pid, 0, sort_index=report.rank or 0),
    ]
    calls: list[OpRecord | RpcRecord] = [*{op.id: op for op in (*(report.history or ()), *report.pending)}.values()]
    calls += [*rpc.recent, *rpc.pending] if rpc else []
    tracks: list[tuple[str, int]] = []  # each a title and the end of its last slice
    for call in sorted(calls, key=lambda call: call.start_ns):
        title, number, failed = "RPC", None, False
        if isinstance(call, OpRecord):
            title, number, failed = f"group {call.group_name}", call.number, call.failed
        start, end = call.start_ns, call.end_ns or report.time_ns
        tid = next((at for at, (name, busy_until) in enumerate(tracks, 1) if name == title and busy_until <= start), 0)
        if not tid:
            tracks.append((title, end))
            events.append(_label("thread_name", pid, tid := len(tracks), name=title))
        tracks[tid - 1] = title, end
        state = "pending" if call.end_ns is None else "failed" if failed else "done"
        details = {"line": call.site, "state": state, "number": number, "peer": call.peer}
        times = {"ts": start / 1000, "dur": max(0, end - start) / 1000}
        events.append({"ph": "X", "name": call.name, "pid": pid, "tid": tid, **times, "args": details})
    return json.dumps(events)[1:-1].encode()


def _label(kind: str, pid: int, tid: int, **args: object) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": args}
