"""`shoal demo`."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=160, help="train under DDP up to this step (default: %(default)s)")
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="save here, and resume from here")


def main(args: argparse.Namespace) -> int:
    if args.steps < 1:
        raise ValueError(f"--steps is {args.steps}. Give 1 or more.")
    from shoal._bench.ranks import run_ranks
    from shoal._demo.train import train

    return 0 if all(run_ranks(2, train, args.steps, args.checkpoints)) else 1
