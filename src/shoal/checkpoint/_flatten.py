"""Turns a nested state into a flat list of tensors and plain values, keyed as DCP keys them."""

import fnmatch
import logging
import pickle
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shoal._torch import checkpoint as internals
from shoal.checkpoint import _classes, _values, _wrappers
from shoal.checkpoint._boxes import Box
from shoal.checkpoint._manifest import Path, inner_step, join, step_text
from shoal.checkpoint._stateful import SCALARS, StateDicts, is_stateful, loads_in_place, too_deep, unwrap
from shoal.checkpoint._tensors import Held, Locator, is_storable

Keys = str | Iterable[str]

_MAX_DEPTH = 200  # a load must be able to recurse as deep
_UNSAVABLE = (TypeError, AttributeError, pickle.PicklingError)

_log = logging.getLogger("shoal")


@dataclass(slots=True)
class Leaf:
    key: str
    path: Path
    per_rank: bool
    tensor: Held | None = None
    value: Any = None  # encoded
    classes: tuple[Any, ...] = ()  # as in `Entry`
    wrappers: tuple[tuple[Box, Any], ...] = ()  # the parts that are wrapper subclasses, each with its description


@dataclass
class FlatState:
    leaves: dict[str, Leaf] = field(default_factory=dict)
    # The keys in each container that is not per rank, which must be the same on all ranks. None for a dict with
    # tensors in it, whose keys may be spread over the ranks, as those of pipeline stages are.
    container_keys: dict[str, list[str] | None] = field(default_factory=dict)


def key_list(keys: Keys, argument: str) -> list[str]:
    listed = [keys] if isinstance(keys, str) else list(keys)
    if not all(isinstance(key, str) for key in listed):
        raise ValueError(f"{argument} must be a key or a list of keys, not {keys!r}")
    return listed


def flatten(state: Any, per_rank: Keys = ()) -> FlatState:
    flattener = _Flattener(key_list(per_rank, "per_rank"), StateDicts(state))
    try:
        flattener.visit(state, None, (), False)
    except RecursionError:
        raise too_deep() from None
    return flattener.flat


def flatten_tensor(key: str, held: Held) -> list[Leaf]:
    """A leaf for the tensor, and one for each inner tensor of those parts that are wrapper subclasses."""
    flattener = _Flattener([], StateDicts({}))
    flattener.tensor(held, key, (key,), False)
    return list(flattener.flat.leaves.values())


class _Flattener:
    def __init__(self, per_rank: list[str], state_dicts: StateDicts) -> None:
        self.flat = FlatState()
        self._state_dicts = state_dicts
        self._added: list[Leaf] = []
        self._locator = Locator()
        patterns = [form for key in per_rank for form in (fnmatch.translate(key), re.escape(key))]
        self._per_rank = re.compile("|".join(patterns)) if patterns else None

    def visit(self, node: Any, key: str | None, path: Path, per_rank: bool) -> bool:
        """Adds the leaves at and below a node. Returns whether any is a tensor."""
        if len(path) > _MAX_DEPTH:
            raise too_deep()
        per_rank = per_rank or bool(self._per_rank and key is not None and self._per_rank.fullmatch(key))
        if key is not None and type(node) in SCALARS:
            self._add(Leaf(key, path, per_rank, value=_values.encode(node)))
            return False
        if isinstance(node, torch.Generator):
            node = node.get_state()
        first = len(self._added)
        if key is not None and is_storable(node):
            held = self._locator.held(key, node)
            self.tensor(held, key, path, per_rank)
            if type(node) is not torch.Tensor and not (held.distributed or held.numpy or internals.is_wrapper(node)):
                self._note_class(node, path, first)
            return True
        if isinstance(node, nn.Module):
            self._module(node, key, path, per_rank)
            return True
        if is_stateful(node):
            if not callable(getattr(node, "load_state_dict", None)):
                _log.warning("key %r will load only into a dict: %s has no `load_state_dict`", key, type(node).__name__)
            return self.visit(self._state_dicts.of(node), key, path, per_rank)
        children = _children(node, key)
        has_tensors, is_named_tuple = False, isinstance(node, tuple) and hasattr(node, "_fields")
        if children or (key is None and isinstance(node, Mapping)):
            has_tensors = self._container(node, children, key, path, per_rank)
        elif key is None:
            raise ValueError(f"`state_dict` returned a {type(node).__name__}. Put the object in a dict, under a key.")
        else:  # a class that is noted beside the value needs no newer format version
            plain = {} if isinstance(node, Mapping) else tuple(node) if is_named_tuple else node
            self._add(Leaf(key, path, per_rank, value=_encoded(plain, key)))
        if path and (children or is_named_tuple or isinstance(node, Mapping)):
            self._note_class(node, path, first)
        return has_tensors

    def tensor(self, held: Held, key: str, path: Path, per_rank: bool) -> None:
        mesh = held.mesh if per_rank else None
        leaf = Leaf(
            key, path, per_rank and not held.distributed, held if mesh == held.mesh else held._replace(mesh=None)
        )
        self._add(leaf)
        wrapped = [(box, part) for box, part in held.parts if internals.is_wrapper(part)]
        if wrapped:
            held.parts[:] = [(box, part) for box, part in held.parts if not internals.is_wrapper(part)]
        for box, part in wrapped:
            try:
                description, inner_tensors = _wrappers.describe(part)
            except _UNSAVABLE as error:
                raise ValueError(f"key {key!r} is a {type(part).__name__} that cannot be saved: {error}") from error
            leaf.wrappers += ((box, description),)
            for name, tensor in inner_tensors.items():
                step = inner_step(box, held.shape, name)
                inner = self._locator.held(join(key, step_text(step)), tensor)
                if held.distributed:
                    inner = inner._replace(distributed=True, replicated=held.replicated, mesh=mesh)
                self.tensor(inner, join(key, step_text(step)), (*path, step), per_rank)

    def _container(
        self, node: Any, children: list[tuple[Any, Any]], key: str | None, path: Path, per_rank: bool
    ) -> bool:
        names = [step_text(step) for step, _ in children]
        has_tensors = False
        for name, (step, child) in zip(names, children, strict=True):
            has_tensors |= self.visit(child, join(key, name), (*path, step), per_rank)
        if key is not None and not per_rank:
            if self._per_rank:
                names = [name for name in names if not self._per_rank.fullmatch(join(key, name))]
            self.flat.container_keys[key] = None if has_tensors and isinstance(node, Mapping) else sorted(names)
        return has_tensors

    def _module(self, wrapped: nn.Module, key: str | None, path: Path, per_rank: bool) -> None:
        module, ddp = unwrap(wrapped)
        stale = _stale_buffers(ddp)
        for raw_name, child in self._state_dicts.of(module).items():
            name, first = internals.without_compile_marks(raw_name), len(self._added)
            self.visit(child, join(key, str(name)), (*path, _step(name, key)), per_rank)
            for leaf in self._added[first:] if name in stale else ():
                if leaf.tensor and not (leaf.per_rank or leaf.tensor.distributed):
                    leaf.tensor = leaf.tensor._replace(stale=True)

    def _note_class(self, node: Any, path: Path, first: int) -> None:
        """The first leaf at or below a node records the node's class."""
        if first < len(self._added) and (description := _classes.describe(node)):
            leaf = self._added[first]
            leaf.classes += ((len(leaf.path) - len(path), *description),)

    def _add(self, leaf: Leaf) -> None:
        if self.flat.leaves.setdefault(leaf.key, leaf) is not leaf:
            raise ValueError(f"two values of the state have the key {leaf.key!r}. Rename one.")
        self._added.append(leaf)


def _encoded(value: Any, key: str | None) -> Any:
    try:
        return _values.encode(value)
    except _UNSAVABLE as error:
        raise ValueError(f"key {key!r} cannot be saved: {error}. Give it a `state_dict` method.") from error


def _stale_buffers(ddp: DistributedDataParallel | None) -> set[str]:
    """The buffers that DDP's next forward pass will overwrite with those of its first rank."""
    if ddp is None or not ddp.broadcast_buffers or ddp.process_group.rank() == 0:
        return set()
    names = {name for name, _ in ddp.module.named_buffers(remove_duplicate=False)}
    return set(map(internals.without_compile_marks, names - set(ddp.parameters_to_ignore)))


def _children(node: Any, key: str | None) -> list[tuple[Any, Any]]:
    """The step to each child, and the child. Empty if the node is stored as one value."""
    if isinstance(node, Mapping):
        return [(_step(name, key), child) for name, child in node.items()]
    if isinstance(node, list | tuple) and (loads_in_place(node) or _lists_a_dict(node)):
        kind = "list" if isinstance(node, list) else "tuple"
        return [((kind, index), child) for index, child in enumerate(node)]
    return []


def _step(name: Any, key: str | None) -> Any:
    return name if type(name) in (str, int) else ("key", _encoded(name, join(key, str(name))), str(name))


def _lists_a_dict(node: Any) -> bool:
    items = [item for item in node if type(item) not in SCALARS] if isinstance(node, list) else ()
    return any(isinstance(item, Mapping) or _lists_a_dict(item) for item in items)
