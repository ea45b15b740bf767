"""The ways in which torch lets each call be written. `Form.complete` reduces them to one: the data, then options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from shoal._backend import arguments
from shoal._torch import process_group as private


@dataclass
class Options:
    """Stands in for any of torch's classes of options, and has their names."""

    reduceOp: Any = dist.ReduceOp.SUM
    rootRank: int = 0
    rootTensor: int = 0
    timeout: timedelta | None = None
    asyncOp: bool = True


_FIELDS = [field.name for field in fields(Options)]
_FIELD_OF_KEYWORD = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}


class Form(NamedTuple):
    name: str  # of the method
    operator: str  # its name under torch.ops.c10d
    data: Sequence[str]  # for each argument before the options, the keywords that torch's overloads give it
    options: type  # of a send or recv, whose last argument is its tag: int
    short: Sequence[str] = ("timeout",)  # the arguments that may stand in place of the options
    old_name: str = ""  # of the method, in earlier versions of torch

    def complete(self, args: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
        count = len(self.data)
        if len(args) == count and len(named) == 1 and type(opts := named.get("opts")) is self.options:
            return (*args, opts)
        named, data = dict(named), list(args[:count])
        for keywords in self.data[len(args) :]:
            if not (given := named.keys() & keywords.split()):
                raise TypeError(f"{self.name}() needs the argument {keywords.split()[0]!r}.")
            data.append(named.pop(given.pop()))
        rest = args[count:] or ((named.pop("opts"),) if "opts" in named else ())
        if len(rest) > len(self.short):
            raise TypeError(f"{self.name}() takes at most {count + len(self.short)} arguments, and got {len(args)}.")
        values = dict(zip(self.short, rest, strict=False))
        if wrong := (named.keys() - set(self.short)) or (named.keys() & values.keys()):
            raise TypeError(f"{self.name}() got an unexpected keyword argument {wrong.pop()!r}.")
        values |= named
        if self.options is int:
            return (*data, arguments.tag(values.get("tag", 0)))
        options = Options()
        if rest and any(hasattr(rest[0], field) for field in _FIELDS):
            vars(options).update({field: getattr(rest[0], field) for field in _FIELDS if hasattr(rest[0], field)})
            del values[self.short[0]]
        for keyword, field in _FIELD_OF_KEYWORD.items():
            if values.get(keyword) is not None:
                setattr(options, field, values[keyword])
        if not isinstance(options.reduceOp, dist.ReduceOp):
            raise arguments.not_an_operator(options.reduceOp)
        if options.timeout is not None:
            options.timeout = arguments.duration(options.timeout)
        return (*data, options)


_ONE = ("tensors tensor",)
_LISTS = ("output_tensors output_tensor output", "input_tensors input_tensor input")
_SINGLE = ("output outputTensor", "input inputTensor")
_COALESCED = ("outputs", "inputs")
_OP, _ROOT = ("op", "timeout"), ("root", "timeout")

FORMS = [
    Form("allreduce", "allreduce_", _ONE, dist.AllreduceOptions, _OP),
    Form("allreduce_coalesced", "allreduce_coalesced_", _ONE, dist.AllreduceCoalescedOptions, _OP),
    Form("broadcast", "broadcast_", _ONE, dist.BroadcastOptions, _ROOT),
    Form("reduce", "reduce_", _ONE, dist.ReduceOptions, ("root", *_OP)),
    Form("allgather", "allgather_", _LISTS, private.AllgatherOptions),
    Form("allgather_coalesced", "allgather_coalesced_", ("output_lists", "input_list"), private.AllgatherOptions),
    Form("all_gather_single", "_allgather_base_", _SINGLE, private.AllgatherOptions, old_name="_allgather_base"),
    Form(
        "all_gather_single_coalesced",
        "allgather_into_tensor_coalesced_",
        _COALESCED,
        private.AllgatherOptions,
        old_name="allgather_into_tensor_coalesced",
    ),
    Form("reduce_scatter", "reduce_scatter_", _LISTS, dist.ReduceScatterOptions, _OP),
    Form(
        "reduce_scatter_single",
        "_reduce_scatter_base_",
        _SINGLE,
        dist.ReduceScatterOptions,
        _OP,
        "_reduce_scatter_base",
    ),
    Form(
        "reduce_scatter_single_coalesced",
        "reduce_scatter_tensor_coalesced_",
        _COALESCED,
        dist.ReduceScatterOptions,
        _OP,
        "reduce_scatter_tensor_coalesced",
    ),
    Form("gather", "gather_", _LISTS, dist.GatherOptions, _ROOT),
    Form("gather_single", "gather_into_tensor_", _SINGLE, dist.GatherOptions, _ROOT, "gather_into_tensor"),
    Form("scatter", "scatter_", _LISTS, dist.ScatterOptions, _ROOT),
    Form("alltoall", "alltoall_", _LISTS, dist.AllToAllOptions),
    Form(
        "all_to_all_single",
        "alltoall_base_",
        (*_SINGLE, "output_split_sizes", "input_split_sizes"),
        dist.AllToAllOptions,
        old_name="alltoall_base",
    ),
    Form("barrier", "barrier", (), dist.BarrierOptions),
    Form("monitored_barrier", "monitored_barrier_", (), dist.BarrierOptions, ("timeout", "wait_all_ranks")),
    Form("send", "send", (*_ONE, "dstRank"), int, ("tag",)),
    Form("recv", "recv_", (*_ONE, "srcRank"), int, ("tag",)),
    Form("recv_anysource", "recv_any_source_", _ONE, int, ("tag",)),
]
