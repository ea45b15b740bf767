"""`shoal bench`."""

import argparse
import importlib
import importlib.util
from pathlib import Path

from shoal._bench import Options, Row, report

_SUITES = (
    "collectives",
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    suites = f"any of {', '.join(_SUITES)}, or all (default: collectives)"
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=suites)
    parser.add_argument("--only", default="", metavar="TEXT", help="measure just the cases whose name contains this")
    parser.add_argument("--rewrite", action="store_true", help="write to the buffers between calls, as training does")
    parser.add_argument("--quick", action="store_true", help="a short run that shows whether the suites work")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the results, as .png, .svg or .pdf")


def main(args: argparse.Namespace) -> int:
    names = _SUITES if "all" in args.suites else args.suites or _SUITES[:1]
    _check(names, args)
    options = Options(args.quick, args.rewrite, args.only)
    print(f"{report.machine()}\nEach line: shoal's time, then each peer's, and how many times faster shoal is.")
    suites: dict[str, list[Row]] = {}
    for name in names:
        print(name, flush=True)
        suites[name] = []
        for row in importlib.import_module(f"shoal._bench.{name}").run(options):
            suites[name].append(row)
            print(report.line(row), flush=True)
        if args.json:
            report.write_json(args.json, suites, options)
    rows = [row for found in suites.values() for row in found]
    if not rows:
        raise ValueError(f"no case has {args.only!r} in its name. `shoal bench --quick` shows the names.")
    if args.plot:
        report.write_plot(args.plot, rows)
    return 0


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
