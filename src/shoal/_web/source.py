"""Where the page's jobs come from. Nothing is asked of a job while nobody asks the server."""

import contextlib
import threading
import time
from pathlib import Path
from typing import Protocol

from shoal._diagnosis import overview, record, timeline, trace
from shoal._diagnosis.jobs import Job, find_jobs
from shoal._diagnosis.overview import Look, Overview
from shoal._diagnosis.reports import Query
from shoal._errors import Error

_ANSWER_S = 2.0
_FRESH_S = 1.0
_RECENT_OPS = 256
_ENDED_JOBS = 4


class Source(Protocol):
    is_live: bool

    def looks(self) -> list[Look]:
        """The jobs that run come first."""

    def with_stacks(self) -> list[Overview]: ...


class TraceFile:
    is_live = False

    def __init__(self, path: Path) -> None:
        self._look = record.read(path)

    def looks(self) -> list[Look]:
        return [self._look]

    def with_stacks(self) -> list[Overview]:
        return []


class RunningJobs:
    """Keeps the last few jobs after their end, with the record of any that has failed."""

    is_live = True

    def __init__(self, address: str | None) -> None:
        """Raises if the address names no job."""
        self._address = address
        self._lock = threading.Lock()
        self._running: dict[str, tuple[Job, Look]] = {}
        self._ended: list[Look] = []
        self._looked_at = 0.0
        self._ranks = max((len(job.members) for job in find_jobs(address, _ANSWER_S, Query())), default=1)

    def looks(self) -> list[Look]:
        with self._lock:
            if time.monotonic() - self._looked_at >= _FRESH_S:
                self._update(self._find(Query(history=timeline.history_for(self._ranks, _RECENT_OPS), totals=True)))
                self._looked_at = time.monotonic()
            return [*(look for _, look in self._running.values()), *self._ended]

    def with_stacks(self) -> list[Overview]:
        return list(map(overview.summarize, self._find(Query(stacks=True))))

    def _find(self, query: Query) -> list[Job]:
        try:
            return find_jobs(self._address, _ANSWER_S, query)
        except Error:  # the job at that address has ended
            return []

    def _update(self, jobs: list[Job]) -> None:
        self._ranks = max((len(job.members) for job in jobs), default=1)
        members = {member for job in jobs for member in job.members}  # a job's id may change, as in a regroup
        ended = [_after_end(*seen) for seen in self._running.values() if members.isdisjoint(seen[0].members)]
        self._running = {job.id: (job, overview.look_at(job)) for job in jobs}
        self._ended = [look for look in ended + self._ended if look.overview["id"] not in self._running][:_ENDED_JOBS]


def _after_end(job: Job, last: Look) -> Look:
    health = last.overview["health"]
    if report := next((report for report in job.reports.values() if report.job), None):
        path = trace.path_of(int(report.job or "", 16))
        with contextlib.suppress(OSError, Error):
            # A record from before a look that found no fault is of a stall that passed.
            if health["state"] in ("stuck", "failed") or path.stat().st_mtime_ns > report.time_ns - _ANSWER_S * 1e9:
                found = record.read(path)
                return Look(found.overview | {"ended": True}, found.calls)
    if health["state"] != "failed":
        health = {"state": "ended", "text": "The job has ended or no longer answers, and this is how it last looked."}
    return Look(last.overview | {"ended": True, "health": health}, last.calls)
