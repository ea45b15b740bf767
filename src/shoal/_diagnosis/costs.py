"""Words a job's totals: the shares of the run, the costliest lines and the straggler. It reads their JSON form."""

import os
from typing import Any

from shoal import _wording

Json = dict[str, Any]

_SHOWN_LINES = 5
_UNKNOWN = "-"


def render(totals: Json) -> str:
    """The shares and the table. Each figure in it is the mean over the ranks that ran the line."""
    if not totals["lines"]:
        return "No rank has finished a call."
    rows = [
        ["LINE", "CALL", "RANKS", "CALLS", "DATA", "TRANSFER", "WAITING"],
        *map(row, totals["lines"][:_SHOWN_LINES]),
    ]
    return f"{shares(totals)}\n{_wording.table([[_wording.printable(cell) for cell in each] for each in rows])}"


def shares(totals: Json) -> str:
    whole, count = totals["seconds"], totals["ranks"]
    parts = [
        f"{percent(totals[name], whole)} {words}"
        for name, words in (("transfer_s", "communicating"), ("waiting_s", "waiting"))
        if name in totals and whole
    ]
    if not parts:
        return f"The average rank made {totals['calls'] / count:,.0f} calls, whose time was not recorded."
    untimed = sum(line["calls"] for line in totals["lines"] if "waiting_s" not in line and "transfer_s" not in line)
    rest = f", not counting {untimed / count:,.0f} calls whose time was not recorded" if untimed else ""
    return f"In {duration(whole / count)}, the average rank spent {' and '.join(parts)}{rest}."


def row(line: Json) -> list[str]:
    count = line["ranks"]
    return [
        short(line["line"]),
        line["call"],
        str(count),
        f"{line['calls'] / count:,.0f}",
        size(line["bytes"] / count) if "bytes" in line else _UNKNOWN,
        *(duration(line[name] / count) if name in line else _UNKNOWN for name in ("transfer_s", "waiting_s")),
    ]


def straggler(slowest: Json) -> str:
    return (
        "rank {rank}: it came last to {came_last} of {collectives} recent collectives, "
        "which cost each of the others {cost}".format(**slowest, cost=duration(slowest["cost_s"]))
    )


def short(site: str) -> str:
    """Without the folder in which the command runs."""
    try:
        return site.removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:  # it has been deleted
        return site


def percent(part: float, whole: float) -> str:
    """Threads that wait side by side can add up to more than the whole."""
    share = min(100, 100 * part / whole)
    return f"{share:.0f}%" if share >= 9.95 else "under 0.1%" if 0 < share < 0.1 else f"{share:.1f}%"


def duration(seconds: float) -> str:
    for unit, length, least in (("h", 3600, 7200), ("min", 60, 120), ("s", 1, 0.9995), ("ms", 1e-3, 0.9995e-3)):
        if seconds >= least:
            return f"{seconds / length:.3g} {unit}" if seconds < 999 * length else f"{seconds / length:,.0f} {unit}"
    return f"{seconds * 1e6:.0f} us"


def size(nbytes: float) -> str:
    power = next((power for power in range(5) if nbytes < 999.5 * 1024**power), 5)
    return f"{nbytes / 1024**power:.3g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"
