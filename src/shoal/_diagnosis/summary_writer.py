"""Keeps this process's file for `shoal run --summary` up to date."""

import asyncio
import logging
from pathlib import Path

from shoal._diagnosis import summary, timeline
from shoal._diagnosis.reporter import Reporter
from shoal._diagnosis.reports import Query
from shoal._mesh.node import Node

_FIRST_S, _EVERY_S = 1.0, 5.0

_log = logging.getLogger("shoal")


async def keep_writing(node: Node, reporter: Reporter, folder: Path) -> None:
    """Writes when the node closes, which cancels this, and before that now and then, in case the process is killed."""

    def write(*, is_final: bool) -> None:
        ranks = 1 + len(node.peers.others())
        report = reporter.report(Query(history=timeline.history_for(ranks, 2048 if is_final else 256), totals=True))
        assert report.totals
        peer, timings = report.peer, timeline.timings(timeline.calls_of(report), report.time_ns)
        own = summary.RankSummary(
            f"{peer.host} {peer.pid}", peer.machine, report.rank, report.totals, timings, is_final
        )
        summary.write(folder, report.id, own)

    try:
        try:
            await asyncio.sleep(_FIRST_S)
            while True:
                write(is_final=False)
                await asyncio.sleep(_EVERY_S)
        except asyncio.CancelledError:
            write(is_final=True)
            raise
    except OSError as error:
        _log.warning("shoal: could not write this rank's totals for the summary: %s", error)
