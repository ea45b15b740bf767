"""The `shoal` command.

Each subcommand is a module here with `add_arguments(parser)` and `main(args) -> int`. Only the one that was
asked for is imported, and it imports torch only where it must.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from shoal._errors import Error
from shoal._version import __version__

_COMMANDS = {
    "run": "start the ranks of a job",
    "status": "show what each rank of a running job is doing",
    "trace": "write a job's recent operations as a timeline for Perfetto",
    "store": "run or inspect a key-value store",
    "ckpt": "inspect, verify and convert checkpoints",
    "bench": "measure shoal beside its peers",
    "doctor": "check this host, and the link to another",
    "demo": "train and run a small GPT on shoal and on gloo, and compare the two",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="shoal", description="A drop-in runtime for PyTorch distributed.")
    parser.add_argument("--version", action="version", version=f"shoal {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    try:
        for name, summary in _COMMANDS.items():
            subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
            if words[:1] == [name]:
                command = importlib.import_module(f"shoal._cli.{name}")
                command.add_arguments(subparser)  # it may read defaults from the environment
        args = parser.parse_args(words)
        return command.main(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        return 141
    except (Error, OSError, ValueError) as error:
        print(f"shoal {words[0]}: {error}", file=sys.stderr)
        return 1
