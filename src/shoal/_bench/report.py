"""Shows a benchmark's rows: as text, as Markdown and as JSON."""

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
