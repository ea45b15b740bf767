"""The private torch names that drop-in needs."""

import importlib
import logging
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from shoal._torch import registration

OPTIMIZER_MODULE = "torch.distributed.optim.optimizer"
REMOTE_MODULE_MODULE = "torch.distributed.nn.api.remote_module"


def gloo_is_in_use() -> bool:
    return any(_would_be_replaced(_backends(config)) for config in c10d._world.pg_backend_config.values())


def _would_be_replaced(backends: set[str]) -> bool:
    return "gloo" in backends if registration.HAS_PYTHON_BACKENDS else backends == {"gloo"}


def rpc_is_in_use() -> bool:
    native = getattr(torch._C, "_distributed_rpc", None)
    return bool(native and native._is_current_rpc_agent_set())


def replace_gloo() -> None:
    """Both where torch makes a group, and where a program makes a `ProcessGroupGloo` itself."""
    registration.replaces_gloo = True
    gloo = c10d.ProcessGroupGloo
    allocate = gloo.__new__

    # The class itself stays, so every name that is bound to it follows, and its options and devices are torch's.
    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if registration.request.get():  # torch's own, for a group that drop-in has left to it, or for its debug checks
            return allocate(cls)
        if cls is gloo and registration.HAS_PYTHON_BACKENDS:
            return importlib.import_module("shoal._backend.create").build_by_hand(*args, **kwargs)
        reason = "shoal needs torch 2.14 or later to stand in for one" if cls is gloo else "it is a subclass"
        logging.getLogger("shoal").warning(
            'Drop-in leaves a %s that the program built itself on gloo, as %s. new_group(backend="gloo") gives shoal.',
            cls.__name__,
            reason,
        )
        return allocate(cls)

    gloo.__new__ = staticmethod(new)  # type: ignore[method-assign]


def _backends(config: str) -> set[str]:
    """Of a text such as "cpu:gloo,cuda:nccl"."""
    return {pair.rpartition(":")[2] for pair in config.split(",")}
