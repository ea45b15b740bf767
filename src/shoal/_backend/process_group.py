"""The calls that torch makes on a process group.

`opts` is torch's options object. As on torch's own groups, a bare operator or root may stand in its place.
"""

# torch declares each call as overloads with differing names, and one signature here takes them all.
# mypy: disable-error-code="override,assignment"

from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, strided
from torch.distributed import AllreduceOptions, Store, Work

from shoal._backend import arguments
from shoal._backend.arguments import one_for_each_rank, only
from shoal._backend.base import GroupAdapter
from shoal._backend.calls import Calls
from shoal._backend.sparse import SparseSum
from shoal._backend.staging import Staging
from shoal._core import engine
from shoal._group.group import Group
from shoal._signature import Signature
from shoal._torch.process_group import is_profiling

_BARRIER = [(Signature("barrier"), ())]
_BLOCKING = SimpleNamespace(asyncOp=False)
_SHORTCUTS = 256


class ShoalGroup(GroupAdapter):
    def __init__(self, impl: Group, store: Store, name: str) -> None:
        super().__init__(impl, store, name)
        self._size = impl.size
        self._launch, self._transfer = self._dispatcher.collective, self._dispatcher.transfer
        self._calls = Calls(impl.rank, impl.size)
        self._shortcuts: dict[tuple[torch.dtype, int, int], engine.Plan] = {}

    def allreduce(self, tensors: Any, opts: Any = None, **named: Any) -> Work:
        tensor = only(tensors, "all_reduce")
        opts = _options(opts, named) if named else opts
        # A fast path for the most common call: a plain tensor like an earlier one reuses its plan, unchecked.
        # Each Python call is a few percent of a small all_reduce, so the conditions of `is_plain` are inlined.
        if (
            type(opts) is AllreduceOptions
            and opts.timeout.days < 0
            and type(tensor) is Tensor
            and tensor.is_cpu
            and tensor.layout is strided
            and tensor.is_contiguous()
            and not (tensor.is_neg() or is_profiling())
        ):
            key = (tensor.dtype, tensor.numel(), hash(opts.reduceOp))
            if (plan := self._shortcuts.get(key)) is not None and (address := tensor.data_ptr()):
                if opts.asyncOp:
                    return self.keep_if_lent_to_ddp(self._dispatcher.planned(plan, tensor, address, True), tensor)
                return self._dispatcher.planned(plan, tensor, address, False)
            self._add_shortcut(key, tensor, opts)
        if tensor.is_sparse:
            self._dispatcher.await_writers_of(tensor)
            total = SparseSum(tensor, opts, self._size, lambda part: self._launch([part], Staging(), [], _BLOCKING))
            return self._launch([total.prepared], total, [tensor], opts)
        staging = Staging()
        prepared = self._calls.all_reduce(staging, tensor, opts)
        return self.keep_if_lent_to_ddp(self._launch([prepared], staging, [tensor], opts), tensor)

    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: Any = None) -> Work:
        staging = Staging()
        return self._launch(self._calls.all_reduce_coalesced(staging, tensors, opts), staging, tensors, opts)

    def broadcast(self, tensors: Any, opts: Any = None, **named: Any) -> Work:
        tensor, staging, opts = only(tensors, "broadcast"), Staging(), _options(opts, named)
        prepared = self._calls.broadcast(staging, tensor, arguments.root(opts, self._size))
        return self._launch([prepared], staging, [tensor], opts)

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None, **named: Any) -> Work:
        if op is not None or not hasattr(opts, "rootRank"):
            opts = _options(opts, {"op": op, **named})
        tensor, staging = only(tensors, "reduce"), Staging()
        prepared = self._calls.reduce(staging, tensor, arguments.root(opts, self._size), opts)
        return self._launch([prepared], staging, [tensor], opts)

    def allgather(self, output_tensors: Any, input_tensors: Any, opts: Any = None, **named: Any) -> Work:
        outputs, staging = one_for_each_rank(output_tensors, self._size, "all_gather"), Staging()
        prepared = self._calls.all_gather(staging, outputs, only(input_tensors, "all_gather"))
        return self._launch([prepared], staging, outputs, _options(opts, named))

    def allgather_coalesced(self, output_lists: Any, input_list: Sequence[Tensor], opts: Any = None) -> Work:
        if len(output_lists) != self._size or any(len(outputs) != len(input_list) for outputs in output_lists):
            raise arguments.ArgumentError(
                f"all_gather_coalesced needs {self._size} output lists, each of {len(input_list)} tensors."
            )
        staging = Staging()
        columns = zip(zip(*output_lists, strict=True), input_list, strict=True)
        parts = [self._calls.all_gather(staging, outputs, tensor) for outputs, tensor in columns]
        return self._launch(parts, staging, [tensor for outputs in output_lists for tensor in outputs], opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        staging = Staging()
        return self._launch([self._calls.all_gather_single(staging, output, input)], staging, [output], opts)

    def all_gather_single_coalesced(self, outputs: Sequence[Tensor], inputs: Any, opts: Any = None) -> Work:
        staging, pairs = Staging(), arguments.pairs(outputs, inputs, "all_gather")
        return self._launch([self._calls.all_gather_single(staging, *pair) for pair in pairs], staging, outputs, opts)

    def reduce_scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None, **named: Any) -> Work:
        output, staging, opts = only(output_tensors, "reduce_scatter"), Staging(), _options(opts, named)
        inputs = one_for_each_rank(input_tensors, self._size, "reduce_scatter")
        return self._launch([self._calls.reduce_scatter(staging, output, inputs, opts)], staging, [output], opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        staging = Staging()
        return self._launch([self._calls.reduce_scatter_single(staging, output, input, opts)], staging, [output], opts)

    def reduce_scatter_single_coalesced(self, outputs: Sequence[Tensor], inputs: Any, opts: Any = None) -> Work:
        staging, pairs = Staging(), arguments.pairs(outputs, inputs, "reduce_scatter")
        parts = [self._calls.reduce_scatter_single(staging, output, tensor, opts) for output, tensor in pairs]
        return self._launch(parts, staging, outputs, opts)

    def gather(self, output_tensors: Any, input_tensors: Any, opts: Any = None, **named: Any) -> Work:
        tensor, staging, opts = only(input_tensors, "gather"), Staging(), _options(opts, named)
        root = arguments.root(opts, self._size)
        prepared = self._calls.gather(staging, output_tensors, tensor, root)
        outputs = one_for_each_rank(output_tensors, self._size, "gather") if root == self.impl.rank else []
        return self._launch([prepared], staging, outputs, opts)

    def scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None, **named: Any) -> Work:
        output, staging, opts = only(output_tensors, "scatter"), Staging(), _options(opts, named)
        prepared = self._calls.scatter(staging, output, input_tensors, arguments.root(opts, self._size))
        return self._launch([prepared], staging, [output], opts)

    def alltoall(self, output_tensors: Sequence[Tensor], input_tensors: Sequence[Tensor], opts: Any = None) -> Work:
        outputs, staging = one_for_each_rank(output_tensors, self._size, "all_to_all"), Staging()
        inputs = one_for_each_rank(input_tensors, self._size, "all_to_all")
        return self._launch([self._calls.all_to_all(staging, outputs, inputs)], staging, outputs, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Any,
        input_split_sizes: Any,
        opts: Any = None,
        **named: Any,
    ) -> Work:
        staging = Staging()
        prepared = self._calls.all_to_all_single(staging, output, input, output_split_sizes, input_split_sizes)
        return self._launch([prepared], staging, [output], _options(opts, named))

    def barrier(self, opts: Any = None, **named: Any) -> Work:
        return self._launch(_BARRIER, Staging(), [], _options(opts, named))

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """A barrier whose Timeout names the ranks that did not come. It always names all of them."""
        if timeout == timedelta(0):  # here, unlike elsewhere in torch, that does not mean "none"
            timeout = timedelta(microseconds=1)
        opts = SimpleNamespace(asyncOp=False, timeout=timeout)
        self._launch([(Signature("monitored_barrier"), ())], Staging(), [], opts)

    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> Work:
        return self._transfer("send", only(tensors, "send"), arguments.rank(dstRank, self._size, "destination"), tag)

    def recv(self, tensors: Any, srcRank: int, tag: int = 0) -> Work:
        return self._transfer("recv", only(tensors, "recv"), arguments.rank(srcRank, self._size, "source"), tag)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Work:
        return self._transfer("recvAnySource", only(tensors, "recv"), engine.ANY_RANK, tag)

    # The names of torch before 2.13.
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _add_shortcut(self, key: tuple[torch.dtype, int, int], tensor: Tensor, opts: Any) -> None:
        """Not for a complex dtype, whose tensors may be conjugate views."""
        if not tensor.is_complex() and arguments.reduction(opts, tensor.dtype).factor is None:
            if len(self._shortcuts) >= _SHORTCUTS:
                self._shortcuts.clear()
            self._shortcuts[key] = self.impl.plan(self._calls.all_reduce(Staging(), tensor, opts)[0])


def _options(opts: Any, named: dict[str, Any]) -> Any:
    """Options from the keywords of torch's short forms, such as `group.broadcast(tensor, root=1)`."""
    if not named:
        return opts
    if unknown := named.keys() - {"op", "root", "timeout"}:
        raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
    root = opts if isinstance(opts, int) else named.get("root", 0)
    op = named.get("op") if opts is None or isinstance(opts, int) else opts
    op = torch.distributed.ReduceOp.SUM if op is None else op
    return SimpleNamespace(reduceOp=op, rootRank=root, timeout=named.get("timeout"))
