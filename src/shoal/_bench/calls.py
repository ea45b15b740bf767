"""A cell's tensors on one rank, its call through torch.distributed, and the check of its result."""

import copy
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from shoal._bench.ranks import largest
from shoal._errors import Error

Call = Callable[[], object]

ROOT = 0
_PERIOD = 61  # of the check's pattern: a prime, so that a misplaced chunk shows, and small enough for bfloat16
_LATE_S = 0.002


class Operands:
    """Every contender works on these same tensors, so all meet the same pages and alignment."""

    def __init__(self, call: str, nbytes: int, dtype: torch.dtype = torch.float32) -> None:
        self.call, self.rank, self.size = call, dist.get_rank(), dist.get_world_size()
        self.partner = self.rank ^ 1  # in a ping-pong; the last of an odd number of ranks has none
        self._length = nbytes // dtype.itemsize
        at_root = self.size if self.rank == ROOT else 0
        blocks = {  # of the input and the output; the other calls work in place
            "reduce_scatter": (self.size, 1),
            "all_gather": (1, self.size),
            "all_to_all": (self.size, self.size),
            "gather": (1, at_root),
            "scatter": (at_root, 1),
            "ping-pong": (1, 1),
        }
        tensors = [torch.zeros(count * self._length, dtype=dtype) for count in blocks.get(call, (1,))]
        self.input, self.output = tensors[0], tensors[-1]

    def out_of_place(self) -> "Operands":
        """The same input, and an output of its own."""
        other = copy.copy(self)
        other.output = torch.zeros_like(self.output)
        return other

    def rewrite(self) -> None:
        self.input.fill_(self.rank + 1)

    def through_torch(self, group: dist.ProcessGroup) -> Call:
        source, target = self.input, self.output
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        calls: dict[str, Call] = {
            "all_reduce": partial(dist.all_reduce, source, group=group),
            "reduce_scatter": partial(reduce_scatter, target, source, group=group),
            "broadcast": partial(dist.broadcast, source, ROOT, group),
            "all_gather": partial(all_gather, target, source, group),
            "all_to_all": partial(dist.all_to_all_single, target, source, group=group),
            "ping-pong": self.ping_pong(
                partial(dist.send, source, self.partner, group), partial(dist.recv, target, self.partner, group)
            ),
            "barrier": partial(dist.barrier, group),
            "reduce": partial(dist.reduce, source, ROOT, group=group),
            "gather": partial(dist.gather, source, self._blocks(target) or None, ROOT, group),
            "scatter": partial(dist.scatter, target, self._blocks(source) or None, ROOT, group),
        }
        return calls[self.call]

    def ping_pong(self, send: Call, recv: Call) -> Call:
        """There and back, within each pair of ranks. Each sends its own input."""
        first, second = (send, recv) if self.rank < self.partner else (recv, send)

        def there_and_back() -> None:
            first()
            second()

        return there_and_back if self.partner < self.size else lambda: None

    def is_right(self, call: Call) -> bool:
        """Makes the call on an input whose values differ by rank, block and position."""
        if self.call == "barrier":
            time.sleep(_LATE_S * (self.rank == ROOT))
            entered = time.monotonic()
            call()
            return time.monotonic() >= largest(entered)
        pattern = torch.arange(_PERIOD, dtype=self.input.dtype).repeat(self._length // _PERIOD + 1)[: self._length]
        self.output.fill_(-1)
        for index, block in enumerate(self._blocks(self.input)):
            torch.add(pattern, self.rank * self.size + index, out=block)
        call()
        for block, terms in zip(self._blocks(self.output), self._meaning(), strict=False):
            offset = sum(rank * self.size + index for rank, index in terms)
            if block.sub_(pattern, alpha=len(terms)).sub_(offset).any():
                return False
        return True

    def _meaning(self) -> list[list[tuple[int, int]]]:
        """For each block of the output that the call defines: the inputs that it sums, as a rank and a block."""
        everyone, own = range(self.size), self.rank
        return {
            "all_reduce": [[(rank, 0) for rank in everyone]],
            "reduce_scatter": [[(rank, own) for rank in everyone]],
            "broadcast": [[(ROOT, 0)]],
            "all_gather": [[(rank, 0)] for rank in everyone],
            "all_to_all": [[(rank, own)] for rank in everyone],
            "ping-pong": [[(self.partner, 0)]] if self.partner < self.size else [],
            "reduce": [[(rank, 0) for rank in everyone]] if own == ROOT else [],
            "gather": [[(rank, 0)] for rank in everyone],
            "scatter": [[(ROOT, own)]],
        }[self.call]

    def _blocks(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        return list(tensor.split(self._length)) if len(tensor) else []


class Form(NamedTuple):
    """One way to make a cell's call."""

    operands: Operands
    call: Call

    def check(self, who: str) -> None:
        if not self.operands.is_right(self.call):
            raise Error(f"{who} gave a wrong result")
