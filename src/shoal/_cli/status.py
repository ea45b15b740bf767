"""`shoal status`: what each rank of a running job is doing."""

import argparse
import json
import sys
import time

from shoal._diagnosis import overview
from shoal._diagnosis.jobs import ADDRESS_HELP, find_jobs
from shoal._diagnosis.reports import Query

_JSON_VERSION = 1
_RECENT_OPS = 256
_ANSWER_S = 2.0
_REFRESH_S = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", nargs="?", help=f"{ADDRESS_HELP}. By default, all your jobs on this host")
    parser.add_argument("--stacks", action="store_true", help="show the Python stack of each thread")
    parser.add_argument("--watch", action="store_true", help="look again every second, until Ctrl-C")
    parser.add_argument("--json", action="store_true", help="print JSON, one line for each look")


def main(args: argparse.Namespace) -> int:
    while True:
        found = find_jobs(args.address, _ANSWER_S, Query(history=_RECENT_OPS, stacks=args.stacks))
        jobs = [overview.summarize(job) for job in found]
        if args.json:
            text = json.dumps({"version": _JSON_VERSION, "jobs": jobs})
        else:
            text = "\n\n".join(map(overview.render, jobs)) or "No job of yours uses shoal on this host."
            if args.watch:
                text = _CLEAR_SCREEN + text if sys.stdout.isatty() else text + "\n"
        print(text, flush=True)
        if not args.watch:
            return 0
        time.sleep(_REFRESH_S)
