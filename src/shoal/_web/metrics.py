"""The jobs' totals and states in Prometheus's format. docs/status.md lists the metrics."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from shoal import _wording
from shoal._diagnosis import health, overview
from shoal._diagnosis.overview import Overview
from shoal._diagnosis.totals import OTHER_LINES
from shoal._web.source import Source

MAX_LINES = 100  # for each job
_MAX_LABEL = 200
_STATES = ("running", "waiting", "calling", "joining", "failed", "busy", "frozen", "silent", "gone")
_FIGURES = {
    "calls": ("calls", "Finished calls"),
    "bytes": ("bytes", "Bytes in finished calls"),
    "transfer_s": ("transfer_seconds", "Time in transfer"),
    "waiting_s": ("waiting_seconds", "Time spent waiting for peers"),
}


class _LineCounters:
    """One job's sums over its ranks. They never fall, also when a rank does not answer or has gone."""

    def __init__(self) -> None:
        self.sums: dict[tuple[str, str], Counter[str]] = {}
        self._counted: dict[object, dict[tuple[str, str, str], float]] = {}  # by process

    def update(self, job: Overview) -> None:
        for line in job.get("totals", {}).get("lines", ()):  # the costliest get a label of their own first
            self._sums_of(line)
        self._counted = {p: self._counted.get(p, defaultdict(int)) for p in map(overview.process_of, job["ranks"])}
        for rank in job["ranks"]:
            counted = self._counted[overview.process_of(rank)]
            for line in rank.get("totals", {}).get("lines", ()):
                for figure in _FIGURES.keys() & line.keys():
                    key = line["line"], line["call"], figure
                    self._sums_of(line)[figure] += max(0, line[figure] - counted[key])
                    counted[key] = line[figure]

    def _sums_of(self, line: Overview) -> Counter[str]:
        key = _label(line["line"]), _label(line["call"])
        return self.sums.setdefault(
            key if key in self.sums or len(self.sums) < MAX_LINES else (OTHER_LINES, ""), Counter()
        )


class JobCollector(Collector):
    def __init__(self, source: Source) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._lines: dict[str, _LineCounters] = {}

    def collect(self) -> list[Metric]:
        with self._lock:
            jobs = {_label(job["id"]): job for job, _ in self._source.looks() if not job.get("ended")}
            self._lines = {key: self._lines.get(key) or _LineCounters() for key in jobs}
            for key, job in jobs.items():
                self._lines[key].update(job)
            return [*_states(jobs), *_rank_counters(jobs), *self._line_counters()]

    def _line_counters(self) -> Iterator[Metric]:
        for figure, (name, meaning) in _FIGURES.items():
            family = CounterMetricFamily(
                f"shoal_line_{name}", f"{meaning}, over all ranks.", labels=["job_id", "line", "call"]
            )
            for job, counters in self._lines.items():
                for key, sums in counters.sums.items():
                    if figure in sums:
                        family.add_metric([job, *key], sums[figure])
            yield family


def _states(jobs: dict[str, Overview]) -> list[Metric]:
    verdict = GaugeMetricFamily("shoal_health", "1 for the state that the job is in.", labels=["job_id", "state"])
    ranks = GaugeMetricFamily("shoal_ranks", "Ranks in each state.", labels=["job_id", "state"])
    longest = GaugeMetricFamily("shoal_longest_wait_seconds", "The longest wait in progress.", labels=["job_id"])
    slowest = GaugeMetricFamily("shoal_straggler_rank", "The straggler, while there is one.", labels=["job_id"])
    for key, job in jobs.items():
        for state in health.STATES:
            verdict.add_metric([key, state], state == job["health"]["state"])
        for state in _STATES:
            ranks.add_metric([key, state], sum(rank["state"] == state for rank in job["ranks"]))
        blocked = [rank for rank in job["ranks"] if rank["state"] in ("waiting", "calling")]
        longest.add_metric([key], max((rank["seconds"] or 0 for rank in blocked), default=0))
        if job["slowest"]:
            slowest.add_metric([key], job["slowest"]["rank"])
    return [verdict, ranks, longest, slowest]


def _rank_counters(jobs: dict[str, Overview]) -> Iterator[Metric]:
    for figure, (name, meaning) in _FIGURES.items():
        family = CounterMetricFamily(f"shoal_rank_{name}", f"{meaning}.", labels=["job_id", "rank", "host"])
        for key, job in jobs.items():
            sums: Counter[tuple[str, str]] = Counter()  # Prometheus refuses two series with equal labels
            for rank in job["ranks"]:
                if figure in rank.get("totals", {}):
                    who = health.name_of(rank) if rank["rank"] is None else str(rank["rank"])
                    sums[_label(who), _label(rank["host"])] += rank["totals"][figure]
            for labels, value in sums.items():
                family.add_metric([key, *labels], value)
        yield family


def _label(text: str) -> str:
    """Keeps the end, which tells lines apart. The library escapes it, but cannot encode an undecodable file name."""
    return _wording.printable(text)[-_MAX_LABEL:]
