"""The private torch names that RemoteModule needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


def parse_remote_device(text: str) -> tuple[str | int | None, torch.device]:
    """The worker's name or rank, and the device."""
    parsed = torch.distributed._remote_device(text)
    return parsed.worker_name() or parsed.rank(), parsed.device()


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    return tree_map_only(Tensor, function, value)
