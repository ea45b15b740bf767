"""The entries that one rank may load, by key, and the nested values that they make up."""

import bisect
import copy
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, Literal, get_args

from shoal._errors import CorruptCheckpoint
from shoal.checkpoint import _values
from shoal.checkpoint._manifest import Entry, Path, is_within, join, step_kind, step_text
from shoal.checkpoint._source import Source

OnResize = Literal["error", "keep", "wrap"]


def check_on_resize(on_resize: str) -> None:
    if on_resize not in get_args(OnResize):
        raise ValueError(f'on_resize must be "error", "keep" or "wrap", not {on_resize!r}')


class Saved:
    """`foreign` are the keys saved per rank by another number of ranks, which are not to be loaded."""

    def __init__(
        self, source: Source, rank: int, size: int, on_resize: OnResize = "error", only: list[str] | None = None
    ) -> None:
        self.source = source
        saved_size = source.world_size or size
        usable = saved_size == size or on_resize == "wrap"
        self.entries = {
            entry.key: entry
            for entry in source.entries
            if entry.rank is None or entry.rank == rank % saved_size or not usable
            if only is None or any(is_within(entry.key, root) for root in only)
        }
        self.foreign = set() if usable else {key for key, entry in self.entries.items() if entry.rank is not None}
        self._sorted = sorted((key, position) for position, key in enumerate(self.entries))

    def at(self, key: str | None) -> list[Entry]:
        """The entry with this key, or else those below it, in the order in which they were saved."""
        if key is None:
            return list(self.entries.values())
        if key in self.entries:
            return [self.entries[key]]
        first, last = (bisect.bisect_left(self._sorted, (key + mark,)) for mark in "./")  # "/" follows "."
        return [self.entries[name] for name, _ in sorted(self._sorted[first:last], key=lambda pair: pair[1])]

    def rebuild(self, key: str | None, entries: Iterable[Entry], leaf: Callable[[Entry], Any]) -> Any:
        """The nested value at `key`, in which `leaf` stands in for each entry."""
        return self._nest([(_below(entry.path, key), leaf(entry)) for entry in entries], key)

    def _nest(self, leaves: list[tuple[Path, Any]], key: str | None) -> Any:
        if len(leaves) == 1 and not leaves[0][0]:
            return leaves[0][1]
        groups: dict[str, tuple[Any, list[tuple[Path, Any]]]] = {}
        for path, value in leaves:
            step = path[0] if path else ""
            groups.setdefault(step_text(step), (step, []))[1].append((path[1:], value))
        children = [(step, self._nest(below, join(key, step_text(step)))) for step, below in groups.values()]
        kinds = {step_kind(step) for step, _ in children}
        if kinds <= {"key"}:
            return {self._dict_key(step, key): child for step, child in children}
        by_index = {step[1]: child for step, child in children} if len(kinds) == 1 else {}
        if not by_index or max(by_index) > len(by_index) + 1000:
            raise CorruptCheckpoint(f"the paths below key {key!r} in {self.source.folder} contradict each other")
        items = [by_index.get(index, {}) for index in range(max(by_index) + 1)]  # DCP leaves out empty dicts
        return items if kinds == {"list"} else tuple(items)

    def _dict_key(self, step: Any, key: str | None) -> Any:
        if type(step) in (str, int):
            return step
        return _values.decode(step[1], join(key, step_text(step)), str(self.source.folder), self.source.allow_pickle)


def _below(path: Path, key: str | None) -> Path:
    """What is left of a path after `key`, which may end at a dot inside a step."""
    left = 0 if key is None else len(key) + 1
    for at, step in enumerate(path):
        text = step_text(step)
        if left <= len(text):
            return (text[left:] if left else step, *path[at + 1 :])
        left -= len(text) + 1
    return ()


def like(present: Any, loaded: Any) -> Any:
    """A loaded value with the present one's types of containers and keys, which storage may lose."""
    if isinstance(present, MutableMapping) and isinstance(loaded, Mapping):
        names = {str(name): name for name in present}
        result = copy.copy(present) if isinstance(present, dict) else {}
        result.clear()
        for name, value in loaded.items():
            name = names.get(name, name)
            result[name] = like(present.get(name), value)
        return result
    if isinstance(present, list | tuple) and type(loaded) in (list, tuple):
        items = [*map(like, present, loaded), *loaded[len(present) :]]
        named = hasattr(present, "_make") and len(items) == len(present)
        return present._make(items) if named else type(loaded)(items)  # type: ignore[union-attr]
    return loaded
