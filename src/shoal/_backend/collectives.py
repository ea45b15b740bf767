"""The one set of calls, which both the `Backend` and the `ProcessGroup` lead to.

Each takes its data and then its options (see forms.py). As in torch, a tensor may come wrapped in a list.
"""

import copy
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import Work

from shoal import _settings
from shoal._backend import arguments, several
from shoal._backend.arguments import one_for_each_rank, only
from shoal._backend.calls import Calls
from shoal._backend.dispatch import Dispatcher
from shoal._backend.forms import Options
from shoal._backend.several import Several
from shoal._backend.sparse import SparseSum
from shoal._backend.staging import Staging
from shoal._core import engine
from shoal._group.group import Group
from shoal._signature import Signature

_BARRIER = [(Signature("barrier"), ())]
_BLOCKING = Options(asyncOp=False)


class Collectives:
    """For one group. `backend_name` is the prefix of its events in torch.profiler."""

    def __init__(self, group: Group, backend_name: str) -> None:
        self.group = group
        self.dispatcher = Dispatcher(group, backend_name)
        compares_shapes = dist.get_debug_level() == dist.DebugLevel.DETAIL or _settings.checks_lines()
        self.calls = Calls(group.rank, group.size, compares_shapes)
        self._rank, self._size = group.rank, group.size
        self._launch, self._transfer = self.dispatcher.collective, self.dispatcher.transfer

    def rehearsal(self) -> "Collectives":
        """The same calls, which start nothing, and return the arguments that they would give to the dispatcher."""
        rehearsal: Any = copy.copy(self)
        rehearsal._launch = rehearsal._transfer = lambda *args: args
        return rehearsal

    def allreduce(self, tensors: Any, opts: Any) -> Work:
        tensors = several.alike(tensors, "all_reduce")
        if tensors[0].is_sparse:
            for tensor in tensors:
                self.dispatcher.await_writers_of(tensor)
            total = SparseSum(tensors, opts, self._size, lambda part: self._launch([part], Staging(), [], _BLOCKING))
            return self._launch([total.prepared], total, tensors, opts)
        staging = Staging() if len(tensors) == 1 else Several(tensors, arguments.reduction(opts, tensors[0].dtype).op)
        return self._launch([self.calls.all_reduce(staging, tensors[0], opts)], staging, tensors, opts)

    def allreduce_coalesced(self, tensors: Any, opts: Any) -> Work:
        tensors, staging = arguments.tensors(tensors, "all_reduce"), Staging()
        return self._launch(self.calls.all_reduce_coalesced(staging, tensors, opts), staging, tensors, opts)

    def broadcast(self, tensors: Any, opts: Any) -> Work:
        tensors, root = several.alike(tensors, "broadcast"), arguments.root(opts, self._size)
        source, staging = several.root_tensor(tensors, opts.rootTensor), Several(tensors) if tensors[1:] else Staging()
        return self._launch([self.calls.broadcast(staging, source, root)], staging, tensors, opts)

    def reduce(self, tensors: Any, opts: Any) -> Work:
        tensor, staging = only(tensors, "reduce"), Staging()
        prepared = self.calls.reduce(staging, tensor, arguments.root(opts, self._size), opts)
        return self._launch([prepared], staging, [tensor], opts)

    def allgather(self, output_tensors: Any, input_tensors: Any, opts: Any) -> Work:
        inputs, staging = several.alike(input_tensors, "all_gather"), Staging()
        if len(inputs) == 1:
            outputs = one_for_each_rank(output_tensors, self._size, "all_gather")
            return self._launch([self.calls.all_gather(staging, outputs, inputs[0])], staging, outputs, opts)
        count = len(inputs)
        lists = arguments.lists(output_tensors, count, count * self._size, "all_gather")
        parts = [self.calls.all_gather(staging, row[n::count], inputs[n]) for row in lists for n in range(count)]
        return self._launch(parts, staging, [tensor for row in lists for tensor in row], opts)

    def allgather_coalesced(self, output_lists: Any, input_list: Any, opts: Any) -> Work:
        inputs, staging = arguments.tensors(input_list, "all_gather_coalesced"), Staging()
        lists = arguments.lists(output_lists, self._size, len(inputs), "all_gather_coalesced")
        columns = zip(zip(*lists, strict=True), inputs, strict=True)
        parts = [self.calls.all_gather(staging, outputs, tensor) for outputs, tensor in columns]
        return self._launch(parts, staging, [tensor for row in lists for tensor in row], opts)

    def all_gather_single(self, output: Any, input: Any, opts: Any) -> Work:
        output, input, staging = only(output, "all_gather"), only(input, "all_gather"), Staging()
        return self._launch([self.calls.all_gather_single(staging, output, input)], staging, [output], opts)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any) -> Work:
        staging, pairs = Staging(), arguments.pairs(outputs, inputs, "all_gather")
        parts = [self.calls.all_gather_single(staging, *pair) for pair in pairs]
        return self._launch(parts, staging, [output for output, _ in pairs], opts)

    def reduce_scatter(self, output_tensors: Any, input_tensors: Any, opts: Any) -> Work:
        output, staging = only(output_tensors, "reduce_scatter"), Staging()
        inputs = one_for_each_rank(input_tensors, self._size, "reduce_scatter")
        return self._launch([self.calls.reduce_scatter(staging, output, inputs, opts)], staging, [output], opts)

    def reduce_scatter_single(self, output: Any, input: Any, opts: Any) -> Work:
        output, input, staging = only(output, "reduce_scatter"), only(input, "reduce_scatter"), Staging()
        return self._launch([self.calls.reduce_scatter_single(staging, output, input, opts)], staging, [output], opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any) -> Work:
        staging, pairs = Staging(), arguments.pairs(outputs, inputs, "reduce_scatter")
        parts = [self.calls.reduce_scatter_single(staging, output, tensor, opts) for output, tensor in pairs]
        return self._launch(parts, staging, [output for output, _ in pairs], opts)

    def gather(self, output_tensors: Any, input_tensors: Any, opts: Any) -> Work:
        tensor, staging, root = only(input_tensors, "gather"), Staging(), arguments.root(opts, self._size)
        prepared = self.calls.gather(staging, output_tensors, tensor, root)
        outputs = one_for_each_rank(output_tensors, self._size, "gather") if root == self._rank else []
        return self._launch([prepared], staging, outputs, opts)

    def gather_single(self, output: Any, input: Any, opts: Any) -> Work:
        output, input, staging = only(output, "gather"), only(input, "gather"), Staging()
        root = arguments.root(opts, self._size)
        prepared = self.calls.gather_single(staging, output, input, root)
        return self._launch([prepared], staging, [output] if root == self._rank else [], opts)

    def scatter(self, output_tensors: Any, input_tensors: Any, opts: Any) -> Work:
        output, staging = only(output_tensors, "scatter"), Staging()
        prepared = self.calls.scatter(staging, output, input_tensors, arguments.root(opts, self._size))
        return self._launch([prepared], staging, [output], opts)

    def alltoall(self, output_tensors: Any, input_tensors: Any, opts: Any) -> Work:
        outputs, staging = one_for_each_rank(output_tensors, self._size, "all_to_all"), Staging()
        inputs = one_for_each_rank(input_tensors, self._size, "all_to_all")
        return self._launch([self.calls.all_to_all(staging, outputs, inputs)], staging, outputs, opts)

    def all_to_all_single(self, output: Any, input: Any, output_splits: Any, input_splits: Any, opts: Any) -> Work:
        output, input, staging = only(output, "all_to_all"), only(input, "all_to_all"), Staging()
        prepared = self.calls.all_to_all_single(staging, output, input, output_splits, input_splits)
        return self._launch([prepared], staging, [output], opts)

    def barrier(self, opts: Any) -> Work:
        return self._launch(_BARRIER, Staging(), [], opts)

    def monitored_barrier(self, opts: Any) -> None:
        """A barrier whose Timeout names the ranks that did not come. It always names all of them."""
        # Here, unlike elsewhere in torch, zero does not mean "none".
        timeout = timedelta(microseconds=1) if opts.timeout == timedelta(0) else opts.timeout
        self._launch([(Signature("monitored_barrier"), ())], Staging(), [], Options(timeout=timeout, asyncOp=False))

    def send(self, tensors: Any, rank: int, tag: int) -> Work:
        return self._transfer("send", only(tensors, "send"), arguments.rank(rank, self._size, "destination"), tag)

    def recv(self, tensors: Any, rank: int, tag: int) -> Work:
        return self._transfer("recv", only(tensors, "recv"), arguments.rank(rank, self._size, "source"), tag)

    def recv_anysource(self, tensors: Any, tag: int) -> Work:
        return self._transfer("recvAnySource", only(tensors, "recv"), engine.ANY_RANK, tag)
