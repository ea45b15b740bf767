"""Each collective's tensors, checked and laid out as its plan numbers its buffers."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shoal._backend import arguments
from shoal._backend.arguments import ArgumentError
from shoal._backend.staging import Staging
from shoal._signature import Signature

Prepared = tuple[Signature, tuple[int, ...]]  # with the addresses of its buffers


class Calls:
    """For one rank of one group."""

    def __init__(self, rank: int, size: int, compares_shapes: bool = False) -> None:
        self.compares_shapes = compares_shapes
        self._rank = rank
        self._size = size

    def all_reduce(self, staging: Staging, tensor: Tensor, opts: Any) -> Prepared:
        op, factor = arguments.reduction(opts, tensor.dtype)
        address = staging.output(tensor, is_input=True, factor=factor)
        return self._signature("all_reduce", tensor, (tensor.numel(),), op), (address,)

    def all_reduce_coalesced(self, staging: Staging, tensors: Sequence[Tensor], opts: Any) -> list[Prepared]:
        if not tensors:
            return []
        (op, factor), *_ = [arguments.reduction(opts, tensor.dtype) for tensor in tensors]
        addresses = staging.outputs(tensors, is_input=True, factor=factor)
        return [
            (self._signature("all_reduce", tensor, (tensor.numel(),), op), (address,))
            for tensor, address in zip(tensors, addresses, strict=True)
        ]

    def broadcast(self, staging: Staging, tensor: Tensor, root: int) -> Prepared:
        address = staging.input(tensor) if root == self._rank else staging.output(tensor)
        return self._signature("broadcast", tensor, (tensor.numel(),), root=root), (address,)

    def reduce(self, staging: Staging, tensor: Tensor, root: int, opts: Any) -> Prepared:
        op, factor = arguments.reduction(opts, tensor.dtype)
        if root == self._rank:
            address = staging.output(tensor, is_input=True, factor=factor)
        else:
            address = staging.input(tensor, factor=factor)
        return self._signature("reduce", tensor, (tensor.numel(),), op, root), (address,)

    def all_gather(self, staging: Staging, outputs: Sequence[Tensor], tensor: Tensor) -> Prepared:
        arguments.same_dtype(tensor, outputs, "all_gather")
        arguments.count(outputs[self._rank], tensor.numel(), "this rank's entry in the output of all_gather")
        targets = staging.outputs(outputs)
        source = staging.input(tensor, may_lie_at=targets[self._rank])
        return self._signature("all_gather", tensor, tuple(output.numel() for output in outputs)), (source, *targets)

    def all_gather_single(self, staging: Staging, output: Tensor, tensor: Tensor) -> Prepared:
        arguments.same_dtype(tensor, (output,), "all_gather")
        counts = (tensor.numel(),) * self._size
        arguments.count(output, sum(counts), "the output of all_gather")
        targets = _blocks(staging.output(output), counts, tensor)
        return self._signature("all_gather", tensor, counts), (
            staging.input(tensor, may_lie_at=targets[self._rank]),
            *targets,
        )

    def reduce_scatter(self, staging: Staging, output: Tensor, inputs: Sequence[Tensor], opts: Any) -> Prepared:
        op, factor = arguments.reduction(opts, output.dtype)
        arguments.same_dtype(output, inputs, "reduce_scatter")
        arguments.count(inputs[self._rank], output.numel(), "this rank's entry in the input of reduce_scatter")
        target = staging.output(output)
        sources = [
            staging.input(tensor, factor=factor, may_lie_at=target if rank == self._rank else 0)
            for rank, tensor in enumerate(inputs)
        ]
        return self._signature("reduce_scatter", output, tuple(tensor.numel() for tensor in inputs), op), (
            target,
            *sources,
        )

    def reduce_scatter_single(self, staging: Staging, output: Tensor, tensor: Tensor, opts: Any) -> Prepared:
        op, factor = arguments.reduction(opts, output.dtype)
        arguments.same_dtype(output, (tensor,), "reduce_scatter")
        counts = (output.numel(),) * self._size
        arguments.count(tensor, sum(counts), "the input of reduce_scatter")
        target = staging.output(output)
        source = staging.input(tensor, factor=factor, may_lie_at=target - self._rank * output.nbytes)
        return self._signature("reduce_scatter", output, counts, op), (target, *_blocks(source, counts, output))

    def gather(self, staging: Staging, outputs: Sequence[Any], tensor: Tensor, root: int) -> Prepared:
        targets = staging.outputs(self._root_list("gather", outputs, tensor, root))
        source = staging.input(tensor, may_lie_at=targets[root] if targets else 0)
        return self._signature("gather", tensor, (tensor.numel(),), root=root), (source, *targets)

    def gather_single(self, staging: Staging, output: Tensor, tensor: Tensor, root: int) -> Prepared:
        targets = []
        if root == self._rank:
            arguments.same_dtype(tensor, (output,), "gather")
            arguments.count(output, tensor.numel() * self._size, "the output of gather")
            targets = _blocks(staging.output(output), (tensor.numel(),) * self._size, tensor)
        source = staging.input(tensor, may_lie_at=targets[root] if targets else 0)
        return self._signature("gather", tensor, (tensor.numel(),), root=root), (source, *targets)

    def scatter(self, staging: Staging, output: Tensor, inputs: Sequence[Any], root: int) -> Prepared:
        target = staging.output(output)
        sources = [
            staging.input(tensor, may_lie_at=target if rank == root else 0)
            for rank, tensor in enumerate(self._root_list("scatter", inputs, output, root))
        ]
        return self._signature("scatter", output, (output.numel(),), root=root), (target, *sources)

    def all_to_all(self, staging: Staging, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Prepared:
        arguments.same_dtype(inputs[0], (*inputs, *outputs), "all_to_all")
        counts = self._all_to_all_counts([t.numel() for t in inputs], [t.numel() for t in outputs])
        targets = staging.outputs(outputs)
        return self._signature("all_to_all", inputs[0], counts), (*map(staging.input, inputs), *targets)

    def all_to_all_single(
        self, staging: Staging, output: Tensor, tensor: Tensor, output_splits: Any, input_splits: Any
    ) -> Prepared:
        arguments.same_dtype(tensor, (output,), "all_to_all")
        sent = arguments.split_counts(tensor, input_splits, self._size, "input")
        received = arguments.split_counts(output, output_splits, self._size, "output")
        counts = self._all_to_all_counts(sent, received)
        targets = _blocks(staging.output(output), received, tensor)
        return self._signature("all_to_all", tensor, counts), (*_blocks(staging.input(tensor), sent, tensor), *targets)

    def _all_to_all_counts(self, sent: list[int], received: list[int]) -> tuple[int, ...]:
        if sent[self._rank] != received[self._rank]:
            raise ArgumentError(
                f"in all_to_all this rank sends itself {sent[self._rank]} elements, "
                f"but expects {received[self._rank]} from itself. Make the two equal."
            )
        return (*sent, *received)

    def _root_list(self, what: str, tensors: Sequence[Any], like: Tensor, root: int) -> Sequence[Tensor]:
        if root != self._rank:
            if arguments.unwrapped(tensors, what):
                raise ArgumentError(f"only the root gives a list of tensors to {what}.")
            return ()
        tensors = arguments.one_for_each_rank(tensors, self._size, what)
        arguments.same_dtype(like, tensors, what)
        for tensor in tensors:
            arguments.count(tensor, like.numel(), f"each tensor in the list of {what}")
        return tensors

    def _signature(self, kind: str, like: Tensor, counts: tuple[int, ...], op: str = "", root: int = -1) -> Signature:
        dtype = like.dtype
        # Where the ranks' blocks may differ in size, so may their shapes.
        has_shape = self.compares_shapes and kind != "all_to_all" and len(set(counts)) == 1
        shape = tuple(like.shape) if has_shape else None
        return Signature(kind, arguments.DTYPE_NAMES[dtype], dtype.itemsize, counts, op, root, shape=shape)


def _blocks(address: int, counts: Sequence[int], like: Tensor) -> list[int]:
    itemsize = like.itemsize
    return [address + offset * itemsize for offset in itertools.accumulate(counts[:-1], initial=0)]
