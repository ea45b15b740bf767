"""`shoal run --summary`: each rank keeps its totals in a file, and the launcher of host 0 words those of all hosts."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from shoal import _wording
from shoal._diagnosis import costs, straggler, totals
from shoal._diagnosis.totals import Totals
from shoal._net import records


class RankSummary(records.Message):
    """A process leaves one for each time that it joins a job."""

    process: str  # its host and pid
    machine: str
    rank: int | None
    totals: Totals
    timings: list[straggler.Timing]
    is_final: bool  # or it was written while the process ran, which was then killed


def write(folder: Path, node_id: str, summary: RankSummary) -> None:
    draft = folder / f"{node_id}.draft"
    draft.write_bytes(records.encode(summary))
    os.replace(draft, draft.with_suffix(".summary"))


def collect(folder: Path) -> list[RankSummary]:
    """Takes the files out of the folder."""
    found = []
    for path in folder.glob("*.summary"):
        with contextlib.suppress(OSError, ValueError):  # such as from a rank with another version of shoal
            found.append(records.decode(path.read_bytes(), RankSummary))
            path.unlink()
    return found


def render(summaries: Sequence[RankSummary], world_size: int) -> str:
    if not summaries:
        return (
            "shoal: no summary, as no rank left its totals. It covers Python ranks that use a process group or RPC.\n"
        )
    by_process: dict[str, Totals] = {}
    timings: dict[int, list[straggler.Timing]] = {}
    for each in summaries:
        known = by_process.get(each.process, Totals(0, []))
        lines = totals.merge([*known.lines, *each.totals.lines])
        by_process[each.process] = Totals(known.seconds + each.totals.seconds, lines)
        if each.rank is not None:
            timings[each.rank] = sorted([*timings.get(each.rank, []), *each.timings], key=lambda t: t.start_ns)
    count = len(by_process)
    head = f"{count} of {world_size} ranks" if count < world_size else f"{count} rank{'s' * (count != 1)}"
    text = [f"shoal: summary of {head}", costs.render(totals.of_job(list(by_process.values())))]
    if slowest := straggler.find(timings, len({each.machine for each in summaries}) == 1):
        own = {each.process for each in summaries if each.rank == slowest["rank"]}
        text.append(f"The others waited for {costs.straggler(slowest)}.{_cost_of_the_run(by_process, own)}")
    elif sum(map(bool, timings.values())) > 1:
        text.append("The recent collectives show no straggler.")
    if killed := [each.rank for each in summaries if not each.is_final and each.rank is not None]:
        text.append(f"The last seconds of {_wording.ranks(killed)} are missing.")
    return "\n".join(text) + "\n"


def _cost_of_the_run(by_process: dict[str, Totals], stragglers: set[str]) -> str:
    waiting = {process: totals.total(each.lines).waiting_s or 0 for process, each in by_process.items()}
    others = [process for process in by_process if process not in stragglers]
    if not others:
        return ""
    extra_s = sum(waiting[process] for process in others) / len(others) - sum(map(waiting.__getitem__, stragglers))
    run_s = sum(by_process[process].seconds for process in others) / len(others)
    if extra_s <= 0 or not run_s:
        return ""
    extra, share = costs.duration(extra_s), costs.percent(extra_s, run_s)
    return f"\nOver the whole run they waited {extra} longer than it did, {share} of their time."
