"""One rank's side of a process group: it starts ops in the engine, waits for them, and turns outcomes into errors."""

import asyncio
import functools
import logging
import math
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence

from shoal import _errors, _settings
from shoal._collectives.layout import topology_of
from shoal._collectives.plan import PEER
from shoal._collectives.planner import make_plan
from shoal._core import engine
from shoal._core.engine import PENDING
from shoal._diagnosis.monitor import Monitor
from shoal._group.oplog import FAILED, AsyncOp, EngineLog, StartedOp, encode
from shoal._lifecycle import exits
from shoal._mesh.node import Node
from shoal._signature import Signature, fingerprint

Addresses = tuple[int, ...]  # of a collective's buffers, as its plan numbers them

_CACHED_PLANS = 512
_EXPLAIN_TIMEOUT_S = 0.25
_WATCH_AFTER_S = 0.25
_DRAIN_PROBE_S = 0.2

_log = logging.getLogger("shoal")


class Group:
    """Open once it is made."""

    def __init__(self, node: Node, log: EngineLog) -> None:
        self.node = node
        self.log = log
        self.id, self.rank, self.size = log.id, log.rank, len(log.members)
        self.subgroups: Counter[tuple[str, tuple[int, ...]]] = Counter()  # how often each has been made from it
        self.held: dict[AsyncOp, None] = {}  # calls that have returned to their caller, and have yet to start
        self.left_in_handler = False  # it was shut down while an exception was being handled
        self.after_shutdown: list[Callable[[], None]] = []
        self.plan = functools.lru_cache(_CACHED_PLANS)(self._prepare)
        self.poll = node.engine.poll
        self._engine = node.engine
        self._monitor = Monitor.of(node)
        self._unsettled = log.unsettled
        self._topology = topology_of([peer.info for peer in log.members])
        self._shutting_down = threading.Lock()
        self._closed = False
        self._watch_due = False
        self._engine.open_channel(self.id, [peer.index for peer in log.members], _settings.checks_lines())
        node.loop.call(self._open)

    def run(self, plan: engine.Plan, addresses: Addresses) -> None:
        """Runs a collective to its end, on the caller's thread."""
        try:
            outcome = self._engine.run(self.id, plan, addresses)
        except BaseException as error:
            self.on_interruption(error)
            raise
        if outcome:
            raise self.error(outcome)

    def start(
        self, runs: Sequence[tuple[engine.Plan, Addresses]], handle: StartedOp, caller: engine.Caller | None = None
    ) -> None:
        """Collectives finish in order, and none succeeds after one has failed, so the handle follows the last.

        `caller` is for a call that was held back, and so is not on this thread's stack.
        """
        try:
            for plan, addresses in runs:
                op = self._engine.start(self.id, plan, addresses, caller)
            self._track(op, handle)
        except BaseException as error:
            self.on_interruption(error)
            raise

    def transfer(
        self, is_send: bool, rank: int, tag: int, dtype: engine.Dtype, address: int, nbytes: int, handle: StartedOp
    ) -> None:
        """Starts a send or a recv. A recv's rank may be `engine.ANY_RANK`."""
        self.connect(rank)
        start = self._engine.send if is_send else self._engine.recv
        try:
            self._track(start(self.id, rank, tag, dtype, address, nbytes), handle)
        except BaseException as error:
            self.on_interruption(error)
            raise

    def connect(self, rank: int) -> None:
        """Dials the other side of a send or recv."""
        if rank != engine.ANY_RANK:
            self.node.connect(self.log.members[rank])

    def wait(self, op: engine.Op, timeout_s: float = math.inf, *, fatal: bool = False) -> None:
        """Returns once the op has an outcome. A `fatal` timeout fails the group; any other only raises."""
        if self._engine.wait(op, timeout_s) != PENDING:
            return
        loop = self.node.loop
        if fault := loop.run(self._monitor.explain_timeout(self.log, op.id, timeout_s, _EXPLAIN_TIMEOUT_S)):
            if not fatal:
                raise fault.error()
            loop.call(self._monitor.notices.fail, self.log, fault)
            self._engine.wait(op, math.inf)  # the fault may take a moment to arrive

    def watch_transfers(self) -> None:
        """Has diagnosis look at the pending sends and recvs soon, as one has a new `Interest`."""

        async def wake_later() -> None:  # one wake-up serves many calls
            await asyncio.sleep(_WATCH_AFTER_S)
            self._watch_due = False
            self._monitor.on_stall()

        if not self._watch_due:
            self._watch_due = True
            self.node.loop.spawn(wake_later())

    def forget(self, op: engine.Op) -> None:
        self._unsettled.pop(op.id, None)

    def error(self, outcome: int) -> Exception:
        """A new exception for an op that did not succeed."""
        name = self.log.name
        if fault := self.log.fault_of(outcome):
            self._monitor.note_raised(self.log, fault)
            return fault.error()
        if outcome == engine.OUT_OF_MEMORY:
            error = MemoryError(
                f'shoal could not allocate memory for a call on group "{name}", so the group has failed. '
                "Free some memory, or raise the limit on this process."
            )
            self._abandon(error)
            return error
        if outcome == engine.INTERRUPTED:
            return _errors.Error(
                f'a collective of group "{name}" was interrupted, so its ranks are out of step. '
                "Destroy the group, or call shoal.regroup()."
            )
        return _errors.Error(f'group "{name}" has been destroyed')

    def on_interruption(self, error: BaseException) -> None:
        """A signal handler has raised, perhaps while an op is running whose buffers nothing keeps alive."""
        if not isinstance(error, _errors.Error) and not self.node.inherited:
            self._abandon(error)

    def abort(self) -> None:
        """Fails the pending ops, from any thread, and ends the group."""
        if not self._closed and not self.node.inherited:
            self._abandon(None)
            self.shutdown()

    def shutdown(self, *, exiting: bool = False) -> None:
        """Lets pending collectives and sends finish first, unless the process or the job is known to be failing.

        Inside `except` or `finally` that is not known: the program may go on, or may be about to crash.
        """
        if self.node.inherited or not self._shutting_down.acquire(blocking=False):
            return
        error = exits.exception_in_flight()
        in_handler = error is not None and error is sys.exception() and not (exiting or isinstance(error, SystemExit))
        self.left_in_handler = in_handler and not any(_errors.with_culprits(error))
        try:
            if error is None or self.left_in_handler:
                self._drain(error)
        finally:
            self._closed = True
            if not self.node.closed:
                if isinstance(error, Exception) and not self.log.fault and self.log.parted():
                    self.node.loop.run(self._monitor.notices.warn_of_parting(self.log))
                self.node.loop.call(self._close, exits.exception_in_flight())
            for handle in list(self._unsettled.values()):
                if handle.group_id == self.id:
                    handle.settle()
            for callback in reversed(self.after_shutdown):
                callback()

    def _open(self) -> None:
        self.node.on_op_event.append(self._on_event)
        self._monitor.open(self.log)

    def _close(self, error: BaseException | None) -> None:
        self.node.on_op_event.remove(self._on_event)
        self._monitor.leave(self.log, error, in_handler=self.left_in_handler)
        self._engine.close_channel(self.id)
        self._monitor.close(self.log)
        if isinstance(error, Exception) and self.size > 1 and not self.left_in_handler:
            self._monitor.write_trace(self.log.job)

    def _on_event(self, event: engine.Event) -> None:
        if event.type == "mismatch":
            self._monitor.on_mismatch(self.log, event.op, self.node.peers[event.peer], event.number)
        else:
            self._monitor.on_stall()

    def _prepare(self, signature: Signature) -> engine.Plan:
        """Compiles the plan, and dials the peers that it needs."""
        plan = make_plan(self._topology, self.rank, signature)
        steps = [step for stage in (*plan.opening, *plan.body) for step in stage]
        for rank in {place.number for s in steps for place in (s.target, *s.sources) if place.where == PEER}:
            self.node.connect(self.log.members[rank])
        op = "sum" if signature.op in ("avg", "premul_sum") else signature.op
        return engine.Plan(
            encode(signature),
            fingerprint(signature.common()),
            plan.opening,
            plan.body,
            plan.stride,
            plan.lanes,
            plan.paced,
            plan.held_bytes,
            (signature.dtype, op, engine.vector_path()) if op else None,
            signature.kind,
            signature.nbytes,
        )

    def _track(self, op: engine.Op, handle: StartedOp) -> None:
        if not op.id:  # the group had failed before
            raise self.error(op.outcome)
        handle.op = op
        self._unsettled[op.id] = handle
        if op.outcome != PENDING:  # the completion thread may have looked for it too early, or not been told
            handle.settle()

    def _abandon(self, cause: BaseException | None) -> None:
        """Fails what is pending here, and tells the other members that they wait in vain."""
        log = self.log
        self.node.failed = True
        self.node.loop.call_soon(functools.partial(self._monitor.leave, log, cause, aborted=True))
        if not log.fault and cause is None:
            log.fault = _errors.Fault("Error", [], f'group "{log.name}" was aborted on this rank')
        self._engine.fail_channel(self.id, FAILED if log.fault else engine.INTERRUPTED)

    def _drain(self, error: BaseException | None) -> None:
        """A callback, or a call that was held back, may start more ops meanwhile."""
        guard = self.node.loop.submit(self._give_up_if_awaited(error)) if error else None
        try:
            while True:
                ops = [op for op in self.log.pending() if op.signature.kind != "recv" and op.id in self._unsettled]
                for op in ops:
                    try:
                        if handle := self._unsettled.get(op.id):
                            handle.wait()
                    except (RuntimeError, MemoryError) as failure:
                        return _log.warning("shoal: %s at %s never finished: %s", op.describe(), op.site, failure)
                if not ops and not (held := list(self.held)):
                    return
                for handle in () if ops else held:
                    handle.drive()
                    self.held.pop(handle, None)
        finally:
            if guard:
                guard.cancel()

    async def _give_up_if_awaited(self, error: BaseException) -> None:
        """If this rank is crashing, others may be blocked on calls that it will never make. They must hear of it."""
        found: set[tuple[str, int]] = set()
        while True:
            await asyncio.sleep(_DRAIN_PROBE_S)
            earlier, found = found, await self._monitor.find_vain_waits(self.log)
            if earlier & found:
                self._monitor.leave(self.log, error, in_handler=True)
                return self._engine.fail_channel(self.id, engine.CLOSED)


def transfer_dtype(name: str, itemsize: int) -> engine.Dtype:
    """The element type of a send or recv, for `Group.transfer`."""
    return engine.Dtype(encode(Signature("", name, itemsize)), fingerprint(name) >> 32)
