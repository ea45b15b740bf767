"""What `shoal.elastic` reads at every step, to tell cheaply whether a state has changed."""

import contextlib
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed import distributed_c10d as c10d
from torch.optim import Optimizer


def tables_of(module: nn.Module) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The dicts of a module and all below it: those that `state_dict` reads, and those of unsaved buffers alone."""
    saved: list[dict[str, Any]] = []
    unsaved: list[dict[str, Any]] = []
    for part in module.modules():
        saved += part._parameters, part._modules
        is_unsaved = part._buffers and part._buffers.keys() <= part._non_persistent_buffers_set
        (unsaved if is_unsaved else saved).append(part._buffers)
    return saved, unsaved


def saves_own_state(optimizer: Optimizer) -> bool:
    """Whether `state_dict` is torch's own, which returns the very tensors of `optimizer.state`."""
    if getattr(optimizer.state_dict, "__func__", None) is not Optimizer.state_dict:
        return False
    hooks = ("_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks")
    return not any(getattr(optimizer, name, True) for name in hooks)


def write_count(tensors: Iterable[torch.Tensor]) -> int:
    """Grows with each write in place. Writes through `.data` and those of fused optimizers may not count."""
    return sum(map(operator.attrgetter("_version"), tensors))


def collective_count() -> int:
    """Grows with each collective on any of torch's groups."""
    count = 0
    for group in c10d._world.pg_map:
        with contextlib.suppress(RuntimeError):  # a backend need not count
            count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count
