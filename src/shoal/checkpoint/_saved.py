"""The entries that one rank may load, found by their path, and the nested values that they make up."""

import bisect
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, get_args

import msgspec
import torch

from shoal._errors import CorruptCheckpoint
from shoal.checkpoint import _classes, _values, _wrappers
from shoal.checkpoint._boxes import Box, overlap, tile, whole
from shoal.checkpoint._dcp_source import DcpSource
from shoal.checkpoint._manifest import (
    DTYPES,
    Counts,
    Entry,
    Path,
    inner_step,
    is_within,
    join,
    key_of,
    step_kind,
    step_text,
)
from shoal.checkpoint._source import Source

OnResize = Literal["error", "keep", "wrap"]
LoadLeaf = Callable[[Entry, Any], Any]  # gets an entry, and what the state holds in its place now
_Below = list[tuple[Path, Entry]]  # entries, each with the rest of its path below some node
_WrapperParts = list[tuple[tuple[Counts, Counts], _wrappers.Description | None]]  # None for a dense part


def check_on_resize(on_resize: str) -> None:
    if on_resize not in get_args(OnResize):
        raise ValueError(f'on_resize must be "error", "keep" or "wrap", not {on_resize!r}')


def step_to(name: Any) -> Any:
    """The step to a child of the state that is being loaded, by its dict key or its index."""
    return name if type(name) is str else ("key", str(name))


def children_of(node: Any) -> dict[Any, Any]:
    """The items of a dict, list or tuple, by key or index."""
    return dict(
        node.items() if isinstance(node, Mapping) else enumerate(node) if isinstance(node, list | tuple) else ()
    )


def is_hollow(node: Any) -> bool:
    """Whether this is nothing but empty dicts, of which DCP stores no trace."""
    return (isinstance(node, Mapping) or (type(node) is list and bool(node))) and all(
        map(is_hollow, children_of(node).values())
    )


class Container(NamedTuple):
    """A saved dict, list or tuple."""

    kind: type
    description: _classes.Description | None
    children: list[tuple[Any, _Below]]  # by dict key or index
    by_dcp: bool  # as in `Entry`


class _Decoded(NamedTuple):
    """The value of an entry that was split off a larger value."""

    value: Any


class Saved:
    """`foreign` are the keys that were saved per rank by another number of ranks, and are not to be loaded."""

    def __init__(
        self, source: Source, rank: int, size: int, on_resize: OnResize = "error", only: list[str] | None = None
    ) -> None:
        self.source = source
        self.only = only
        self.entries: dict[str, Entry] = {}
        self.inner: dict[str, Entry] = {}  # the inner tensors of wrapper subclasses
        self.foreign: set[str] = set()
        self.restorer = _classes.Restorer()
        self._wrapper_parts: dict[str, _WrapperParts] = {}
        self._other_stages: set[str] = set()  # under `per_rank` on a device mesh that this rank was not in
        self._children: dict[tuple[str, ...], Iterable[Any]] = {}
        saved_size = source.world_size or size
        usable = saved_size == size or on_resize == "wrap"
        for entry in source.entries:
            if entry.rank is None or not usable or rank % saved_size in (entry.ranks or (entry.rank,)):
                self._admit(entry, foreign=entry.rank is not None and not usable)
                if entry.ranks and saved_size == size and rank not in entry.ranks:
                    self._other_stages.add(entry.key)
        self._index: list[tuple[str, int]] | None = None
        self._lookalikes: list[str] = []
        if only is not None:
            self._select(only)

    def _admit(self, entry: Entry, foreign: bool) -> None:
        outer = entry.path
        while outer and step_kind(outer[-1]) == "inner":
            outer = outer[:-1]
        if foreign:
            self.foreign.add(key_of(outer))
        if type(entry.value) is dict and "subclass" in entry.value:
            entry = self._as_tensor(entry)
        (self.entries if outer is entry.path else self.inner)[entry.key] = entry

    def _as_tensor(self, entry: Entry) -> Entry:
        try:
            dtype, shape, parts = msgspec.convert(entry.value["subclass"], tuple[str, Counts, _WrapperParts])
        except msgspec.ValidationError as error:
            raise self._corrupt(entry.key, str(error)) from None
        dtypes = {dtype, *(description.dtype for _, description in parts if description)}
        if not dtypes <= DTYPES.keys() or not tile(tuple(box for box, _ in parts), shape):
            raise self._corrupt(entry.key, "its parts do not make up its dtype and shape")
        self._wrapper_parts[entry.key] = parts
        return msgspec.structs.replace(entry, dtype=dtype, shape=shape, value=None)

    def _corrupt(self, key: str | None, reason: str) -> CorruptCheckpoint:
        return CorruptCheckpoint(f"the manifest of {self.source.folder} has a bad value for key {key!r}: {reason}")

    def _select(self, only: list[str]) -> None:
        """`only="loss"` leaves out a sibling "loss.best", though it reaches into dotted names, such as a module's."""
        for root in only:
            for end in (at for at, character in enumerate(root) if character == "."):
                self.expand(root[:end])
            reached = [_prefix_through(entry.path, root) for entry in self._under(root)]
            if root in reached:
                self._lookalikes += [key for key in set(reached) if key != root and key not in only]
        self.entries = {key: entry for key, entry in self.entries.items() if self.selects_all(key)}
        self._index = None

    def selects_all(self, key: str | None) -> bool:
        """Whether `only` takes in everything at and below a key."""
        if self.only is None:
            return True
        return key is not None and any(
            is_within(key, root) and not any(is_within(key, k) and len(k) > len(root) for k in self._lookalikes)
            for root in self.only
        )

    def selects_some(self, key: str) -> bool:
        return self.selects_all(key) or any(is_within(root, key) for root in self.only or ())

    def note_children(self, path: Path, names: Iterable[Any]) -> None:
        """Tells `at` of a container in the state, so that no child is given the entries of its sibling."""
        self._children[_texts(path)] = names

    def at(self, path: Path) -> list[Entry]:
        """The entries at or below a path of the state, in the order in which they were saved.

        If none has that path, they are found by their dotted keys: a module's names have dots in them, and some
        formats keep no paths at all.
        """
        if not path:
            return [entry for key, entry in self.entries.items() if key not in self._other_stages]
        near = [entry for entry in self._under(key_of(path)) if entry.key not in self._other_stages]
        depth, texts = len(path), _texts(path)
        if same := [entry for entry in near if entry.path[:depth] == path]:
            return same
        if same := [entry for entry in near if _texts(entry.path[:depth]) == texts]:
            types = [type(step) is str for step in path]  # 1 and "1" are two keys, unless DCP made one of the other
            return [entry for entry in same if [type(step) is str for step in entry.path[:depth]] == types] or same
        return [entry for entry in near if not self._has_other_owner(_texts(entry.path), texts)]

    def has(self, key: str) -> bool:
        return bool(self._under(key))

    def _under(self, key: str) -> list[Entry]:
        if self._index is None:
            self._index = sorted((name, position) for position, name in enumerate(self.entries))
        first, last = (bisect.bisect_left(self._index, (key + mark,)) for mark in "./")  # "/" follows "."
        below = [self.entries[name] for name, _ in sorted(self._index[first:last], key=lambda pair: pair[1])]
        return [self.entries[key], *below] if key in self.entries else below

    def _has_other_owner(self, saved: tuple[str, ...], wanted: tuple[str, ...]) -> bool:
        fork = next((at for at, (a, b) in enumerate(zip(saved, wanted, strict=False)) if a != b), None)
        if fork is None:
            return False
        if not isinstance(names := self._children.get(wanted[:fork], ()), frozenset):
            names = self._children[wanted[:fork]] = frozenset(map(str, names))
        return saved[fork] in names

    def expand(self, key: str) -> None:
        """Splits a container that was stored as one value into an entry for each item.

        DCP stores a tuple that way, and before torch 2.4 any dict without a tensor too.
        """
        entry = self.entries.get(key)
        if entry is None or entry.dtype or key in self.foreign:
            return
        value = self.value(entry)
        if isinstance(value, Mapping):
            items = [(k if type(k) in (str, int) else ("key", _Decoded(k), str(k)), v) for k, v in value.items()]
        elif isinstance(value, list | tuple):
            items = [(("list" if isinstance(value, list) else "tuple", at), item) for at, item in enumerate(value)]
        else:
            return
        if items:
            del self.entries[key]
            self._index = None
        for step, item in items:
            child = Entry(join(key, step_text(step)), (*entry.path, step), entry.rank, value=_Decoded(item))
            self.entries.setdefault(child.key, child)

    def value(self, entry: Entry) -> Any:
        return entry.value.value if isinstance(entry.value, _Decoded) else self.source.value(entry)

    def container(self, key: str | None, entries: Iterable[Entry], template: Any) -> Container:
        """What the entries below a key make up, one level deep."""
        return self._container([(_below(entry.path, key), entry) for entry in entries], key, template)

    def rebuild(self, key: str | None, entries: Iterable[Entry], leaf: LoadLeaf, template: Any = None) -> Any:
        """The nested value at `key`. The template supplies the classes and key types that storage may have lost."""
        return self.nest([(_below(entry.path, key), entry) for entry in entries], key, leaf, template)

    def nest(self, below: _Below, key: str | None, leaf: LoadLeaf, template: Any) -> Any:
        if len(below) == 1 and not below[0][0]:
            value = leaf(below[0][1], template)
            if value is template:
                return value
            if description := _description(below):
                return self.restorer.restore(value, description, template, key)
            return _like_throughout(template, value)
        saved = self._container(below, key, template)
        present, items = children_of(template), {}
        for name, rest in saved.children:
            items[name] = self.nest(rest, join(key, str(name)), leaf, present.get(name))
        return self.assemble(saved, items, template, key)

    def assemble(self, saved: Container, items: dict[Any, Any], template: Any, key: str | None) -> Any:
        if saved.by_dcp and (saved.kind is dict) == isinstance(template, Mapping):
            hollow = {name: child for name, child in children_of(template).items() if is_hollow(child)}
            items = items | {name: child for name, child in hollow.items() if name not in items}
        content: Any = items
        if saved.kind is not dict:  # DCP leaves out empty dicts
            content = saved.kind(items.get(index, {}) for index in range(max(items, default=-1) + 1))
        return self.restorer.restore(content, saved.description, template, key)

    def _container(self, below: _Below, key: str | None, template: Any) -> Container:
        groups: dict[tuple[bool, str], tuple[Any, _Below]] = {}
        for path, entry in below:
            step = path[0] if path else ""
            groups.setdefault((type(step) is str, step_text(step)), (step, []))[1].append((path[1:], entry))
        kinds = {step_kind(step) for step, _ in groups.values()}
        by_dcp = any(entry.by_dcp for _, entry in below[:1])
        if kinds <= {"key"}:
            names = template if isinstance(template, Mapping) else {}
            known = {str(name): name for name in names if type(name) is not str}
            # DCP turns every dict key into text, so a saved "1" is the state's 1, unless either side has both.
            lost = {text for text in known if (False, text) not in groups and text not in names}
            children = [
                (known[step] if type(step) is str and step in lost else self._dict_key(step, key, known), rest)
                for step, rest in groups.values()
            ]
            return Container(dict, _description(below), children, by_dcp)
        children = [(step[1], rest) for step, rest in groups.values()] if kinds in ({"list"}, {"tuple"}) else []
        if not children or max(index for index, _ in children) > len(children) + 1000:
            raise CorruptCheckpoint(f"the paths below key {key!r} in {self.source.folder} contradict each other")
        return Container(list if kinds == {"list"} else tuple, _description(below), children, by_dcp)

    def _dict_key(self, step: Any, key: str | None, known: dict[str, Any]) -> Any:
        if type(step) in (str, int):
            return step
        if step[2] in known:  # such as a member of an enum, which would otherwise have to be unpickled
            return known[step[2]]
        return step[1].value if isinstance(step[1], _Decoded) else self._decode(step[1], join(key, step_text(step)))

    def _decode(self, encoded: Any, key: str, records: bool = False) -> Any:
        return _values.decode(encoded, key, str(self.source.folder), self.source.allow_pickle, records)

    def is_split(self, entry: Entry) -> bool:
        """Whether a tensor is stored as inner tensors, so that only `reader` can read it."""
        return entry.key in self._wrapper_parts

    def is_wrapper(self, entry: Entry) -> bool:
        """Whether any part of a tensor was saved as a wrapper subclass."""
        return self.is_split(entry) or (isinstance(self.source, DcpSource) and self.source.holds_wrapper(entry))

    def description(self, entry: Entry, box: Box) -> _wrappers.Description | None:
        """That of the wrapper that was saved for exactly this box, if there is one."""
        return dict(self._wrapper_parts.get(entry.key, ())).get(box)

    def inner_entry(self, entry: Entry, box: Box, name: str | None) -> Entry:
        inner = self.inner.get(join(entry.key, step_text(inner_step(box, entry.shape, name))))
        if inner is None or not inner.dtype or (name is None and inner.shape != box[1]):
            raise self._corrupt(entry.key, f"it lacks its inner tensor {name!r}")
        return inner

    def reader(self, entry: Entry, box: Box, template: Any = None) -> Callable[[], torch.Tensor]:
        """A function that reads a box of a tensor, as the wrapper that it was where that can be done exactly.

        An unknown class or a pickle that is not allowed raises now, before anything is read.
        """
        readers: list[tuple[Box, Callable[[], torch.Tensor]]] = []
        if self.is_split(entry):
            parts = [part for part in self._wrapper_parts[entry.key] if overlap(part[0], box)]
            readers = [(part[0], self._part_reader(entry, *part, template)) for part in parts]
        elif isinstance(self.source, DcpSource):
            pieces = [piece for piece in entry.pieces if overlap(piece.box, box)]
            readers = [(piece.box, functools.partial(self.source.chunk, entry, piece)) for piece in pieces]
        if not readers:
            return functools.partial(self.source.read, entry, box)
        return lambda: _wrappers.reshard([(part_box, read()) for part_box, read in readers], box)

    def _part_reader(
        self, entry: Entry, box: Box, description: _wrappers.Description | None, template: Any
    ) -> Callable[[], torch.Tensor]:
        if description is None:
            return self.reader(self.inner_entry(entry, box, None), whole(box[1]))
        context = self._decode(description.context, entry.key, records=True)
        build = _wrappers.builder(entry.key, description, box, context, template)
        inner = {name: self.inner_entry(entry, box, name) for name in description.inner_names}
        readers = {name: self.reader(each, whole(each.shape)) for name, each in inner.items()}
        return lambda: build({name: read() for name, read in readers.items()})


def _texts(path: Path) -> tuple[str, ...]:
    return tuple(map(step_text, path))


def _prefix_through(path: Path, key: str) -> str:
    """The key of the shortest start of a path that reaches to the end of `key`."""
    return next(prefix for end in range(len(path)) if len(prefix := key_of(path[: end + 1])) >= len(key))


def _below(path: Path, key: str | None) -> Path:
    """What is left of a path after `key`, which may end at a dot inside a step."""
    left = 0 if key is None else len(key) + 1
    for at, step in enumerate(path):
        text = step_text(step)
        if left <= len(text):
            return (text[left:] if left else step, *path[at + 1 :])
        left -= len(text) + 1
    return ()


def _description(below: _Below) -> _classes.Description | None:
    for rest, entry in below:
        for height, *description in entry.classes:
            if height == len(rest):
                return description
    return None


def _like_throughout(template: Any, value: Any) -> Any:
    """Version 1 stores a named tuple as a tuple, and an empty dict of any class as a dict."""
    if isinstance(template, Mapping) and type(value) is dict:
        value = {name: _like_throughout(template.get(name), item) for name, item in value.items()}
    elif isinstance(template, list | tuple) and type(value) in (list, tuple):
        value = type(value)([*map(_like_throughout, template, value), *value[len(template) :]])
    return _classes.like(template, value)
