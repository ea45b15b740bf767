"""The objects of a state: modules, optimizers, and whatever else has a `state_dict` method."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shoal._torch import checkpoint as internals
from shoal.checkpoint._manifest import join
from shoal.checkpoint._tensors import is_storable

SCALARS = frozenset({int, float, str, bool, bytes, type(None)})


def is_stateful(value: Any) -> bool:
    owner = type(value) if isinstance(value, Mapping) else value  # a dict may offer its items as attributes
    return callable(getattr(owner, "state_dict", None)) and not isinstance(value, type)


def check_state(state: Any) -> None:
    if not (isinstance(state, Mapping) or is_stateful(state)):
        raise ValueError(f"the state must be a dict or have a `state_dict` method. It is a {type(state).__name__}.")


def loads_in_place(value: Any) -> bool:
    """Whether this is, or contains, a tensor or an object. Any other value is replaced by a load."""
    if is_storable(value) or is_stateful(value) or isinstance(value, torch.Generator):
        return True
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return any(loads_in_place(item) for item in items if type(item) not in SCALARS)


def unwrap(module: nn.Module) -> tuple[nn.Module, DistributedDataParallel | None]:
    """The model inside DDP and `torch.compile`, and its DDP wrapper if it has one."""
    ddp = None
    while True:
        if isinstance(module, DistributedDataParallel):
            ddp, module = module, module.module
        elif (inner := internals.uncompiled(module)) is not module:
            module = inner
        else:
            return module, ddp


class StateDicts:
    """Calls `state_dict` once on each object whose key is `wanted`, in the sorted order of the keys.

    `state_dict` may make collectives, so all ranks must call it in one order, however each lists its objects.
    """

    def __init__(self, state: Any, wanted: Callable[[str], bool] | None = None) -> None:
        """A load passes `wanted`, and a save does not."""
        check_state(state)
        self._wanted = wanted
        self.plain_modules: set[int] = set()  # by id, those whose `load_state_dict` provably does nothing but copy
        self._results: dict[int, tuple[Any, Any]] = {}  # by id, with the object itself, so that no id is used again
        try:
            self._collect(state, None)
        except RecursionError:
            raise too_deep() from None

    def of(self, stateful: Any) -> Any:
        if id(stateful) not in self._results:
            options = {}
            if self._wanted and isinstance(stateful, nn.Module) and internals.loads_by_copy_alone(stateful):
                self.plain_modules.add(id(stateful))
                options["keep_vars"] = True  # detaching a DTensor is slow
            self._results[id(stateful)] = stateful, stateful.state_dict(**options)
        return self._results[id(stateful)][1]

    def _collect(self, node: Any, key: str | None) -> None:
        if is_stateful(node):
            self._collect(self.of(unwrap(node)[0] if isinstance(node, nn.Module) else node), key)
            return
        items = node.items() if isinstance(node, Mapping) else enumerate(node) if isinstance(node, list | tuple) else ()
        children = [
            (join(key, str(name)), child)
            for name, child in items
            if type(child) not in SCALARS and not isinstance(child, torch.Tensor)
        ]
        for child_key, child in sorted(children, key=lambda pair: pair[0]):
            if self._wanted is None or self._wanted(child_key):
                self._collect(child, child_key)


def too_deep() -> ValueError:
    return ValueError("the state contains itself, or is nested too deeply")
