"""Each collective of torch.distributed, called on one rank and checked against one process."""

import warnings
from dataclasses import dataclass

import torch
import torch.distributed as dist

from tests.backend.tensors import Views, assert_same, reduce_op, reduced, values

REDUCING = ["all_reduce", "all_reduce_coalesced", "reduce", "reduce_scatter", "reduce_scatter_single"]
MOVING = [
    *["broadcast", "all_gather", "all_gather_single", "all_gather_coalesced", "gather", "scatter"],
    *["all_to_all", "all_to_all_single", "send_and_recv"],
]
# torch 2.13 renamed these two.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass
class Case:
    kind: str
    shape: tuple = (5,)
    dtype: torch.dtype = torch.float32
    op: str = "SUM"
    root: int = 0
    asynchronous: bool = False
    input_strides: str = "contiguous"
    output_strides: str = "contiguous"
    uneven: bool = False  # where the call allows it, each rank's block has another size

    def check(self, group=None):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch has deprecated its coalesced calls
            _Call(self, group).check()


class _Call:
    def __init__(self, case, group):
        self.case = case
        self.group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.ranks = range(self.size)
        self.root = case.root % self.size
        self.inputs, self.outputs = Views(case.input_strides), Views(case.output_strides)
        self.expected = []

    def check(self):
        getattr(self, self.case.kind)()
        for actual, expected in self.expected:
            assert_same(actual, expected)
        self.inputs.assert_surroundings_unchanged()
        self.outputs.assert_surroundings_unchanged()

    def all_reduce(self):
        self.call(dist.all_reduce, self.in_place(self.total()), reduce_op(self.case.op))

    def all_reduce_coalesced(self):
        tensors = [self.in_place(self.total(part, part), part, part) for part in range(3)]
        self.call(dist.all_reduce_coalesced, tensors, reduce_op(self.case.op))

    def reduce(self):
        tensor = self.in_place(self.total() if self.rank == self.root else self.block(self.rank))
        self.call(dist.reduce, tensor, op=reduce_op(self.case.op), group_dst=self.root)

    def reduce_scatter(self):
        inputs = [self.input(self.block(self.rank, to, to)) for to in self.ranks]
        self.call(
            dist.reduce_scatter,
            self.output(self.total(self.rank, self.rank)),
            inputs,
            reduce_op(self.case.op),
        )

    def reduce_scatter_single(self):
        tensor = self.input(torch.stack([self.block(self.rank, to) for to in self.ranks]))
        self.call(reduce_scatter_single, self.output(self.total(self.rank)), tensor, reduce_op(self.case.op))

    def broadcast(self):
        self.call(dist.broadcast, self.in_place(self.block(self.root)), group_src=self.root)

    def all_gather(self):
        outputs = [self.output(self.block(rank, 0, rank)) for rank in self.ranks]
        self.call(dist.all_gather, outputs, self.input(self.block(self.rank, 0, self.rank)))

    def all_gather_single(self):
        output = self.output(torch.stack([self.block(rank) for rank in self.ranks]))
        self.call(all_gather_single, output, self.input(self.block(self.rank)))

    def all_gather_coalesced(self):
        outputs = [[self.output(self.block(rank, part, part)) for part in range(2)] for rank in self.ranks]
        inputs = [self.input(self.block(self.rank, part, part)) for part in range(2)]
        self.call(dist.all_gather_coalesced, outputs, inputs)

    def gather(self):
        outputs = [self.output(self.block(rank)) for rank in self.ranks] if self.rank == self.root else None
        self.call(dist.gather, self.input(self.block(self.rank)), outputs, group_dst=self.root)

    def scatter(self):
        inputs = [self.input(self.block(self.root, to)) for to in self.ranks] if self.rank == self.root else None
        self.call(dist.scatter, self.output(self.block(self.root, self.rank)), inputs, group_src=self.root)

    def all_to_all(self):
        sent, received = self.traded()
        self.call(dist.all_to_all, list(map(self.output, received)), list(map(self.input, sent)))

    def all_to_all_single(self):
        sent, received = ([torch.atleast_1d(block) for block in blocks] for blocks in self.traded())
        splits = [list(map(len, blocks)) if self.case.uneven else None for blocks in (received, sent)]
        self.call(dist.all_to_all_single, self.output(torch.cat(received)), self.input(torch.cat(sent)), *splits)

    def send_and_recv(self):
        after, before = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        send = dist.isend(self.input(self.block(self.rank)), group=self.group, group_dst=after)
        dist.irecv(self.output(self.block(before)), group=self.group, group_src=before).wait()
        send.wait()

    def block(self, sender, part=0, growth=0):
        shape = self.case.shape
        if self.case.uneven and shape:
            shape = (shape[0] * ((growth + 1) % 3) + growth // 3, *shape[1:])
        return values(100 * sender + part, shape, self.case.dtype)

    def total(self, part=0, growth=0):
        return reduced(self.case.op, [self.block(rank, part, growth) for rank in self.ranks])

    def traded(self):
        sent = [self.block(self.rank, other, self.rank + 2 * other) for other in self.ranks]
        return sent, [self.block(other, self.rank, other + 2 * self.rank) for other in self.ranks]

    def input(self, content):
        return self.expect(self.inputs.of(content), content)

    def output(self, result):
        return self.expect(self.outputs.blank(result.shape, result.dtype), result)

    def in_place(self, result, part=0, growth=0):
        return self.expect(self.outputs.of(self.block(self.rank, part, growth)), result)

    def expect(self, tensor, content):
        self.expected.append((tensor, content))
        return tensor

    def call(self, function, *args, **kwargs):
        work = function(*args, **kwargs, group=self.group, async_op=self.case.asynchronous)
        if self.case.asynchronous:
            work.wait()
