"""Measures the time that real work spends in communication, on any backend and in the same way."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shoal._torch.process_group import PythonGroup

COLLECTIVES = (
    "allreduce",
    "allreduce_coalesced",
    "allgather",
    "all_gather_single",
    "all_gather_single_coalesced",
    "allgather_into_tensor_coalesced",
    "_allgather_base",
    "reduce_scatter_single",
    "reduce_scatter_single_coalesced",
    "reduce_scatter_tensor_coalesced",
    "_reduce_scatter_base",
    "all_to_all_single",
    "alltoall_base",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "barrier",
)


class CommunicationTime(NamedTuple):
    """Seconds, as the mean over the ranks."""

    communicating: float  # from the last rank's entry into a collective to the end of it
    waiting: float  # for that last rank


class Stopwatch(PythonGroup):
    """Passes each collective to another group, and waits for it. So nothing overlaps, and all of its time shows."""

    def __init__(self, options: Any, inner: dist.ProcessGroup) -> None:
        super().__init__(options.store, options.group_rank, options.group_size, "stopwatch", options.group_id)
        self.inner = inner
        self.spans: list[tuple[float, float]] = []

    @classmethod
    def around(cls, inner: dist.ProcessGroup) -> "Stopwatch":
        dist.Backend.register_backend("stopwatch", cls, extended_api=True, devices=["cpu"])
        return dist.new_group(backend="stopwatch", pg_options=inner)

    def read(self) -> CommunicationTime:
        """The time since the last reading. All ranks call this, and share one host's clock."""
        own, self.spans = torch.tensor(self.spans, dtype=torch.float64), []
        spans = [torch.empty_like(own) for _ in range(self.size())]
        dist.all_gather(spans, own)
        entered, ended = torch.stack(spans).unbind(-1)
        last = entered.amax(0)
        return CommunicationTime(
            (ended - last).clamp(min=0).mean(0).sum().item(), (last - entered).mean(0).sum().item()
        )


def _timed(name: str) -> Callable[..., dist.Work]:
    def call(self: Stopwatch, *args: Any, **kwargs: Any) -> dist.Work:
        start = time.monotonic()
        work = getattr(self.inner, name)(*args, **kwargs)
        if work is not None:
            work.wait()
        self.spans.append((start, time.monotonic()))
        return work

    return call


for _name in COLLECTIVES:
    setattr(Stopwatch, _name, _timed(_name))
