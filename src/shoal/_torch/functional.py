"""The parts of torch's functional collectives that pass a Python group by, and ask for its C++ backend."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native

from shoal._torch.process_group import GroupBase
from shoal._torch.registration import HAS_PYTHON_BACKENDS

_OPERATORS = torch.ops._c10d_functional

# Whether a compiled graph may wait for the outputs of an asynchronous call made outside it.
graphs_await_works = native._allow_inflight_collective_as_graph_input


def register(work: dist.Work, outputs: Sequence[torch.Tensor]) -> None:
    for tensor in outputs:
        native._register_work(tensor, work)


def unregister(outputs: Sequence[torch.Tensor]) -> None:
    for tensor in outputs:
        _OPERATORS.wait_tensor(tensor)


@functools.cache
def add_kernels() -> torch.library.Library:
    """For torch before 2.14. They last as long as the result, which the cache keeps. Other groups get torch's."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    for device in () if HAS_PYTHON_BACKENDS else ("CPU", "CUDA"):
        library.impl("all_gather_into_tensor_out", _all_gather_out, device)
        if hasattr(_OPERATORS, "batch_p2p_ops"):
            library.impl("batch_p2p_ops", _batch_p2p, device)
    return library


def _all_gather_out(tensor: torch.Tensor, size: int, name: Any, *, out: torch.Tensor) -> torch.Tensor:
    group = name if isinstance(name, dist.ProcessGroup) else native._resolve_process_group(name)
    if not isinstance(group, GroupBase):
        return _torchs(_OPERATORS.all_gather_into_tensor_out, tensor, size, name, out=out)
    register(group.all_gather_single(out, tensor), [out])
    return out


def _batch_p2p(
    kinds: list[str], peers: list[int], tags: list[int], tensors: list[torch.Tensor], name: Any
) -> list[torch.Tensor]:
    if not isinstance(native._resolve_process_group(name), GroupBase):
        return _torchs(_OPERATORS.batch_p2p_ops, kinds, peers, tags, tensors, name)
    calls = zip(kinds, tensors, peers, tags, strict=True)
    return [getattr(_OPERATORS, kind)(tensor, peer, tag, name) for kind, tensor, peer, tag in calls]


def _torchs(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return operator.default._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
