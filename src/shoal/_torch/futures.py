"""Lets shoal's futures into torch's collector."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def collect_own_futures(kind: type, collect: Callable[[Sequence[Any]], Any]) -> None:
    """Has `torch.futures.collect_all` and `wait_all` use `collect` for lists with a future of this kind.

    Python cannot fail a C++ future and keep the error's type, so torch's collector would take the failure of
    such a future for a result. Lists of other futures go to torch as before.
    """
    native = torch._C._collect_all

    def collect_all(futures: Any) -> Any:
        if isinstance(futures, list | tuple) and any(isinstance(future, kind) for future in futures):
            return collect(futures)
        return native(futures)

    torch._C._collect_all = collect_all
