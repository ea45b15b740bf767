"""The private torch names that distributed autograd needs."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

# The class of the node at which the gradient of a leaf ends.
AccumulateGrad: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]

_engine: Any = torch.autograd.Variable._execution_engine


def run_engine(roots: Sequence[Tensor], gradients: Sequence[Tensor], retain_graph: bool) -> None:
    """A whole local backward, all of it on this thread, even the nodes of a GPU."""
    torch.get_num_threads()  # until a thread has asked, its matrix products ignore `torch.set_num_threads`
    threaded = torch._C._is_multithreading_enabled()
    torch._C._set_multithreading_enabled(False)
    try:
        _engine.run_backward(tuple(roots), tuple(gradients), retain_graph, False, (), True, True)
    finally:
        torch._C._set_multithreading_enabled(threaded)


def intercept_engine(interceptor: Callable[..., Any]) -> None:
    """Has `backward` and `grad` call `interceptor(engine, roots, gradients, retain_graph, ...)`."""
    torch.autograd._engine_run_backward = functools.partial(interceptor, torch.autograd._engine_run_backward)


def node_class(function: Any) -> Any:
    """The class of the nodes that an `autograd.Function` records."""
    return function._backward_cls


def bare_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which serves `torch.func` and costs as much again."""
    return super(torch.autograd.Function, function).apply


def run_last(node: Any) -> None:
    """Of the nodes that are ready, the engine takes the one with the highest sequence number."""
    node._set_sequence_nr(0)


def run_before_the_last(node: Any) -> None:
    """The first node that a thread makes has number 0 as well."""
    if not node._sequence_nr():
        node._set_sequence_nr(1)


def has_post_accumulate_hooks(leaf: Tensor) -> bool:
    return bool(leaf._post_accumulate_grad_hooks)


def is_sole_owner(tensor: Tensor) -> bool:
    """Whether no other tensor shares its memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) == 2  # the tensor, and `storage`


def watch_ddp() -> "weakref.WeakSet[DistributedDataParallel]":
    """A set that each DDP model joins with its forward. Python cannot see DDP's hooks on a parameter."""
    models: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
    pre_forward = DistributedDataParallel._pre_forward

    @functools.wraps(pre_forward)
    def noting(self: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        models.add(self)
        return pre_forward(self, *args, **kwargs)

    DistributedDataParallel._pre_forward = noting  # type: ignore[assignment]
    return models


def averaged_parameters(model: DistributedDataParallel) -> list[Tensor]:
    return [*model._module_parameters, *model._delay_all_reduce_params]
