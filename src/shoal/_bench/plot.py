"""Draws a benchmark's rows."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Patch

from shoal._bench import WRAPPER, Cell, Row, size_name
from shoal._bench.report import duration, machine

_COLOURS = {"shoal": "#0b6e99", "the fastest MPI": "#e0a030", "gloo": "#9a9a9a"}
_PANELS_ACROSS = 4
_MARGIN = 0.3  # at each side of a panel, in cells: a barrier's title needs the room


def write(path: Path, suites: Mapping[str, Sequence[Row]]) -> None:
    """The cells of the first suite that has any, and otherwise every row that has a peer."""
    cells = ({row.cell: row for row in rows if row.cell} for rows in suites.values())
    timed = [row for rows in suites.values() for row in rows if row.seconds and row.peers]
    shown = next(filter(None, cells), None)
    (_ratios(shown) if shown else _times(timed)).savefig(path, dpi=110)


def _ratios(rows: Mapping[Cell, Row]) -> Figure:
    """A panel for each call."""
    settings = list(dict.fromkeys(cell.setting for cell in rows))
    panels: dict[str, dict[Cell, Row]] = {}
    for cell, row in rows.items():
        panels.setdefault(cell.call if len(settings) == 1 else f"{cell.call}\n{cell.setting}", {})[cell] = row
    titles = list(panels)
    lines = [titles[max(0, end - _PANELS_ACROSS) : end] for end in range(len(titles), 0, -_PANELS_ACROSS)][::-1]
    ratios = [ratio for row in rows.values() for ratio in _ratios_of(row).values()]

    figure = Figure(figsize=(10, 1 + 2.6 * len(lines)), layout=ConstrainedLayoutEngine(h_pad=0.1))
    page = figure.add_gridspec(len(lines))
    for place, line in enumerate(lines):
        grid = page[place].subgridspec(1, len(line), width_ratios=[len(panels[title]) + 2 * _MARGIN for title in line])
        for column, title in enumerate(line):
            axes = figure.add_subplot(grid[column])
            axes.set(yscale="log", ylim=(min(1, *ratios) / 2.5, max(1, *ratios) * 4), yticks=[])
            axes.set_title(title, fontsize=10, fontweight="bold", y=0.93)
            _draw_panel(axes, panels[title])
    peers = dict.fromkeys(peer for row in rows.values() for peer in _ratios_of(row))
    legend = [Patch(color=_COLOURS[peer], label=f"than {peer}") for peer in peers]
    figure.legend(handles=legend, loc="outside upper right", frameon=False)
    where = f", on {settings[0]}" if len(settings) == 1 else ""
    figure.suptitle(
        f"How many times faster shoal is{where}\nBelow the line it is slower (log scale)", x=0.01, ha="left"
    )
    is_net = any(WRAPPER in row.peers for row in rows.values())
    net = " Beside an MPI below 1 MiB, the time of torch's wrapper is taken off shoal's." if is_net else ""
    figure.supxlabel(f"A size is one rank's block.{net}\n{machine()}", fontsize=8)
    return figure


def _ratios_of(row: Row) -> dict[str, float]:
    return ({"the fastest MPI": row.times_faster(row.mpi)} if row.mpi else {}) | {"gloo": row.times_faster("gloo")}


def _draw_panel(axes: Axes, rows: Mapping[Cell, Row]) -> None:
    for place, row in enumerate(rows.values()):
        ratios = _ratios_of(row)
        width = 0.84 / len(ratios)
        for turn, (peer, ratio) in enumerate(ratios.items()):
            at = place - 0.42 + (turn + 0.5) * width
            bars = axes.bar(at, ratio - 1, width, bottom=1, color=_COLOURS[peer])
            label = (
                f"{min(ratio, 0.99):.2f}" if ratio < 1 else f"{ratio:.{2 if ratio < 2 else 1 if ratio < 10 else 0}f}"
            )
            axes.bar_label(bars, [label], fontsize=8, padding=1)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(rows)), [size_name(cell.nbytes) if cell.nbytes else "" for cell in rows], fontsize=8)
    axes.set_xlim(-0.5 - _MARGIN, len(rows) - 0.5 + _MARGIN)
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _times(rows: Sequence[Row]) -> Figure:
    figure = Figure(figsize=(8, 1.2 + 0.62 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = {}
    for place, row in enumerate(rows):
        times = {"shoal": row.seconds, **dict(sorted(row.peers.items(), key=lambda peer: peer[1]))}
        height = 0.84 / len(times)
        for turn, (name, seconds) in enumerate(times.items()):
            at = place - 0.42 + (turn + 0.5) * height
            bars[name] = axes.barh(at, seconds, height, color=_COLOURS.get(name, "#b05050"))
            ratio = f"  ({seconds / row.seconds:.1f}x)" if turn else ""
            axes.annotate(f" {duration(seconds)}{ratio}", (seconds, at), va="center", fontsize=8)
    axes.set_yticks(range(len(rows)), [row.case for row in rows])
    axes.set(xscale="log", xlabel="seconds a call (log scale; shorter is faster)")
    axes.set_xlim(right=axes.get_xlim()[1] * 6)
    axes.set_title(f"shoal bench\n{machine()}", fontsize=9)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(bars.values(), bars.keys(), frameon=False)
    return figure
