"""A group's life, and how it starts ops. The calls that torch makes on it are in group.py."""

import logging
import math
import threading
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shoal import _errors
from shoal._backend import arguments
from shoal._backend.calls import Prepared
from shoal._backend.runtime import Runtime
from shoal._backend.work import Batch, Done, Memory, Work
from shoal._collectives.communicator import Communicator
from shoal._core.engine import PENDING, Op, Plan
from shoal._diagnosis.channel import Channel
from shoal._diagnosis.reports import describe, to_call
from shoal._lifecycle import exits
from shoal._mesh.join import Roster
from shoal._torch import functional
from shoal._torch import process_group as private
from shoal._torch.spans import Span

DONE = Done()

_log = logging.getLogger("shoal")


class Group(private.GroupBase):
    """Takes over one use of the runtime, and gives it back at shutdown."""

    def __init__(
        self,
        runtime: Runtime,
        channel: Channel,
        roster: Roster | None,
        store: dist.Store,
        backend: str,
        name: str,
    ) -> None:
        super().__init__(store, channel.rank, len(channel.peers), backend, name)
        self.channel = channel
        self.subgroups: Counter[tuple[str, tuple[int, ...]]] = Counter()  # how often each has been made
        self._runtime = runtime
        self._roster = roster
        self._engine = channel.node.engine
        self._plan = Communicator(channel).plan
        self._batch: list[Work] | None = None
        self._shutting_down = threading.Lock()
        runtime.groups[self] = None
        functional.add_kernels()

    def setGroupDesc(self, desc: str) -> None:
        super().setGroupDesc(desc)
        if desc not in ("undefined", "default_pg"):
            self.channel.name = desc

    def set_timeout(self, timeout: timedelta) -> None:
        self.channel.timeout_s = arguments.timeout_s(timeout) or math.inf

    def collectives_started(self) -> int:
        return self._engine.counts(self.channel.id)[0]

    def begin_batch(self) -> None:
        self._batch = []

    def end_batch(self) -> dist.Work:
        works, self._batch = self._batch or [], None
        return Batch(works)

    def abort(self) -> None:
        """Fails the group's pending works, from any thread, and ends it."""
        if not self.channel.closed and not self.channel.node.inherited:
            self.channel.abort()
            self.shutdown()

    def shutdown(self) -> None:
        """Lets pending collectives and sends finish first, unless an exception is on its way up."""
        if self.channel.node.inherited or not self._shutting_down.acquire(blocking=False):
            return
        try:
            if exits.exception_in_flight() is None:
                self._drain()
        finally:
            self.channel.close()
            for work in self._unsettled():
                work.settle()
            if self._roster:
                self._roster.close()
            del self._runtime.groups[self]
            self._runtime.release()

    def _unsettled(self) -> list[Work]:
        return [work for work in list(self._runtime.unsettled.values()) if work.channel is self.channel]

    def _drain(self) -> None:
        records = {record.id: record for record in self._engine.pending()}
        for work in self._unsettled():
            if work.is_recv or work.op.id not in records:
                continue
            try:
                work.wait()
            except RuntimeError as error:
                call = to_call(records[work.op.id], self.channel)
                return _log.warning("shoal: %s at %s never finished: %s", describe(call), call["site"], error)

    def _run(self, plan: Plan, addresses: tuple[int, ...]) -> None:
        """Runs a collective on the caller's thread."""
        try:
            outcome = self._engine.run(self.channel.id, plan, addresses)
        except BaseException as error:
            self._on_interruption(error)
            raise
        if outcome:
            raise self.channel.error(outcome)

    def _on_interruption(self, error: BaseException) -> None:
        """A signal handler has raised, perhaps while an op is running whose tensors nothing keeps alive."""
        if not isinstance(error, _errors.Error) and not self.channel.node.inherited:
            self.channel.abort(error)

    def _launch(
        self, parts: Sequence[Prepared], memory: Memory, outputs: Sequence[torch.Tensor], opts: Any
    ) -> dist.Work:
        """Starts the collectives of one call. Only a call that torch marks as blocking waits here."""
        if not parts:
            return DONE
        if len(parts) > 1:
            parts = [(call._replace(shapes=f"({n} of {len(parts)})"), at) for n, (call, at) in enumerate(parts, 1)]
        blocking = not getattr(opts, "asyncOp", True)
        limit_s = arguments.timeout_s(getattr(opts, "timeout", None))
        if blocking and limit_s is None and not private.is_profiling():
            for call, addresses in parts:
                self._run(self._plan(call), addresses)
            memory.finish()
            return DONE
        span = self._open_span(parts[0][0].kind, memory, outputs)
        work = self._start([(self._plan(call), addresses) for call, addresses in parts], memory, outputs, span)
        work.limit_s = limit_s
        if blocking:
            work.wait()
        return work

    def _start(
        self,
        runs: Sequence[tuple[Plan, tuple[int, ...]]],
        memory: Memory,
        outputs: Sequence[torch.Tensor],
        span: Span | None = None,
    ) -> Work:
        """Collectives finish in order, and none succeeds after one has failed: the last one's work speaks for all."""
        try:
            for plan, addresses in runs:
                op = self._engine.start(self.channel.id, plan, addresses)
            work = self._track(op, memory, outputs, span)
        except BaseException as error:
            self._on_interruption(error)
            raise
        if functional.graphs_await_works():
            work.offer_to_graphs()
        return work

    def _open_span(self, kind: str, memory: Memory, outputs: Sequence[torch.Tensor]) -> Span | None:
        if not private.is_profiling():
            return None
        name = f"{private.backend_asked_for(self)}:{kind.replace(' ', '_')}"
        return Span(name, memory.inputs(outputs), self.channel.node.loop.call)

    def _track(self, op: Op, memory: Memory, outputs: Sequence[torch.Tensor], span: Span | None) -> Work:
        if not op.id:  # the group had failed before
            raise self.channel.error(op.outcome)
        work = Work(self.channel, op, memory, outputs, self._runtime.unsettled)
        work.span = span
        self._runtime.unsettled[op.id] = work
        if op.outcome != PENDING:  # the completing thread may have looked for it too early, or not been told
            work.settle()
        if self._batch is not None:
            self._batch.append(work)
        return work
