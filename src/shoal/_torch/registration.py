"""Registers the backend. This is loaded inside `import torch`, so it imports nothing else."""

from collections.abc import Callable
from typing import Any

from torch.distributed import Backend


class _Plugins(dict[str, Any]):
    """torch leaves a "cpu:gloo" group without a default backend once `keys()` shows any plugin.

    Having shoal installed must not change a program that does not use it.
    """

    def keys(self) -> Any:
        return {name: None for name in self if name != "SHOAL"}.keys()


def register_backend(creator: Callable[[Any, Any], Any]) -> None:
    Backend.register_backend("shoal", creator, extended_api=True, devices=["cpu", "cuda"])
    Backend._plugins = _Plugins(Backend._plugins)
