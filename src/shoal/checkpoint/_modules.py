"""What a load needs to know of modules: which tensors are theirs, and which of those must keep their shape."""

import contextlib
import functools
import gc
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shoal._torch import checkpoint as internals
from shoal.checkpoint._stateful import is_stateful
from shoal.checkpoint._tensors import identity, is_distributed, is_storable, local_of


class ModuleTensors:
    """A module's parameters and buffers, by their names in its `state_dict`. They are listed only if asked for."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    @functools.cached_property
    def by_name(self) -> dict[str, torch.Tensor]:
        parameters = self._module.named_parameters(remove_duplicate=False)
        return dict([*parameters, *self._module.named_buffers(remove_duplicate=False)])

    def subclassed(self, state_dict: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """The parameters and buffers themselves, where a `state_dict` shows them as tensor subclasses."""
        names = [name for name, child in state_dict.items() if type(local_of(child)) is not torch.Tensor]
        return {name: self.by_name[name] for name in names if name in self.by_name}

    def tied_names(self, name: str) -> list[str]:
        return self._names_by_id[id(self.by_name[name])] if name in self.by_name else []

    def has_custom_loader(self, name: str) -> bool:
        """Whether the program's own code sees this key in `load_state_dict`, and so may resize or add the tensor."""
        parts = name.split(".")
        return any(".".join(parts[:end]) in self._custom_loaders for end in range(len(parts)))

    @functools.cached_property
    def _names_by_id(self) -> dict[int, list[str]]:
        names: dict[int, list[str]] = {}
        for name, tensor in self.by_name.items():
            names.setdefault(id(tensor), []).append(name)
        return names

    @functools.cached_property
    def _custom_loaders(self) -> set[str]:
        parts = self._module.named_modules(remove_duplicate=False)
        return {name for name, part in parts if internals.has_custom_loader(part, root=not name)}


def load_module(module: nn.Module, state_dict: Any, key: str | None, holds_own_tensors: bool) -> None:
    try:
        with _SkipSelfCopies() if holds_own_tensors else contextlib.nullcontext():
            module.load_state_dict(state_dict)
    except RuntimeError as error:
        raise ValueError(f"the module{'' if key is None else f' at key {key!r}'} refused its state: {error}") from error


class _SkipSelfCopies(torch.overrides.TorchFunctionMode):
    """A parameter that was filled in place is copied onto itself, and a subclass's `copy_` may quantize it again."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.copy_ and len(args) > 1 and args[0] is args[1]:
            return args[0]
        return function(*args, **kwargs or {})


class ModelMemory:
    """Recognises the tensors of modules and optimizers inside the `state_dict` of some other object.

    Such an object is often a thin wrapper of a model, where another shape or key is a misfit, to be reported before
    anything changes. A `state_dict` holds detached tensors, so only their memory shows whose they are.
    """

    def is_in(self, node: Any) -> bool:
        """Whether a node is or contains such a tensor, a distributed tensor, or an object with a state of its own."""
        if is_storable(node):
            return isinstance(node, torch.Tensor) and (is_distributed(node) or identity(node) in self._identities)
        if is_stateful(node) or isinstance(node, torch.Generator):
            return True
        items = node.values() if isinstance(node, Mapping) else node if isinstance(node, list | tuple) else ()
        return any(map(self.is_in, items))

    @functools.cached_property
    def _identities(self) -> set[object]:
        """This scans the heap, so ask only about what differs from the checkpoint."""
        tensors: list[Any] = []
        for owner in [each for each in gc.get_objects() if issubclass(type(each), nn.Module | torch.optim.Optimizer)]:
            if isinstance(owner, nn.Module):
                tensors += internals.fixed_tensors(owner)
            else:
                states = vars(owner).get("state", {}).values()
                tensors += [tensor for state in states if isinstance(state, dict) for tensor in state.values()]
        return {identity(tensor) for tensor in tensors if isinstance(tensor, torch.Tensor) and is_storable(tensor)}
