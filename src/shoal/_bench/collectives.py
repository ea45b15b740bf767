"""Each call on two ranks, beside the fastest MPI and gloo."""

import dataclasses
import sys
from collections.abc import Iterator, Sequence

from shoal import _host
from shoal._bench import MIB, WRAPPER, Cell, Options, Row, cells, contest, mpi, report, size_name, sweep
from shoal._bench.ranks import run_ranks

_CALLS = ("all_reduce", "reduce_scatter", "broadcast", "all_gather", "all_to_all", "ping-pong", "barrier")
_CELL_S = 0.8


def run(options: Options) -> Iterator[Row]:
    budget_s, mpis = cells.budget_s(options, _CELL_S), mpi.find(options.mpis)
    usual = list(cells.by_setting(options, _CALLS, [2], ["shm"]))
    # Scripts pick these with --only "6 ranks" or --only "over TCP".
    for chosen in usual or cells.by_setting(options, ["all_reduce", "barrier"], [2, 6], list(cells.TRANSPORTS)):
        if options.mpis and not mpis:
            yield from sweep.beside_gloo(chosen, budget_s)
        elif obstacle := _obstacle(chosen[0], mpis):
            yield from sweep.beside_gloo(chosen, budget_s)
            yield Row(f"{chosen[0].setting}, MPIs", 0, {}, f"not measured: {obstacle}")
        else:
            yield from _beside_mpis(chosen, mpis, budget_s)
    if not (options.calls or options.sizes or options.ranks or options.transports):
        yield from _other_cases(options, budget_s)


def tables(rows: Sequence[Row]) -> str:
    raced = [(row, row.mpi) for row in rows if row.mpi]
    if not raced:
        return sweep.tables(rows)
    ahead = sum(row.times_faster(name) >= 1 for row, name in raced)
    title = f"Times faster than the fastest MPI. shoal is ahead in {ahead} of {len(raced)} cells; the others are bold."
    head = ["Case", "shoal", "Net", "Fastest MPI", "Times faster", "With the wrapper", "gloo", "Times faster"]
    lines = [
        [
            row.case,
            report.duration(row.seconds),
            report.duration(row.net_seconds) if WRAPPER in row.peers else "",
            f"{name}, {report.duration(row.peers[name])}",
            report.ratio(row, name),
            f"{row.peers[name] / row.seconds:.2f}" if WRAPPER in row.peers else "",
            report.duration(row.peers["gloo"]),
            report.ratio(row, "gloo"),
        ]
        for row, name in raced
    ]
    grid = cells.grid(title, [row for row, _ in raced], lambda row: report.ratio(row, str(row.mpi)))
    return "\n\n".join(
        filter(None, [grid, report.markdown(head, lines), sweep.tables([row for row in rows if not row.mpi])])
    )


def _obstacle(cell: Cell, mpis: Sequence[mpi.Mpi]) -> str:
    if cell.transport != "shm":
        return "with their default settings they use shared memory"
    if cell.ranks > max(2, _host.cores()):
        return "with their default settings they need a core for each rank"
    return mpi.obstacle() if mpis else f"none is installed. To get one: {mpi.HOW_TO_INSTALL}"


def _beside_mpis(chosen: Sequence[Cell], mpis: Sequence[mpi.Mpi], budget_s: float) -> Iterator[Row]:
    """A process can load one MPI, so each has a run. A cell's row is from the run in which shoal did worst."""
    runs = []
    for each in mpis:
        print(f"  (running under {each.mpiexec})", file=sys.stderr, flush=True)
        runs.append(mpi.time_cells(each, chosen, budget_s, cells.environment(chosen[0])))
    for cell, *times in zip(chosen, *runs, strict=True):
        rows = [Row(cell.name, seconds.pop("shoal"), seconds, cell=cell) for seconds in times]
        worst, *others = sorted(rows, key=lambda row: row.times_faster(str(row.mpi)))
        note = "; ".join(report.beside(row, str(row.mpi)) for row in others)
        yield dataclasses.replace(worst, note=note and f"in their own runs: {note}")


def _other_cases(options: Options, budget_s: float) -> Iterator[Row]:
    nbytes = MIB if options.quick else 16 * MIB
    if options.only in (name := f"2 ranks, bfloat16 all_reduce {size_name(nbytes)}"):
        seconds = run_ranks(2, contest.time_bfloat16, nbytes, budget_s)[0]
        yield Row(name, seconds["bfloat16"], {"float32": seconds["float32"]})

    nbytes, groups = (MIB, 4) if options.quick else (32 * MIB, 32)
    if options.only in (name := "8 ranks, memory"):
        grown = run_ranks(8, contest.buffer_mib, nbytes, groups)[0]
        note = f"{grown:.0f} MiB of buffers a rank, with {size_name(nbytes)} tensors and {groups} groups"
        yield Row(name, 0, {}, note=note)
