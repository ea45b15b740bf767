"""`shoal bench`."""

import argparse
import importlib
import importlib.util
import re
from pathlib import Path

from shoal._bench import KIB, MIB, Options, Row, cells, mpi, report

_SUITES = (
    "collectives",
    "sweep",
    "workloads",
    "network",
    "store",
    "launch",
    "rpc",
    "autograd",
    "checkpoint",
    "recovery",
    "watching",
)
_MOST_RANKS = 128
_MOST_SECONDS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    suites = f"any of {', '.join(_SUITES)}, or all (default: collectives)"
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=suites)
    parser.add_argument("--only", default="", metavar="TEXT", help="measure just the cases whose name contains this")
    parser.add_argument("--rewrite", action="store_true", help="write to an RPC's tensor between calls")
    parser.add_argument("--quick", action="store_true", help="a short run that shows whether the suites work")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the results, as .png, .svg or .pdf")
    picks = parser.add_argument_group("collectives and sweep", "A list is separated by commas.")
    picks.add_argument("--calls", default="", metavar="LIST", help=f"any of {', '.join(cells.CALLS)}")
    picks.add_argument("--sizes", default="", metavar="LIST", help="of one rank's block, such as 4,64KiB,1MiB")
    picks.add_argument("--ranks", default="", metavar="LIST", help="numbers of ranks")
    picks.add_argument("--transports", default="", metavar="LIST", help=f"any of {', '.join(cells.TRANSPORTS)}")
    mpis = f"names in {mpi.HOME}, folders that hold bin/mpiexec, or none (default: all that are installed)"
    picks.add_argument("--mpis", default="", metavar="LIST", help=mpis.replace("%", "%%"))
    picks.add_argument("--seconds", type=float, default=0, help="time to spend on each cell, in each run")


def main(args: argparse.Namespace) -> int:
    names = _SUITES if "all" in args.suites else args.suites or _SUITES[:1]
    _check(names, args)
    options = _options(args)
    print(f"{report.machine()}\nEach line: shoal's time, then each peer's, and how many times faster shoal is.")
    print("A net time is without torch's wrapper. Where a line has one, the MPIs are compared with that.")
    suites: dict[str, list[Row]] = {}
    for name in names:
        print(name, flush=True)
        suites[name] = []
        suite = importlib.import_module(f"shoal._bench.{name}")
        for row in suite.run(options):
            suites[name].append(row)
            print(report.line(row), flush=True)
        if hasattr(suite, "tables") and (tables := suite.tables(suites[name])):
            print(f"\n{tables}\n", flush=True)
        if args.json:
            report.write_json(args.json, suites, options)
    if not any(suites.values()):
        raise ValueError(f"no case has {args.only!r} in its name. `shoal bench --quick` shows the names.")
    if args.plot:
        from shoal._bench import plot

        plot.write(args.plot, suites)
    return 0


def _options(args: argparse.Namespace) -> Options:
    if not 0 <= args.seconds <= _MOST_SECONDS:
        raise ValueError(f"--seconds is {args.seconds:g}. Give a time of up to {_MOST_SECONDS} s.")
    mpi.find(mpis := _words(args.mpis))
    return Options(
        args.quick,
        args.rewrite,
        args.only,
        calls=_choices("call", args.calls, cells.CALLS),
        sizes=tuple(map(_size, _words(args.sizes))),
        ranks=tuple(map(_ranks, _words(args.ranks))),
        transports=_choices("transport", args.transports, tuple(cells.TRANSPORTS)),
        mpis=mpis,
        seconds=args.seconds,
    )


def _words(text: str) -> tuple[str, ...]:
    return tuple(word.strip() for word in text.split(",") if word.strip())


def _choices(what: str, text: str, known: tuple[str, ...]) -> tuple[str, ...]:
    words = _words(text.lower())
    if unknown := [word for word in words if word not in known]:
        raise ValueError(f"there is no {what} named {unknown[0]!r}. Choose from {', '.join(known)}.")
    return words


def _size(word: str) -> int:
    match = re.fullmatch(r"(\d+) *(?:([kmg])i?)?b?", word.lower())
    nbytes = int(match[1]) * {None: 1, "k": KIB, "m": MIB, "g": KIB * MIB}[match[2]] if match else 0
    if not nbytes or nbytes % 4:
        raise ValueError(f"{word!r} is not a size of float32 data. Give a multiple of 4 bytes, such as 4 or 64KiB.")
    return nbytes


def _ranks(word: str) -> int:
    if not word.isdecimal() or not 2 <= int(word) <= _MOST_RANKS:
        raise ValueError(f"--ranks has {word!r}. Give numbers from 2 to {_MOST_RANKS}.")
    return int(word)


def _check(names: "tuple[str, ...] | list[str]", args: argparse.Namespace) -> None:
    """Finds mistakes before the minutes of measuring."""
    if unknown := [name for name in names if name not in _SUITES]:
        raise ValueError(f"there is no suite named {unknown[0]!r}. Choose from {', '.join(_SUITES)}.")
    for path in filter(None, (args.json, args.plot)):
        if not path.parent.is_dir() or path.is_dir():
            raise ValueError(f"cannot write {path}: give a file in a folder that exists.")
    if args.plot and args.plot.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"cannot draw {args.plot}: end its name in .png, .svg or .pdf.")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
