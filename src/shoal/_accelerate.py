"""Lets Accelerate, and so Hugging Face's Trainer, take "shoal" as the name of a backend on CPUs.

Accelerate takes any name for GPUs. For CPUs it picks gloo or MPI, and raises if the program has named another.
"""

import functools
from types import ModuleType
from typing import Any


def accept_backend(module: ModuleType) -> None:
    """`module` is `accelerate.state`."""
    state: Any = getattr(module, "PartialState", None)
    if (choose := getattr(state, "_prepare_backend", None)) is None:
        return  # another version of Accelerate must still import

    @functools.wraps(choose)
    def choose_shoal(*args: Any, **named: Any) -> Any:
        backend, kind = choose(*args, **named)
        return "shoal" if backend == "gloo" and "shoal" in (*args, *named.values()) else backend, kind

    state._prepare_backend = choose_shoal
