"""Shows a benchmark's rows: as text, as JSON and as a plot."""

import importlib.metadata
import json
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from shoal import _host
from shoal._bench import WRAPPER, Options, Row
from shoal._core.engine import vector_path
from shoal._version import __version__

FORMAT_VERSION = 1
_CASE_WIDTH = 52
_PLOTTED = "2 ranks, all_reduce "
_COLOURS = {"shoal": "#0b6e99", "Open MPI": "#e0a030", "gloo": "#9a9a9a"}


def machine() -> str:
    model = re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cpu = model[1] if model else platform.machine()
    torch = importlib.metadata.version("torch")
    return f"shoal {__version__}, torch {torch}, {_host.cores()} cores of {cpu} ({vector_path()})"


def duration(seconds: float) -> str:
    unit, scale = next(
        (unit, scale) for unit, scale in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)) if seconds >= scale or unit == "µs"
    )
    return f"{float(f'{seconds / scale:.3g}'):g} {unit}"


def beside(row: Row, peer: str) -> str:
    return f"{peer} {duration(row.peers[peer])} = {row.times_faster(peer):.2f}x"


def ratio(row: Row, peer: str) -> str:
    """For a table: bold where shoal is behind."""
    times = row.times_faster(peer)
    return f"**{min(times, 0.99):.2f}**" if times < 1 else f"{times:.{2 if times < 10 else 0}f}"


def line(row: Row) -> str:
    if not row.seconds:
        return f"  {row.case:{_CASE_WIDTH}} {row.note}"
    peers = [beside(row, peer) for peer in row.peers if peer != WRAPPER]
    if WRAPPER in row.peers:
        peers.insert(0, f"net {duration(row.net_seconds)}")
    note = f"\n      {row.note}" if row.note else ""
    return f"  {row.case:{_CASE_WIDTH}} {duration(row.seconds):>8}   {'; '.join(peers)}{note}"


def markdown(head: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(words)} |" for words in (head, ["---"] * len(head), *lines))


def write_json(path: Path, suites: Mapping[str, Sequence[Row]], options: Options) -> None:
    def fields(row: Row) -> dict[str, object]:
        return {"case": row.case, "seconds": row.seconds, "peers": row.peers, "note": row.note, "targets": {}}

    record = {
        "version": FORMAT_VERSION,
        "machine": machine(),
        "options": {"quick": options.quick, "rewrite": options.rewrite, "only": options.only},
        "suites": {suite: [fields(row) for row in rows] for suite, rows in suites.items()},
    }
    path.write_text(json.dumps(record, indent=1) + "\n")


def write_plot(path: Path, rows: Sequence[Row]) -> None:
    """The two-rank all_reduce if it was measured, and otherwise every row that has a peer."""
    from matplotlib.figure import Figure

    headline = [row for row in rows if row.case.startswith(_PLOTTED)]
    shown = headline or [row for row in rows if row.seconds and row.peers]
    figure = Figure(figsize=(8, 1.2 + 0.62 * len(shown)), layout="constrained")
    axes = figure.subplots()
    bars = {}
    for place, row in enumerate(shown):
        times = {"shoal": row.seconds, **dict(sorted(row.peers.items(), key=lambda peer: peer[1]))}
        height = 0.84 / len(times)
        for turn, (name, seconds) in enumerate(times.items()):
            at = place - 0.42 + (turn + 0.5) * height
            bars[name] = axes.barh(at, seconds, height, color=_COLOURS.get(name, "#b05050"))
            ratio = f"  ({seconds / row.seconds:.1f}x)" if turn else ""
            axes.annotate(f" {duration(seconds)}{ratio}", (seconds, at), va="center", fontsize=8)
    axes.set_yticks(range(len(shown)), [row.case.removeprefix(_PLOTTED) for row in shown])
    axes.set(xscale="log", xlabel="seconds a call (log scale; shorter is faster)")
    axes.set_xlim(right=axes.get_xlim()[1] * 6)
    axes.set_title(f"{'all_reduce of float32 on two ranks' if headline else 'shoal bench'}\n{machine()}", fontsize=9)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(bars.values(), bars.keys(), frameon=False)
    figure.savefig(path, dpi=110)
