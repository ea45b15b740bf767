"""Keeps gloo and torch's RPC from starting, in a process that asked for drop-in and did not get it."""

from collections.abc import Callable
from typing import NoReturn

import torch

_CLASSES = {"_distributed_c10d": "ProcessGroupGloo", "_distributed_rpc": "TensorPipeAgent"}


def before_gloo_or_rpc(refuse: Callable[[], NoReturn]) -> None:
    """Every way to start either of them constructs one of two C++ classes, under whatever name it was imported."""
    for module, name in _CLASSES.items():
        if native := getattr(getattr(torch._C, module, None), name, None):
            native.__init__ = lambda *args, **kwargs: refuse()
