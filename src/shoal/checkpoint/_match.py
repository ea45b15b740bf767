"""Compares a state with a checkpoint, and works out what to read and assign. It changes nothing itself."""

import copy
import enum
import functools
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shoal._torch import checkpoint as internals
from shoal.checkpoint import _classes, _optimizers
from shoal.checkpoint._boxes import whole
from shoal.checkpoint._manifest import Entry, Path, join, key_of
from shoal.checkpoint._modules import ModelMemory, ModuleTensors, load_module
from shoal.checkpoint._reads import Reads
from shoal.checkpoint._saved import Saved, children_of, is_hollow, step_to
from shoal.checkpoint._stateful import StateDicts, is_stateful, loads_in_place, unwrap
from shoal.checkpoint._tensors import dtype_name, dtype_of, identity, is_distributed, is_storable, shareable

_PRESENT = object()  # holds the place of a child that the state has already


class _Where(enum.Enum):
    """Where a node is, which decides how it may differ from what was saved."""

    CALLER = enum.auto()  # in the caller's own containers, which are updated in place: keys and shapes must match
    OBJECT = enum.auto()  # the `state_dict` of an object: it may gain keys, but not lose any
    INSIDE = enum.auto()  # deeper in it: it takes the saved keys, lengths and shapes, unless it is part of a model
    FIXED = enum.auto()  # a module's parameter or buffer: the shape must match
    RESIZABLE = enum.auto()  # one that the module's own `load_state_dict` may resize


class Match:
    """`unclaimed` are the shared keys that no rank asks for, which an object may take. None stands for any."""

    def __init__(
        self, state: Any, state_dicts: StateDicts, saved: Saved, strict: bool, unclaimed: Collection[str] | None
    ) -> None:
        self.reads = Reads(saved)
        self.misfits = self.reads.misfits
        self.updates: list[Callable[[], object]] = []  # of the caller's containers, to run after the reads
        self.loads: list[tuple[str, Callable[[], object]]] = []  # each object's `load_state_dict`, by its key
        self._saved = saved
        self._state_dicts = state_dicts
        self._strict = strict
        self._unclaimed = unclaimed
        self._model_memory = ModelMemory()
        self._bare_optimizer_states: list[Path] = []
        self._found: list[Any] = []  # the tensors that the checkpoint has a key for
        self._absent: dict[str, Any] = {}
        self._materialized: dict[tuple[object, str], torch.Tensor] = {}
        if self._visit(state, None, (), _Where.CALLER) is not state:
            raise ValueError(f"the state is a {type(state).__name__}, which cannot be changed in place. Pass a dict.")
        self._conclude()

    def _visit(self, node: Any, key: str | None, path: Path, where: _Where) -> Any:
        """What is to stand in the node's place: itself, unless it cannot be filled in place."""
        if key is not None:
            if not self._saved.selects_some(key):
                return node
            if is_storable(node):
                return self._tensor(node, key, path, where)
        if isinstance(node, torch.Generator):
            self._load_later(key, node.set_state, self._visit(node.get_state(), key, path, _Where.FIXED))
        elif isinstance(node, nn.Module):
            self._module(unwrap(node)[0], key, path)
        elif is_stateful(node):
            self._object(node, key, path)
        elif isinstance(node, Mapping | list | tuple) and node and not self._is_replaced_whole(node, key, path, where):
            return self._container(node, key, path, where)
        else:
            return self._replace(node, key, path, where)
        return node

    def _visit_child(self, child: Any, name: Any, key: str | None, path: Path, where: _Where) -> Any:
        return self._visit(child, join(key, str(name)), (*path, step_to(name)), where)

    def _load_later(self, key: str | None, load: Callable[..., object], *arguments: Any) -> None:
        self.loads.append((key or "", functools.partial(load, *arguments)))

    def _tensor(self, node: Any, key: str, path: Path, where: _Where) -> Any:
        entry = self._saved.entries.get(key)
        if entry is None:
            if where is _Where.INSIDE and self._saved.at(path) and not self._model_memory.is_in(node):
                return self._replace(node, key, path, where)
            self.misfits.missing.append(key)
            self._absent[key] = node
            return node
        if not self.reads.use([entry]):
            return node
        self._found.append(node)
        fits = bool(entry.dtype) and entry.shape == self.reads.locator.shape(key, node)
        if where is _Where.RESIZABLE and not fits and not is_distributed(node):
            return self.reads.fresh(entry, node)
        is_other = where is _Where.INSIDE and not (fits and self._holds_exactly(node, entry))
        if is_other and not self._model_memory.is_in(node):
            return self._other_tensor(node, entry, fits)
        if not entry.dtype:
            return self._from_value(node, entry)
        if not fits:
            return self._mismatch(node, entry)
        if isinstance(node, np.ndarray):
            return self.reads.fill(entry, shareable(node))
        if where is _Where.CALLER and _is_meta(node):
            if self._saved.is_wrapper(entry) and not is_distributed(node):
                return self.reads.fresh(entry, node)
            device = node.device_mesh.device_type if isinstance(node, DTensor) else "cpu"
            node = self._materialized.setdefault((identity(node), key), torch.empty_like(node, device=device))
        return self.reads.fill(entry, node)

    def _holds_exactly(self, node: Any, entry: Entry) -> bool:
        """Whether a tensor of the entry's shape can take it in place, in value and in type."""
        if isinstance(node, np.ndarray):
            return entry.numpy and node.dtype.name == entry.dtype
        if is_distributed(node):
            return True
        if entry.numpy or dtype_name(node.dtype) != entry.dtype or self.reads.is_filled_already(entry, node):
            return False
        if internals.is_wrapper(node):
            saved = self._saved.description(entry, whole(entry.shape))
            return saved.class_name == _classes.name_of(type(node)) if saved else self._saved.is_wrapper(entry)
        return not self._saved.is_split(entry) and not _is_broadcast(node)

    def _other_tensor(self, node: Any, entry: Entry, fits: bool) -> Any:
        """An object gets a tensor as it was saved, and its `load_state_dict` decides what to do with it."""
        on_torch = isinstance(node, torch.Tensor)
        is_plain = on_torch and not (self._saved.is_split(entry) or internals.is_wrapper(node) or _is_broadcast(node))
        if fits and is_plain and not self.reads.is_filled_already(entry, node):
            self.reads.fill(entry, node)  # for an object that counts on a load in place, as DCP's is
        if on_torch and entry.dtype and not (node.is_cpu or entry.numpy or self._saved.is_wrapper(entry)):
            return self.reads.fill(entry, node.new_empty(entry.shape, dtype=dtype_of(entry.dtype)))
        return self._saved.rebuild(entry.key, [entry], self.reads.fresh, node)

    def _from_value(self, node: Any, entry: Entry) -> Any:
        """DCP pickles arrays, and the tensors in a tuple."""
        value = self._saved.value(entry)
        if isinstance(node, np.ndarray) and isinstance(value, np.ndarray | torch.Tensor):
            return value
        if not (isinstance(value, torch.Tensor) and is_storable(value)) or is_distributed(node):
            return self._mismatch(node, entry)
        if value.shape != node.shape:
            return self._mismatch(node, entry)
        self.reads.copy_into(entry.key, lambda: value, node)
        return node

    def _mismatch(self, node: Any, entry: Entry) -> Any:
        self.misfits.mismatched[entry.key] = f"saved as {entry.summary()}, but has the shape {list(node.shape)} here"
        return node

    def _is_replaced_whole(self, node: Any, key: str | None, path: Path, where: _Where) -> bool:
        if key is None or not self._saved.selects_all(key):
            return False
        must_have_its_keys = isinstance(node, Mapping) and where in (_Where.CALLER, _Where.OBJECT)
        entry = self._saved.entries.get(key)
        if entry is None or self._saved.at(path) != [entry]:
            return not must_have_its_keys and not loads_in_place(node)
        if must_have_its_keys:  # before torch 2.4, DCP stored a dict without tensors as one value
            value = None if entry.dtype or key in self._saved.foreign else self._saved.value(entry)
            return isinstance(value, Mapping) and bool(value) and not loads_in_place(node)
        return not loads_in_place(node) or (_may_differ(node, where) and not self._model_memory.is_in(node))

    def _replace(self, node: Any, key: str | None, path: Path, where: _Where) -> Any:
        """The node takes whatever was saved at its path, however that is nested."""
        entries = self._saved.at(path)
        is_empty_dict = isinstance(node, Mapping) and not node
        if not entries and key is not None and not is_hollow(node):
            self.misfits.missing.append(key)
        if not self.reads.use(entries):  # only an empty dict can take a part without mixing two states
            entries = [entry for entry in entries if is_empty_dict and entry.key not in self._saved.foreign]
        if not entries:
            return node
        if key is not None and self._is_optimizer_state(key):
            self._bare_optimizer_states.append(path)
        loaded = self._saved.rebuild(key, entries, self.reads.fresh, node)
        if where is _Where.CALLER and isinstance(node, MutableMapping) and isinstance(loaded, Mapping):
            self.updates.append(functools.partial(_refill, node, loaded))
            return node
        return loaded

    def _is_optimizer_state(self, key: str) -> bool:
        parent, dot, name = key.rpartition(".")
        groups = f"{parent}{dot}param_groups"
        return name == "state" and (f"{groups}.0.params" in self._saved.entries or groups in self._saved.entries)

    def _container(self, node: Any, key: str | None, path: Path, where: _Where) -> Any:
        children = children_of(node)
        if key is not None:
            self._saved.expand(key)
        self._saved.note_children(path, children)
        if _may_differ(node, where) and self._saved.selects_all(key):
            entries = self._saved.at(path)
            if self._differs(node, children, key, entries) and not self._model_memory.is_in(node):
                return self._restructure(node, children, key, path, where, entries)
        changes = {}
        for name, child in children.items():
            source = self._tied_sibling(children, name, key) if where is _Where.CALLER else name
            if (loaded := self._visit_child(child, source, key, path, _below(node, child, where))) is not child:
                changes[name] = loaded
        if where is _Where.CALLER and isinstance(node, MutableMapping | list):
            self.updates += [functools.partial(node.__setitem__, *change) for change in changes.items()]
            return node
        return node if where is _Where.CALLER and not changes else _changed(node, changes)

    def _tied_sibling(self, children: dict[Any, Any], name: Any, key: str | None) -> Any:
        """The name to load a child from. Tied meta tensors have no memory yet through which one could fill both."""
        child = children[name]
        if not _is_meta(child) or join(key, str(name)) in self._saved.entries:
            return name
        tied = (other for other, tensor in children.items() if _is_meta(tensor) and identity(tensor) == identity(child))
        return next((other for other in tied if join(key, str(other)) in self._saved.entries), name)

    def _differs(self, node: Any, children: dict[Any, Any], key: str | None, entries: list[Entry]) -> bool:
        """Whether a container was saved with other keys, in another order or as another class."""
        if not entries or entries[0].key == key or any(entry.key in self._saved.foreign for entry in entries):
            return False
        saved = self._saved.container(key, entries, node)
        ours, theirs = list(map(str, children)), [str(name) for name, _ in saved.children]
        if saved.by_dcp or self._saved.source.flat:  # those keep neither the order nor the kind
            return set(ours) != set(theirs)
        is_other_class = saved.description is not None and saved.description[0] != _classes.name_of(type(node))
        return ours != theirs or is_other_class or saved.kind is not _kind(node)

    def _restructure(
        self, node: Any, children: dict[Any, Any], key: str | None, path: Path, where: _Where, entries: list[Entry]
    ) -> Any:
        """A container with the saved keys or length. The children that it has already are loaded as usual."""
        saved = self._saved.container(key, entries, node)
        if (saved.kind is dict) != (_kind(node) is dict):
            if where is not _Where.OBJECT and not self._saved.source.flat:
                return self._replace(node, key, path, where)
            saved = saved._replace(kind=_kind(node), children=[])
        by_key = where is _Where.OBJECT or len(entries[0].path) == 1  # the saved names may be cut at other dots
        owners = {entry.key: name for name in children if by_key for entry in self._saved.at((*path, step_to(name)))}
        items: dict[Any, Any] = {}
        for saved_name, below in saved.children:
            new = [entry for _, entry in below]
            names = [owners[e.key] for e in new if e.key in owners] or [saved_name] * (saved_name in children)
            items |= dict.fromkeys(names, _PRESENT)
            if not names and (saved.kind is not dict or self._may_take(new)) and self.reads.use(new):
                items[saved_name] = self._saved.nest(below, join(key, str(saved_name)), self.reads.fresh, None)
        may_shrink = saved.children and (saved.kind is not dict or (where is _Where.INSIDE and self._strict))
        for name, child in children.items():
            if items.get(name) is _PRESENT or not may_shrink:
                items[name] = self._visit_child(child, name, key, path, _below(node, child, where))
        return self._saved.assemble(saved, items, node, key)

    def _may_take(self, entries: list[Entry]) -> bool:
        """Whether keys that this rank's state lacks are new, and not those of another pipeline stage."""
        shared = [entry.key for entry in entries if entry.rank is None]
        if self._unclaimed is None or all(key in self._unclaimed for key in shared):
            return True
        self.misfits.acceptable += shared
        return False

    def _object(self, node: Any, key: str | None, path: Path) -> None:
        if not callable(getattr(node, "load_state_dict", None)):
            raise ValueError(f"key {key!r} cannot be loaded: {type(node).__name__} has no `load_state_dict`")
        present = self._state_dicts.of(node)
        if isinstance(node, torch.optim.Optimizer) and _optimizers.is_standard(present):
            if (loaded := _optimizers.state_to_load(self.reads, node, present, path)) is not None:
                for name in [name for name in present if name not in loaded]:
                    loaded[name] = self._visit_child(present[name], name, key, path, _Where.INSIDE)
                self._load_later(key, _optimizers.load, node, loaded, key)
            return
        where = _Where.OBJECT if isinstance(present, Mapping) else _Where.INSIDE
        first_missing = len(self.misfits.missing)
        self._load_later(key, node.load_state_dict, self._visit(present, key, path, where))
        if isinstance(node, torch.optim.lr_scheduler.LRScheduler) and self._saved.at(path):
            later = {join(key, name) for name in internals.LATER_SCHEDULER_ATTRIBUTES}
            self.misfits.missing[first_missing:] = [k for k in self.misfits.missing[first_missing:] if k not in later]

    def _module(self, module: nn.Module, key: str | None, path: Path) -> None:
        present, tensors = self._state_dicts.of(module), ModuleTensors(module)
        # `load_state_dict` takes quadratic time in the submodules, so skip it where it provably has nothing to do.
        copies_only = id(module) in self._state_dicts.plain_modules
        is_detached = not copies_only and internals.saves_own_tensors(module)
        subclassed = tensors.subclassed(present) if is_detached else {}  # their `detach` may have made copies
        present = _changed(present, subclassed) if subclassed else present
        self._saved.note_children(path, present)
        wrapped_names = functools.cache(lambda: self._wrapped_names(key, path))
        changes = {}
        for name, child in present.items():
            source = str(internals.without_compile_marks(name))
            if join(key, source) not in self._saved.entries:
                plain = map(internals.without_compile_marks, [name, *tensors.tied_names(name)])
                source = next((wrapped_names()[each] for each in plain if each in wrapped_names()), source)
            entry = self._saved.entries.get(join(key, source))
            where = _Where.FIXED if copies_only else self._where_in_module(tensors, name, child, entry)
            if (loaded := self._visit_child(child, source, key, path, where)) is not child:
                changes[name] = loaded
        if not copies_only and self._strict:
            changes |= self._new_in_module(tensors, present, key, path)
        if changes or not copies_only:
            self._load_later(key, load_module, module, _changed(present, changes), key, copies_only or bool(subclassed))

    def _where_in_module(self, tensors: ModuleTensors, name: str, child: Any, entry: Entry | None) -> _Where:
        fits = entry and is_storable(child) and (entry.shape, entry.dtype) == (child.shape, dtype_name(child.dtype))
        if fits and not str(name).endswith(internals.EXTRA_STATE):
            return _Where.FIXED
        if name not in tensors.by_name:
            return _Where.INSIDE
        # With strict=False the caller expects a parameter of another shape, such as a new head, to be passed over.
        may_resize = self._strict or not isinstance(tensors.by_name[name], nn.Parameter)
        return _Where.RESIZABLE if may_resize and tensors.has_custom_loader(name) else _Where.FIXED

    def _new_in_module(self, tensors: ModuleTensors, present: Any, key: str | None, path: Path) -> dict[str, Any]:
        """Saved tensors that the module lacks but may create as it loads, such as a buffer that starts as None."""
        unused = [entry for entry in self._saved.at(path) if entry.key not in self.reads.used and entry.dtype]
        names = {entry.key.removeprefix(join(key, "")): entry for entry in unused}
        return {
            name: self.reads.fresh(entry)
            for name, entry in names.items()
            if tensors.has_custom_loader(name) and self._may_take([entry]) and self.reads.use([entry])
        }

    def _wrapped_names(self, key: str | None, path: Path) -> dict[str, str]:
        """A module's saved names by their plain form, without the prefixes of DDP and `torch.compile`."""
        names = [entry.key.removeprefix(join(key, "")) for entry in self._saved.at(path)]
        plain = [internals.without_compile_marks(name) for name in names]
        by_ddp = all(name.startswith("module.") for name in plain)
        return {name.removeprefix("module." * by_ddp): saved for saved, name in zip(names, plain, strict=True)}

    def _conclude(self) -> None:
        if self._absent:  # a file may hold tied weights under one of their names only
            loaded = set(map(identity, self._found))
            tied = {key for key, tensor in self._absent.items() if identity(tensor) in loaded}
            self.misfits.missing = [key for key in self.misfits.missing if key not in tied]
        for key, entry in self._saved.entries.items():
            if key not in self.reads.used:
                (self.misfits.unused_shared if entry.rank is None else self.misfits.unused_per_rank).append(key)
        self.misfits.missing += [key for key in self._saved.only or () if not self._saved.has(key)]
        for path in self._bare_optimizer_states:
            if any(entry.shape in self.reads.distributed_shapes for entry in self._saved.at(path) if entry.shape):
                raise ValueError(
                    f"key {key_of(path)!r} is empty, so it does not show how to shard the optimizer's state. "
                    "Put the optimizer itself in the state, not its `state_dict()`."
                )


def _kind(container: Any) -> type:
    return dict if isinstance(container, Mapping) else list if isinstance(container, list) else tuple


def _may_differ(container: Any, where: _Where) -> bool:
    """DCP replaces a tuple whole, so the caller's tuples may differ too."""
    return where is not _Where.CALLER or isinstance(container, tuple)


def _below(container: Any, child: Any, where: _Where) -> _Where:
    in_tuple = isinstance(container, tuple) and is_storable(child) and not _is_meta(child)
    return _Where.CALLER if where is _Where.CALLER and not in_tuple else _Where.INSIDE


def _is_meta(node: Any) -> bool:
    return isinstance(node, torch.Tensor) and not isinstance(node, internals.ShardedTensor) and node.is_meta


def _is_broadcast(tensor: torch.Tensor) -> bool:
    return any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def _changed(container: Any, changes: dict[Any, Any]) -> Any:
    """A copy of a container, of the same class, with some items replaced."""
    if isinstance(container, Mapping):
        return _classes.like(container, dict(container.items()) | changes)
    items = [changes.get(index, item) for index, item in enumerate(container)]
    if isinstance(container, tuple):
        return _classes.Restorer().restore(tuple(items), _classes.describe(container), container, None)
    result = copy.copy(container)
    result[:] = items
    return result


def _refill(target: MutableMapping[Any, Any], items: Mapping[Any, Any]) -> None:
    target.clear()
    for name, value in items.items():
        target[name] = value
