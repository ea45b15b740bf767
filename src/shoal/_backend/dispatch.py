"""Starts the ops of a call whose arguments have been checked, and gives the call its `Work`."""

from collections.abc import Sequence
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from shoal._backend import arguments, order
from shoal._backend.calls import Prepared
from shoal._backend.native_work import NativeWork
from shoal._backend.staging import Staging
from shoal._backend.work import Batch, Done, Work
from shoal._core import engine
from shoal._diagnosis.monitor import Monitor
from shoal._group.group import Addresses, Group, transfer_dtype
from shoal._torch import callbacks, functional
from shoal._torch import process_group as private
from shoal._torch.spans import Span

Runs = Sequence[tuple[engine.Plan, Addresses]]

DTYPES = {dtype: transfer_dtype(name, dtype.itemsize) for dtype, name in arguments.DTYPE_NAMES.items()}


def numbered(parts: Sequence[Prepared]) -> Sequence[Prepared]:
    """Marks the collectives of a coalesced call as its parts."""
    if len(parts) == 1:
        return parts
    return [(msgspec.structs.replace(s, part=(n, len(parts))), at) for n, (s, at) in enumerate(parts, 1)]


class Dispatcher:
    """For one group. `backend_name` is the prefix of its events in torch.profiler."""

    def __init__(self, group: Group, backend_name: str) -> None:
        Monitor.of(group.node).reporter.find_free_agents = callbacks.describe_pending
        self.group = group
        self._backend_name = backend_name
        self._batches: list[list[Work]] = []  # one while a `_coalescing_manager` block is open
        self._unfinished: dict[Work, Staging] = {}  # collectives, oldest first
        self._with_copies: dict[Work, None] = {}  # those of them that go through a copy
        self.obstacles = self._batches, self._with_copies  # the native entry serves only while these are empty

    def collective(
        self, parts: Sequence[Prepared], staging: Staging, outputs: Sequence[torch.Tensor], opts: Any
    ) -> dist.Work:
        """Starts the collectives of one call. Only a call that torch marks as blocking waits here."""
        parts = numbered(parts)
        if staging.has_copies:
            self._list_native_calls()
        group, blocking = self.group, not getattr(opts, "asyncOp", True)
        limit_s = arguments.timeout_s(getattr(opts, "timeout", None))
        may_wait = order.queue or self._with_copies or (staging.has_copies and self._unfinished)
        if not parts or (blocking and not (limit_s or may_wait or private.is_profiling())):
            staging.load()
            for signature, addresses in parts:
                group.run(group.plan(signature), addresses)
            staging.finish()
            (done := Done()).outputs = outputs
            return done
        work = self._new_work(parts[0][0].kind, staging, outputs)
        work.limit_s = limit_s
        return self._start([(group.plan(signature), at) for signature, at in parts], work, staging, blocking)

    def work_for(self, op: engine.Op, staging: Staging, outputs: Sequence[torch.Tensor]) -> Work:
        """For an op that the native entry has started."""
        work = Work(self.group, staging, outputs)
        work.op, work.listed_in = op, (self._unfinished,)
        work.is_transfer, work.is_recv = op.type != "collective", op.type == "recv"
        return work

    def await_writers_of(self, tensor: torch.Tensor) -> None:
        """For a call that must read this very tensor before it can start, as a sparse all_reduce does."""
        self._list_native_calls()
        for work in self._unfinished.copy():
            if any(output is tensor for output in work.outputs):
                work.drive()

    def transfer(self, kind: str, tensor: torch.Tensor, rank: int, tag: int) -> dist.Work:
        """Starts a send or a recv."""
        staging, is_send = Staging(), kind == "send"
        # A recv's tensor is an input too, since a shorter send leaves the rest of it as it was.
        address = staging.input(tensor) if is_send else staging.output(tensor, is_input=True)
        tag, work = arguments.tag(tag), self._new_work(kind, staging, [tensor])
        work.is_transfer, work.is_recv = True, not is_send
        staging.load()
        self.group.transfer(is_send, rank, tag, DTYPES[tensor.dtype], address, tensor.nbytes, work)
        for batch in self._batches:
            batch.append(work)
        return work

    def begin_batch(self) -> None:
        self._batches[:] = [[]]

    def end_batch(self) -> dist.Work:
        return Batch(self._batches.pop() if self._batches else [])

    def _list_native_calls(self) -> None:
        """Adds the native entry's collectives to `_unfinished`, which only a call with copies needs."""
        for handle in self.group.log.unsettled.copy().values():
            if isinstance(handle, NativeWork) and handle.is_collective_of(self.group):
                work = handle.general()
                if (staging := work.staging) is not None:
                    self._unfinished[work] = staging
                    if work.done():  # on another thread, too early to take it out
                        self._unfinished.pop(work, None)

    def _start(self, runs: Runs, work: Work, staging: Staging, blocking: bool) -> Work:
        needs = self._in_the_way_of(staging) if staging.has_copies or self._with_copies else ()
        if not needs:
            staging.load()
        self._unfinished[work], work.listed_in = staging, (self._unfinished, self._with_copies)
        if staging.has_copies:
            self._with_copies[work] = None
        try:
            if not ((needs or order.queue) and self._hold(runs, work, staging, needs)):
                self.group.start(runs, work)
        except BaseException:
            for works in work.listed_in:
                works.pop(work, None)
            raise
        for batch in self._batches:
            batch.append(work)
        if functional.graphs_await_works():
            work.offer_to_graphs()
        if blocking:
            work.wait()
        return work

    def _in_the_way_of(self, staging: Staging) -> list[Work]:
        """The earlier calls that this one must wait for. The engine keeps ops in order, but not their copies."""
        found, extents = [], staging.extents()
        for work, earlier in reversed(self._unfinished.copy().items()):
            if not (staging.has_copies or earlier.has_copies):
                continue
            theirs = earlier.extents()
            if any(start < other_end and other < end for start, end in extents for other, other_end in theirs):
                found.append(work)
                if earlier.has_copies and extents == theirs:  # that one waits for the rest
                    break
        return found

    def _hold(self, runs: Runs, work: Work, staging: Staging, needs: Sequence[Work]) -> bool:
        """False if it is the call's turn already."""
        group, caller = self.group, engine.Caller()

        def start() -> None:
            try:
                staging.load()
                group.start(runs, work, caller)
            except BaseException as error:  # also from a signal handler
                work.fail_to_start(error if isinstance(error, Exception) else group.error(engine.INTERRUPTED))
                if not isinstance(error, Exception):
                    raise
            finally:
                group.held.pop(work, None)

        work.held = order.call_entry(id(group), group.log.name, needs, start)
        group.held[work] = None
        if order.hold(work.held):
            return True
        work.held = None
        del group.held[work]
        return False

    def _new_work(self, kind: str, staging: Staging, outputs: Sequence[torch.Tensor]) -> Work:
        work = Work(self.group, staging, outputs)
        if private.is_profiling():
            name = f"{self._backend_name}:{kind.replace(' ', '_')}"
            work.span = Span(name, staging.inputs(outputs), self.group.node.loop.call)
        return work
