"""What `shoal.elastic` reads at every step, to tell cheaply whether a state has changed."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed import distributed_c10d as c10d
from torch.optim import Optimizer


def named_tensors(module: nn.Module) -> list[tuple[str, Any]]:
    """The parameters and persistent buffers of a module and all below it, each with its last name alone."""
    found: list[tuple[str, Any]] = []
    modules: list[Any] = [module]
    for part in modules:
        if part is not None:
            found += part._parameters.items()
            if part._buffers:
                found += [pair for pair in part._buffers.items() if pair[0] not in part._non_persistent_buffers_set]
            modules += part._modules.values()
    return found


def saves_own_state(optimizer: Optimizer) -> bool:
    """Whether `state_dict` is torch's own, which returns the very tensors of `optimizer.state`."""
    if getattr(optimizer.state_dict, "__func__", None) is not Optimizer.state_dict:
        return False
    hooks = ("_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks")
    return not any(getattr(optimizer, name, True) for name in hooks)


def write_count(tensors: Iterable[torch.Tensor]) -> int:
    """Grows with each write in place. Writes through `.data` and those of fused optimizers may not count."""
    return sum([tensor._version for tensor in tensors])


def collective_count() -> int:
    """Grows with each collective on any of torch's groups."""
    count = 0
    for group in c10d._world.pg_map:
        with contextlib.suppress(RuntimeError):  # a backend need not count
            count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count
