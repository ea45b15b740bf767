"""Tells shoal when DDP runs a communication hook, which it does outside backward too, on a rank that has joined."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist


def wrap_comm_hooks(run: Callable[[Any, Any, Any], Any]) -> None:
    """Each hook that is registered from now on is called as `run(hook, state, bucket)`."""
    register = dist._register_comm_hook

    def register_wrapped(reducer: Any, state: Any, comm_hook: Any) -> None:
        register(reducer, state, functools.partial(run, comm_hook))

    dist._register_comm_hook = register_wrapped
