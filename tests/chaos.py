"""Injects seeded faults at random moments into real jobs: `python -m tests.chaos --faults 500 --seed 1`."""

import argparse
import os
import random
import signal
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.elastic.proof import prove
from tests.faults.scenarios import FAULTS, Scenario, play
from tests.faults.trials import LARGE
from tests.faults.workloads import WORKLOADS
from tests.watch import scenarios as watched

COUNTS = ("hangs", "wrong_results", "wrong_culprits", "false_alarms")


def draw(count, seed, faults=FAULTS):
    """Every kind of fault comes up equally often."""
    chance = random.Random(seed)
    kinds = chance.sample(sorted(faults), len(faults))
    for number in range(count):
        fault = kinds[number % len(kinds)]
        size = chance.choices((4, 5, 6, LARGE), (20, 6, 3, 1))[0]
        yield Scenario(
            fault,
            chance.choice(sorted(WORKLOADS.keys() - {"fsdp", "transfer"} if size == LARGE else WORKLOADS)),
            "hosts" if FAULTS[fault].needs_hosts else chance.choice(("shared", "tcp", "hosts")),
            size,
            victim=chance.randrange(size),
            # DDP rebuilds its buckets in step 1, where torch may swallow a KeyboardInterrupt: see docs/collectives.md.
            step=max(chance.randint(1, 6), 2 if fault == "interrupt" else 1),
            delay_s=round(chance.uniform(0, 0.03), 4),
        )


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=6, help="how many run at once")
    parser.add_argument("--watched", action="store_true", help="gloo jobs that shoal watches")
    parser.add_argument("--elastic", metavar="BACKEND", help="kill ranks of one FSDP2 job under shoal.elastic")
    args = parser.parse_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that jobs and namespaces are cleaned up
    if args.elastic:
        with tempfile.TemporaryDirectory() as folder:
            facts = prove(Path(folder), args.faults, args.seed, args.elastic)
        print(f"seed {args.seed}: all ranks end with the weights of one undisturbed process\n{facts}")
        return 0
    faults, play_one = (watched.FAULTS, watched.play) if args.watched else (FAULTS, play)
    scenarios, verdicts = list(draw(args.faults, args.seed, faults)), []
    with ThreadPoolExecutor(args.jobs) as pool:
        for scenario, verdict in zip(scenarios, pool.map(play_one, scenarios), strict=True):
            verdicts.append(verdict)
            if verdict.problems:
                print(f"{scenario}\n{verdict.problems[0]}\n", flush=True)

    print(f"{args.faults} faults, seed {args.seed}, {args.jobs} jobs at once, load {os.getloadavg()[0]:.1f}")
    for name in COUNTS:
        print(f"{name.replace('_', ' '):16}{sum(bool(getattr(verdict, name)) for verdict in verdicts)}")
    end = "message" if args.watched else "last rank's error"
    print(f"seconds from the fault to the {end}: count, median, worst")
    for fault in faults:
        if times := [v.seconds for s, v in zip(scenarios, verdicts, strict=True) if s.fault == fault and v.seconds]:
            print(f"  {fault:12}{len(times):4}{statistics.median(times):8.2f}{max(times):8.2f}")
    return int(any(verdict.problems for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
