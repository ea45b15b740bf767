"""Lays a state beside a checkpoint, and works out what to read and assign. It changes nothing itself."""

import copy
import functools
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shoal._torch import checkpoint as internals
from shoal.checkpoint import _optimizers
from shoal.checkpoint._flatten import check_root, is_live, is_stateful, unwrap
from shoal.checkpoint._manifest import Entry, is_within, join
from shoal.checkpoint._saved import Saved, like
from shoal.checkpoint._source import Request
from shoal.checkpoint._tensors import Locator, dtype_of, identity, is_storable, shareable

# Where a node is. The caller's own containers are updated in place. An object's `state_dict` is copied, and
# its keys must match. Deeper in it, what holds no tensor is the object's own affair, and is replaced whole.
_CALLERS, _OBJECTS, _INSIDE = range(3)


@dataclass
class Misfits:
    missing: list[str] = field(default_factory=list)
    mismatched: dict[str, str] = field(default_factory=dict)  # with the reason
    resized: list[str] = field(default_factory=list)  # saved per rank by another number of ranks
    unused_own: list[str] = field(default_factory=list)
    unused_shared: list[str] = field(default_factory=list)  # left over only if no other rank uses them


class Match:
    def __init__(self, state: Any, saved: Saved, only: list[str] | None) -> None:
        self.saved = saved
        self.misfits = Misfits()
        self.requests: list[Request] = []
        self.assignments: list[Callable[[], object]] = []  # to run once the requests are filled
        self._only = only
        self._locator = Locator()
        self._used: set[str] = set()
        self._filled: dict[object, Entry] = {}
        self._distributed_shapes: set[tuple[int, ...]] = set()
        self._bare_optimizer_states: list[str] = []
        self._targets: list[Any] = []
        self._absent: dict[str, Any] = {}
        check_root(state)
        self.visit(state, None, _CALLERS)
        self._conclude()

    def visit(self, node: Any, key: str | None, where: int = _INSIDE) -> Any:
        """What is to stand in the node's place: itself, unless it cannot be filled in place."""
        if key is not None:
            if self._only is not None and not any(is_within(key, k) or is_within(k, key) for k in self._only):
                return node
            if is_storable(node):
                return self._tensor(node, key, where)
        if isinstance(node, torch.Generator):
            self.assignments.append(functools.partial(node.set_state, self.visit(node.get_state(), key)))
        elif isinstance(node, nn.Module):
            self._module(unwrap(node)[0], key)
        elif is_stateful(node):
            self._object(node, key)
        elif isinstance(node, Mapping) and node and (where != _INSIDE or self.takes_part_of(key) or is_live(node)):
            return self._container(node, list(node.items()), key, where)
        elif isinstance(node, list | tuple) and node and (self.takes_part_of(key) or is_live(node)):
            return self._container(node, list(enumerate(node)), key, where)
        else:
            return self._plain(node, key, where)
        return node

    def takes_part_of(self, key: str | None) -> bool:
        """Whether `only` leaves out some of what is below a key, so that its value must not be replaced whole."""
        return self._only is not None and key is not None and not any(is_within(key, k) for k in self._only)

    def use(self, entries: list[Entry]) -> bool:
        """Marks entries as not left over. Returns whether this rank may load them."""
        self._used.update([entry.key for entry in entries])
        foreign = [entry.key for entry in entries if entry.key in self.saved.foreign]
        self.misfits.resized += foreign
        return not foreign

    def fill(self, entry: Entry, tensor: Any) -> Any:
        """Has a tensor of the entry's shape filled, and returns it."""
        held = self._locator.held(entry.key, tensor)
        self._targets.append(tensor)
        if held.distributed:
            self._distributed_shapes.add(held.shape)
        for box, part in held.parts:
            first = self._filled.setdefault(identity(part), entry)
            if first is not entry and _known_to_differ(first, entry):
                self.misfits.mismatched[entry.key] = f"tied to {first.key} here, but saved with other values"
            else:
                self.requests.append((entry, box, part))
        return tensor

    def fresh(self, entry: Entry) -> Any:
        """The entry's value, or a new tensor that will hold it whole."""
        if not entry.dtype:
            return self.saved.source.value(entry)
        tensor = self.fill(entry, torch.empty(entry.shape, dtype=dtype_of(entry.dtype), device="cpu"))
        return tensor.numpy() if entry.numpy else tensor

    def _tensor(self, node: Any, key: str, where: int) -> Any:
        entry = self.saved.entries.get(key)
        if entry is None:
            self.misfits.missing.append(key)
            self._absent[key] = node
        elif not self.use([entry]):
            pass
        elif not entry.dtype and isinstance(node, np.ndarray) and is_storable(value := self.saved.source.value(entry)):
            return value  # DCP pickles arrays
        elif not entry.dtype or entry.shape != node.shape:
            self.misfits.mismatched[key] = f"saved as {entry.summary()}, but has the shape {list(node.shape)} here"
        elif isinstance(node, np.ndarray):
            return self.fill(entry, shareable(node))
        elif node.is_meta and where == _CALLERS:
            device = node.device_mesh.device_type if isinstance(node, DTensor) else "cpu"
            return self.fill(entry, torch.empty_like(node, device=device))
        else:
            self.fill(entry, node)
        return node

    def _plain(self, node: Any, key: str | None, where: int) -> Any:
        """A value with no tensor in it takes whatever was saved at its key, however that is nested."""
        entries = self.saved.at(key)
        is_empty_dict = isinstance(node, Mapping) and not node
        if not entries and key is not None and not is_empty_dict:
            self.misfits.missing.append(key)
        if not self.use(entries):  # only an empty dict can take a part without mixing two states
            entries = [entry for entry in entries if is_empty_dict and entry.key not in self.saved.foreign]
        if not entries:
            return node
        if key is not None and self._is_optimizer_state(key):
            self._bare_optimizer_states.append(key)
        loaded = like(node, self.saved.rebuild(key, entries, self.fresh))
        if where == _CALLERS and isinstance(node, MutableMapping) and isinstance(loaded, Mapping):
            self.assignments.append(functools.partial(node.update, loaded))
            return node
        return loaded

    def _is_optimizer_state(self, key: str) -> bool:
        parent, dot, name = key.rpartition(".")
        return name == "state" and f"{parent}{dot}param_groups.0.params" in self.saved.entries

    def _container(self, node: Any, children: list[tuple[Any, Any]], key: str | None, where: int) -> Any:
        entry = None if key is None else self.saved.entries.get(key)
        is_sequence = isinstance(node, list | tuple)
        if is_sequence and entry and not entry.dtype and is_live(value := self.saved.source.value(entry)):
            return like(node, value) if self.use([entry]) else node  # DCP pickles a tuple of tensors whole
        below = _CALLERS if where == _CALLERS else _INSIDE
        loaded = [(name, child, self.visit(child, join(key, str(name)), below)) for name, child in children]
        return self._with(node, {name: new for name, old, new in loaded if new is not old}, where == _CALLERS)

    def _with(self, node: Any, changes: dict[Any, Any], in_place: bool) -> Any:
        if isinstance(node, tuple):
            items = [changes.get(index, item) for index, item in enumerate(node)]
            return getattr(node, "_make", tuple)(items) if changes else node
        if in_place and isinstance(node, MutableMapping | list):
            self.assignments += [functools.partial(node.__setitem__, *change) for change in changes.items()]
            return node
        result = copy.copy(node) if isinstance(node, dict | list) else dict(node)
        for name, value in changes.items():
            result[name] = value
        return result

    def _object(self, node: Any, key: str | None) -> None:
        if not callable(getattr(node, "load_state_dict", None)):
            raise ValueError(f"key {key!r} cannot be loaded: {type(node).__name__} has no `load_state_dict`")
        present = node.state_dict()
        if isinstance(node, torch.optim.Optimizer) and _optimizers.is_standard(present):
            loaded = _optimizers.state_to_load(self, node, present, key)
            if loaded is None:
                return
        else:
            loaded = self.visit(present, key, _OBJECTS)
        self.assignments.append(functools.partial(node.load_state_dict, loaded))

    def _module(self, module: nn.Module, key: str | None) -> None:
        present = module.state_dict()
        changes, wrapped_keys = {}, None
        for name, child in present.items():
            child_key = join(key, internals.without_compile_marks(name))
            if child_key not in self.saved.entries:
                wrapped_keys = self._wrapped_keys(key) if wrapped_keys is None else wrapped_keys
                child_key = wrapped_keys.get(child_key, child_key)
            if (loaded := self.visit(child, child_key)) is not child:
                changes[name] = loaded
        # `load_state_dict` takes quadratic time in the submodules, so skip it if it has nothing to do.
        if changes or not internals.loads_by_copy_alone(module):
            self.assignments.append(functools.partial(module.load_state_dict, self._with(present, changes, False)))

    def _wrapped_keys(self, key: str | None) -> dict[str, str]:
        """The keys saved from the `state_dict` of a DDP or compiled wrapper, by their plain form."""
        prefix = join(key, "")
        names = {e.key: internals.without_compile_marks(e.key.removeprefix(prefix)) for e in self.saved.at(key)}
        by_ddp = all(name.startswith("module.") for name in names.values())
        return {prefix + name.removeprefix("module." * by_ddp): saved for saved, name in names.items()}

    def _conclude(self) -> None:
        if self._absent:  # a file may hold tied weights under one of their names only
            loaded = set(map(identity, self._targets))
            tied = {key for key, tensor in self._absent.items() if identity(tensor) in loaded}
            self.misfits.missing = [key for key in self.misfits.missing if key not in tied]
        for key, entry in self.saved.entries.items():
            if key not in self._used:
                unused = self.misfits.unused_shared if entry.rank is None else self.misfits.unused_own
                unused.append(key)
        self.misfits.missing += [k for k in self._only or () if not self.saved.at(k)]
        for key in self._bare_optimizer_states:
            if any(entry.shape in self._distributed_shapes for entry in self.saved.at(key) if entry.shape):
                raise ValueError(
                    f"key {key!r} is empty, so it does not show how to shard the optimizer's state. "
                    "Put the optimizer itself in the state, not its `state_dict()`."
                )


def _known_to_differ(first: Entry, second: Entry) -> bool:
    cut_alike = first.dtype == second.dtype and [p.box for p in first.pieces] == [p.box for p in second.pieces]
    return cut_alike and [p.checksum for p in first.pieces] != [p.checksum for p in second.pieces]
