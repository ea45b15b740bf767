"""Chooses the cells that the collectives and sweep suites time, and lays their results out as a grid."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import psutil

from shoal._bench import KIB, MIB, Cell, Options, Row, report, size_name
from shoal._errors import Error

CALLS = (
    "all_reduce",
    "reduce_scatter",
    "broadcast",
    "all_gather",
    "all_to_all",
    "ping-pong",
    "barrier",
    "reduce",
    "gather",
    "scatter",
)
TRANSPORTS = {"shm": "auto", "tcp": "tcp"}  # and the value of SHOAL_TRANSPORT for each
_SIZES = (4, 64 * KIB, MIB, 16 * MIB)
_LARGEST = 128 * MIB  # for all_reduce on two ranks


def by_setting(
    options: Options, calls: Sequence[str], ranks: Sequence[int], transports: Sequence[str]
) -> Iterator[list[Cell]]:
    """The cells for each transport and number of ranks. The options replace the suite's own choices."""
    cells = [
        Cell(call, nbytes, size, transport)
        for transport in options.transports or transports
        for size in options.ranks or ranks
        for call in options.calls or calls
        for nbytes in _sizes(call, size, options)
    ]
    chosen = [cell for cell in dict.fromkeys(cells) if options.only in cell.name]
    for cell in chosen:
        _check_memory(cell)
    for _, group in itertools.groupby(chosen, lambda cell: cell.setting):
        yield list(group)


def budget_s(options: Options, usual_s: float) -> float:
    return options.seconds or (0 if options.quick else usual_s)


def environment(cell: Cell) -> dict[str, str]:
    return {"SHOAL_TRANSPORT": TRANSPORTS[cell.transport]}


def grid(title: str, rows: Sequence[Row], entry: Callable[[Row], str]) -> str:
    """For each setting, a table with a line for each call and a column for each size. A barrier is in the first."""
    found = {row.cell: entry(row) for row in rows if row.cell}
    tables = []
    for setting, group in itertools.groupby(found, lambda cell: cell.setting):
        entries = {(cell.call, cell.nbytes): found[cell] for cell in group}
        sizes = sorted({nbytes for _, nbytes in entries if nbytes}) or [0]
        lines = [
            [call, *(entries.get((call, nbytes), "") for nbytes in [0 if call == "barrier" else sizes[0], *sizes[1:]])]
            for call in dict.fromkeys(call for call, _ in entries)
        ]
        tables.append(report.markdown([setting, *(size_name(nbytes) if nbytes else "" for nbytes in sizes)], lines))
    return "\n\n".join([title, *tables]) if tables else ""


def _sizes(call: str, ranks: int, options: Options) -> Sequence[int]:
    if call == "barrier":
        return [0] if options.calls or not options.sizes else []
    if options.sizes:
        return options.sizes
    if options.quick:
        return [nbytes for nbytes in _SIZES if nbytes <= MIB]
    return [*_SIZES, _LARGEST] if (call, ranks) == ("all_reduce", 2) else _SIZES


def _check_memory(cell: Cell) -> None:
    """An estimate: a rank has an input, an output, the check's pattern and what the backends stage."""
    blocks = cell.ranks if cell.call in ("reduce_scatter", "all_gather", "all_to_all") else 1
    needed, free = cell.ranks * (2 * blocks + 2) * cell.nbytes, psutil.virtual_memory().available
    if needed > free:
        raise Error(
            f"{cell.name} needs about {needed // MIB:,} MiB of memory, and {free // MIB:,} MiB are free. "
            "Choose less with --sizes or --ranks."
        )
