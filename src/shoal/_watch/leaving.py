"""What a rank does as it leaves watched groups, so that the first cause of a failure is the one that is named.

gloo raises on every rank when one has gone. So a rank that leaves with an error first looks for a cause elsewhere:
calls that differ, a rank that has left, or one that never came. Only if there is none does it name itself.
"""

import asyncio
import time
from collections.abc import Callable, Sequence

from shoal._core import hooks
from shoal._diagnosis import losses
from shoal._diagnosis.groups import TrackedGroup
from shoal._diagnosis.monitor import Monitor
from shoal._errors import Fault, with_culprits
from shoal._mesh.node import Node
from shoal._watch.comparison import Comparison
from shoal._watch.log import WatchedLog
from shoal._watch.verdicts import Verdicts

_NEWS_ARRIVES_S = 0.25
_VERDICT_COMES_S = 1.0
_ANSWER_S = 1.0
_CAUSE_WITHIN_S = 10.0
_TIMED_OUT_SHARE = 0.95


class Leaving:
    """Runs on the mesh's thread."""

    def __init__(self, node: Node, monitor: Monitor, comparison: Comparison, verdicts: Verdicts) -> None:
        self._node = node
        self._monitor = monitor
        self._comparison = comparison
        self._verdicts = verdicts
        self._examined: BaseException | None = None

    async def examine(self, logs: Sequence[WatchedLog], error: BaseException | None) -> None:
        """Has the last calls compared, and an error's cause reported. Give it all open logs if there is an error."""
        failing = isinstance(error, Exception)
        if failing and error is self._examined:  # each group's shutdown comes here
            return
        self._examined = error if failing else None
        await asyncio.gather(*(self._comparison.settle(log, failing=failing) for log in logs))
        if logs and isinstance(error, RuntimeError) and not self._cause(logs[0].job, error):
            await self._look_for_cause(logs, error)

    def leave(self, log: WatchedLog, error: BaseException | None, *, aborted: bool, in_handler: bool) -> None:
        if cause := self._cause(log.job, error):
            error = cause.error()
        self._monitor.leave(log, error, aborted=aborted, in_handler=in_handler and not cause)

    async def confess(self, log: WatchedLog, error: Exception) -> None:
        """Names this rank, which has left the group and is ending with this error, unless a cause is known."""
        group = self._monitor.groups.find(log.id)
        is_explained = self._cause(log.job, error) or any(with_culprits(error))  # by one of shoal's own groups
        if group and len(log.members) > 1 and not is_explained:
            self._monitor.notices.fail_by_id(log.id, losses.explain_own_error(log, error))
            await _until(lambda: not group.failing, _VERDICT_COMES_S)
            self._monitor.write_trace(log.job)

    def _cause(self, job: int, error: BaseException | None) -> Fault | None:
        if error is None or job not in self._verdicts.latest:
            return None
        fault, said_at = self._verdicts.latest[job]
        if fault.kind in ("PeerLost", "Deadlock"):  # which a job does not get over
            return fault
        call = hooks.last_failed()
        was_blocked = call is not None and time.time_ns() - call.end_ns < _CAUSE_WITHIN_S * 1e9
        return fault if was_blocked or time.monotonic() - said_at < _CAUSE_WITHIN_S else None

    async def _look_for_cause(self, logs: Sequence[WatchedLog], error: RuntimeError) -> None:
        def is_explained() -> bool:
            for log in logs:
                group = self._monitor.groups.open[log.id]
                absentee = _find_leaver(group)
                fault = losses.find_crash(group, self._node.liveness)
                if fault := fault or (None if absentee is None else losses.explain(group, absentee)):
                    self._monitor.notices.fail(log, fault)
                    return True
            return bool(self._cause(logs[0].job, error))

        for log in logs:
            log.is_failing = True
        try:
            if await _until(is_explained, _NEWS_ARRIVES_S) or await self._explain_timeout(logs):
                await _until(lambda: bool(self._cause(logs[0].job, error)), _VERDICT_COMES_S)
        finally:
            for log in logs:
                log.is_failing = False

    async def _explain_timeout(self, logs: Sequence[WatchedLog]) -> bool:
        for log in logs:
            for op in log.pending():
                if op.waiters and time.time_ns() - op.start_ns > _TIMED_OUT_SHARE * log.timeout_s * 1e9:
                    fault = await self._monitor.explain_timeout(log, op.id, log.timeout_s, _ANSWER_S)
                    if fault and fault.ranks:
                        self._monitor.notices.fail(log, fault)
                        return True
        return False


def _find_leaver(group: TrackedGroup) -> int | None:
    """A member whose leaving may have failed this rank's last op. It may have left that op unfinished, too."""
    ops = [op for op in group.log.pending() if op.waiters]
    needed = [rank for op in ops if (rank := losses.find_absentee(group, op)) is not None]
    needed += [rank for rank in group.left if ops and losses.has_failed(group, rank)]
    needed += [rank for rank in group.left if any(op.failed and op.is_collective for op in ops)]
    return next((rank for rank in needed if rank != group.log.rank), None)


async def _until(condition: Callable[[], bool], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not (met := condition()) and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
    return met
