"""The private torch names that drop-in needs."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

OPTIMIZER_MODULE = "torch.distributed.optim.optimizer"
REMOTE_MODULE_MODULE = "torch.distributed.nn.api.remote_module"


def gloo_is_in_use() -> bool:
    return any(_backends(config) == {"gloo"} for config in c10d._world.pg_backend_config.values())


def rpc_is_in_use() -> bool:
    native = getattr(torch._C, "_distributed_rpc", None)
    return bool(native and native._is_current_rpc_agent_set())


def replace_gloo(on_mixture: Callable[[str], None]) -> None:
    """torch builds gloo itself, ahead of any plug-in, so the function that makes every group is wrapped."""
    make = c10d._new_process_group_helper
    signature = inspect.signature(make)

    @functools.wraps(make)
    def make_on_shoal(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        asked = call.arguments["backend"]
        config = str(c10d.BackendConfig(asked))
        if _backends(config) != {"gloo"}:
            if "gloo" in _backends(config):
                on_mixture(config)
            return make(*args, **kwargs)
        call.arguments["backend"] = c10d.Backend("shoal")
        known = set(c10d._world.pg_map)
        group, store = make(*call.args, **call.kwargs)
        # Programs, and torch itself, choose what to do by `get_backend`. The group's own `name()` stays
        # "shoal", or DDP's logger would look for gloo's C++ object in it.
        if group in c10d._world.pg_map and group not in known:
            c10d._world.pg_map[group] = asked, store
            c10d._world.pg_backend_config[group] = config
        return group, store

    c10d._new_process_group_helper = make_on_shoal


def _backends(config: str) -> set[str]:
    """Of a text such as "cpu:gloo,cuda:nccl"."""
    return {pair.rpartition(":")[2] for pair in config.split(",")}
