"""Every call, size and transport on 2, 4 and 8 ranks, beside gloo."""

from collections.abc import Iterator, Sequence

from shoal._bench import Cell, Options, Row, cells, contest, report
from shoal._bench.ranks import run_ranks

_RANKS = (2, 4, 8)
_CELL_S = 0.5


def run(options: Options) -> Iterator[Row]:
    for chosen in cells.by_setting(options, cells.CALLS, _RANKS, list(cells.TRANSPORTS)):
        yield from beside_gloo(chosen, cells.budget_s(options, _CELL_S))


def beside_gloo(chosen: Sequence[Cell], budget_s: float) -> Iterator[Row]:
    """For cells of one setting."""
    times = run_ranks(chosen[0].ranks, contest.time_cells, chosen, budget_s, env=cells.environment(chosen[0]))[0]
    for cell, seconds in zip(chosen, times, strict=True):
        note = "behind gloo" if seconds["gloo"] < seconds["shoal"] else ""
        yield Row(cell.name, seconds["shoal"], {"gloo": seconds["gloo"]}, note, cell)


def tables(rows: Sequence[Row]) -> str:
    if not (timed := [row for row in rows if row.cell]):
        return ""
    behind = sum(row.times_faster("gloo") < 1 for row in timed)
    title = f"Times faster than gloo, and shoal's time. Cells that are behind, in bold: {behind} of {len(timed)}."
    return cells.grid(title, timed, lambda row: f"{report.ratio(row, 'gloo')} ({report.duration(row.seconds)})")
