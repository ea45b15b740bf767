"""Turns a nested state into a flat list of tensors and plain values, keyed as DCP keys them."""

import fnmatch
import pickle
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shoal._torch import checkpoint as internals
from shoal.checkpoint import _values
from shoal.checkpoint._manifest import Path, join, step_text
from shoal.checkpoint._tensors import Held, Locator, is_storable

Keys = str | Iterable[str]


@dataclass(slots=True)
class Leaf:
    key: str
    path: Path
    own: bool  # each rank keeps its own
    tensor: Held | None = None
    value: Any = None  # encoded


@dataclass
class FlatState:
    leaves: dict[str, Leaf] = field(default_factory=dict)
    # What each shared container holds, which ranks must agree on. None for a dict with tensors in it, whose
    # keys may be spread over the ranks as a pipeline's are.
    outlines: dict[str, list[str] | None] = field(default_factory=dict)


def is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and not isinstance(value, type)


def is_live(value: Any) -> bool:
    """Whether a load fills this, or something in it, in place."""
    if isinstance(value, Mapping):
        return any(map(is_live, value.values()))
    if isinstance(value, list | tuple):
        return any(is_live(item) for item in value if type(item) not in (int, float, str))
    return is_storable(value) or is_stateful(value) or isinstance(value, torch.Generator)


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


def key_list(keys: Keys, argument: str) -> list[str]:
    listed = [keys] if isinstance(keys, str) else list(keys)
    if not all(isinstance(key, str) for key in listed):
        raise ValueError(f"{argument} must be a key or a list of keys, not {keys!r}")
    return listed


def check_root(state: Any) -> None:
    if not (isinstance(state, Mapping) or is_stateful(state)):
        raise ValueError(f"the state must be a dict or have a `state_dict` method. It is a {type(state).__name__}.")


def flatten(state: Any, per_rank: Keys = ()) -> FlatState:
    check_root(state)
    flattener = _Flattener(key_list(per_rank, "per_rank"))
    try:
        flattener.visit(state, None, (), False)
    except RecursionError:
        raise ValueError("the state contains itself, or is nested too deeply") from None
    return flattener.flat


class _Flattener:
    def __init__(self, per_rank: list[str]) -> None:
        self.flat = FlatState()
        self._locator = Locator()
        patterns = [form for key in per_rank for form in (fnmatch.translate(key), re.escape(key))]
        self._per_rank = re.compile("|".join(patterns)) if patterns else None

    def visit(self, node: Any, key: str | None, path: Path, own: bool) -> bool:
        """Adds the leaves at and below a node. Returns whether any is a tensor."""
        own = own or bool(self._per_rank and key is not None and self._per_rank.fullmatch(key))
        if isinstance(node, torch.Generator):
            node = node.get_state()
        if key is not None and is_storable(node):
            held = self._locator.held(key, node)
            self._add(Leaf(key, path, own and not held.distributed, held))
            return True
        if isinstance(node, nn.Module):
            self._module(node, key, path, own)
            return True
        if is_stateful(node):
            return self.visit(node.state_dict(), key, path, own)
        children = _children(node)
        if children or key is None:
            return self._container(node, children, key, path, own)
        try:
            self._add(Leaf(key, path, own, value=_values.encode({} if isinstance(node, Mapping) else node)))
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise ValueError(f"key {key!r} cannot be saved: {error}. Give it a `state_dict` method.") from error
        return False

    def _container(self, node: Any, children: list[tuple[Any, Any]], key: str | None, path: Path, own: bool) -> bool:
        names = [step_text(step) for step, _ in children]
        tensors = False
        for name, (step, child) in zip(names, children, strict=True):
            tensors |= self.visit(child, join(key, name), (*path, step), own)
        if key is not None and not own:
            if self._per_rank:
                names = [name for name in names if not self._per_rank.fullmatch(join(key, name))]
            self.flat.outlines[key] = None if tensors and isinstance(node, Mapping) else sorted(names)
        return tensors

    def _module(self, wrapped: nn.Module, key: str | None, path: Path, own: bool) -> None:
        module, ddp = unwrap(wrapped)
        stale = _stale_buffers(ddp)
        for raw_name, child in module.state_dict().items():
            name = internals.without_compile_marks(raw_name)
            self.visit(child, join(key, name), (*path, name), own)
            leaf = self.flat.leaves.get(join(key, name)) if name in stale else None
            if leaf and leaf.tensor and not (leaf.own or leaf.tensor.distributed):
                leaf.tensor = leaf.tensor._replace(stale=True)

    def _add(self, leaf: Leaf) -> None:
        if self.flat.leaves.setdefault(leaf.key, leaf) is not leaf:
            raise ValueError(f"two values of the state have the key {leaf.key!r}. Rename one.")


def _stale_buffers(ddp: DistributedDataParallel | None) -> set[str]:
    """The buffers that DDP's next forward pass will overwrite with those of its first rank."""
    if ddp is None or not ddp.broadcast_buffers or ddp.process_group.rank() == 0:
        return set()
    names = {name for name, _ in ddp.module.named_buffers(remove_duplicate=False)}
    return set(map(internals.without_compile_marks, names - set(ddp.parameters_to_ignore)))


def _children(node: Any) -> list[tuple[Any, Any]]:
    """The step to each child, and the child. Empty if the node is stored as one value."""
    if isinstance(node, Mapping):
        return [(name if type(name) in (str, int) else _odd_step(name), child) for name, child in node.items()]
    if isinstance(node, list | tuple) and (is_live(node) or _lists_a_dict(node)):
        kind = "list" if isinstance(node, list) else "tuple"
        return [((kind, index), child) for index, child in enumerate(node)]
    return []


def _lists_a_dict(node: Any) -> bool:
    return isinstance(node, list) and any(isinstance(item, Mapping) or _lists_a_dict(item) for item in node)


def _odd_step(name: Any) -> tuple[str, Any, str]:
    return "key", _values.encode(name), str(name)
