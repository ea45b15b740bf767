"""Starts the ops of a call whose arguments have been checked, and gives the call its `Work`."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from shoal._backend import arguments
from shoal._backend.calls import Prepared
from shoal._backend.staging import Staging
from shoal._backend.work import DONE, Batch, Memory, Work
from shoal._core import engine
from shoal._group.group import Addresses, Group, transfer_dtype
from shoal._torch import functional
from shoal._torch import process_group as private
from shoal._torch.spans import Span

_DTYPES = {dtype: transfer_dtype(name, dtype.itemsize) for dtype, name in arguments.DTYPE_NAMES.items()}


class Dispatcher:
    """For one group. `backend_name` gives the prefix of its events in torch.profiler."""

    def __init__(self, group: Group, backend_name: Callable[[], str]) -> None:
        self._group = group
        self._backend_name = backend_name
        self._batch: list[Work] | None = None

    def collective(
        self, parts: Sequence[Prepared], memory: Memory, outputs: Sequence[torch.Tensor], opts: Any
    ) -> dist.Work:
        """Starts the collectives of one call. Only a call that torch marks as blocking waits here."""
        if not parts:
            return DONE
        if len(parts) > 1:
            parts = [(msgspec.structs.replace(s, part=(n, len(parts))), at) for n, (s, at) in enumerate(parts, 1)]
        group, blocking = self._group, not getattr(opts, "asyncOp", True)
        limit_s = arguments.timeout_s(getattr(opts, "timeout", None))
        if blocking and limit_s is None and not private.is_profiling():
            for signature, addresses in parts:
                group.run(group.plan(signature), addresses)
            memory.finish()
            return DONE
        work = self._new_work(parts[0][0].kind, memory, outputs)
        work.limit_s = limit_s
        self._start([(group.plan(signature), addresses) for signature, addresses in parts], work)
        if blocking:
            work.wait()
        return work

    def planned(self, plan: engine.Plan, tensor: torch.Tensor, address: int, is_async: bool) -> dist.Work:
        """The fast path: a collective in place on one plain tensor, with no timeout of its own and no profiler."""
        if is_async:
            return self._start([(plan, (address,))], Work(self._group, Staging(), [tensor]))
        self._group.run(plan, (address,))
        return DONE

    def transfer(self, kind: str, tensor: torch.Tensor, rank: int, tag: int) -> dist.Work:
        """Starts a send or a recv."""
        staging, is_send = Staging(), kind == "send"
        # A recv's tensor is an input too, since a shorter send leaves the rest of it as it was.
        address = staging.input(tensor) if is_send else staging.output(tensor, is_input=True)
        tag, work = arguments.tag(tag), self._new_work(kind, staging, [tensor])
        work.is_recv = not is_send
        self._group.transfer(is_send, rank, tag, _DTYPES[tensor.dtype], address, tensor.nbytes, work)
        if self._batch is not None:
            self._batch.append(work)
        return work

    def begin_batch(self) -> None:
        self._batch = []

    def end_batch(self) -> dist.Work:
        works, self._batch = self._batch or [], None
        return Batch(works)

    def _start(self, runs: Sequence[tuple[engine.Plan, Addresses]], work: Work) -> Work:
        self._group.start(runs, work)
        if self._batch is not None:
            self._batch.append(work)
        if functional.graphs_await_works():
            work.offer_to_graphs()
        return work

    def _new_work(self, kind: str, memory: Memory, outputs: Sequence[torch.Tensor]) -> Work:
        work = Work(self._group, memory, outputs)
        if private.is_profiling():
            name = f"{self._backend_name()}:{kind.replace(' ', '_')}"
            work.span = Span(name, memory.inputs(outputs), self._group.node.loop.call)
        return work
