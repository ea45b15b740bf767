"""`shoal status`: what each rank of a running job is doing, or was doing when its trace was written."""

import argparse
import json
import os
import sys
import time
from pathlib import Path

from shoal._diagnosis import overview, record
from shoal._diagnosis.jobs import ADDRESS_HELP, find_jobs, is_address
from shoal._diagnosis.reports import Query

_JSON_VERSION = 1
_RECENT_OPS = 256
_ANSWER_S = 2.0
_REFRESH_S = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "address", nargs="?", help=f"{ADDRESS_HELP}; or a trace file. By default, all your jobs on this host"
    )
    parser.add_argument("--stacks", action="store_true", help="show the Python stack of each thread")
    parser.add_argument("--watch", action="store_true", help="look again every second, until Ctrl-C")
    parser.add_argument("--json", action="store_true", help="print JSON, one line for each look")
    parser.add_argument(
        "--web", type=_port, metavar="PORT", help="serve a live page and /metrics on loopback; 0 picks a free port"
    )


def main(args: argparse.Namespace) -> int:
    path = _trace_file(args.address)
    if path and (args.watch or args.stacks):
        raise ValueError("--watch and --stacks need a running job. Leave them out to read a trace.")
    if args.web is not None:
        return _serve(args, path)
    while True:
        if path:
            jobs = [record.read(path).overview]
        else:
            query = Query(history=_RECENT_OPS, stacks=args.stacks, totals=args.json)
            jobs = [overview.summarize(job) for job in find_jobs(args.address, _ANSWER_S, query)]
        if args.json:
            text = json.dumps({"version": _JSON_VERSION, "jobs": jobs})
        else:
            text = "\n\n".join(map(record.render if path else overview.render, jobs))
            text = text or "No job of yours uses shoal on this host."
            if args.watch:
                text = _CLEAR_SCREEN + text if sys.stdout.isatty() else text + "\n"
        print(text, flush=True)
        if not args.watch:
            return 0
        time.sleep(_REFRESH_S)


def _serve(args: argparse.Namespace, path: Path | None) -> int:
    from shoal._web import server, source  # here, to keep Prometheus's library out of every other start

    if args.json:
        raise ValueError("--web serves a page, so it does not go with --json.")
    server.serve(source.TraceFile(path) if path else source.RunningJobs(args.address), args.web)
    return 0


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port. Give a number up to 65535, or 0 for any.")
    return int(text)


def _trace_file(text: str | None) -> Path | None:
    if text is None or (is_address(text) and not (":" in text and Path(text).is_file())):
        return None
    path = Path(os.path.expanduser(text))
    if not path.exists():
        raise ValueError(f"{text!r} is not an address, nor a file. Give {ADDRESS_HELP}; or a trace file.")
    if path.is_dir():
        raise ValueError(f"{text} is a folder. Give one trace file, such as shoal-trace-*.json in it.")
    return path
