"""`shoal trace`: a running job's recent operations, as a timeline."""

import argparse
import sys
from pathlib import Path

from shoal._diagnosis import trace
from shoal._diagnosis.jobs import ADDRESS_HELP, find_jobs
from shoal._errors import Error

_ANSWER_S = 10.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", nargs="?", help=f"{ADDRESS_HELP}. By default, your one job on this host")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: shoal-trace-ID.json")


def main(args: argparse.Namespace) -> int:
    jobs = find_jobs(args.address, _ANSWER_S, trace.QUERY)
    if not jobs:
        raise Error("no job of yours uses shoal on this host. One that failed has printed where its trace is.")
    if len(jobs) > 1:
        ids = ", ".join(job.id for job in jobs)
        raise Error(f"several jobs run here: {ids}. Name one; `shoal status` shows which is which.")
    (job,) = jobs
    reports = [report for report in job.reports.values() if report.history is not None]
    if not reports:
        raise Error(f"no rank of job {job.id} answers. `shoal status` shows why.")
    path = args.output or Path(f"shoal-trace-{job.id}.json")
    path.write_bytes(trace.render(reports, trace.notes_on(job)))
    for member in job.members.keys() - {report.id for report in reports}:
        rank, peer = job.members[member].rank, job.members[member].peer
        who = f"pid {peer.pid}" if rank is None else f"rank {rank}"
        print(f"shoal trace: {who} did not answer, and is left out", file=sys.stderr)
    print(f"Wrote the recent operations of {len(reports)} ranks to {path}. Open it at ui.perfetto.dev.")
    return 0
