"""Collects the reads of a load, and the keys that do not fit. No tensor of the state changes before `run`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from shoal._torch import checkpoint as internals
from shoal.checkpoint import _wrappers
from shoal.checkpoint._boxes import Box, whole
from shoal.checkpoint._casts import Casts, warn_of
from shoal.checkpoint._manifest import Entry
from shoal.checkpoint._saved import Saved
from shoal.checkpoint._source import Request
from shoal.checkpoint._tensors import Locator, dtype_name, dtype_of, identity


@dataclass
class Misfits:
    missing: list[str] = field(default_factory=list)
    mismatched: dict[str, str] = field(default_factory=dict)  # with the reason
    resized: list[str] = field(default_factory=list)  # saved per rank by another number of ranks
    unused_per_rank: list[str] = field(default_factory=list)
    unused_shared: list[str] = field(default_factory=list)  # left over only if no other rank uses them
    acceptable: list[str] = field(default_factory=list)  # unused, but an object could take them as new keys


class Reads:
    def __init__(self, saved: Saved) -> None:
        self.saved = saved
        self.misfits = Misfits()
        self.locator = Locator()
        self.used: set[str] = set()
        self.distributed_shapes: set[tuple[int, ...]] = set()
        self._requests: list[Request] = []
        self._overwrites: list[tuple[str, Callable[[], torch.Tensor], torch.Tensor]] = []  # key, reader, target
        self._filled: dict[object, Entry] = {}
        self._converted: dict[str, str] = {}

    def use(self, entries: list[Entry]) -> bool:
        """Marks entries as not left over. Returns whether this rank may load them."""
        self.used.update([entry.key for entry in entries])
        foreign = [entry.key for entry in entries if entry.key in self.saved.foreign]
        self.misfits.resized += foreign
        return not foreign

    def fill(self, entry: Entry, tensor: Any) -> Any:
        """Has a tensor of the entry's shape filled, and returns it."""
        held = self.locator.held(entry.key, tensor, loading=True)
        if held.distributed:
            self.distributed_shapes.add(held.shape)
        for box, part in held.parts:
            self.fill_box(entry, box, part)
        return tensor

    def fill_box(self, entry: Entry, box: Box, part: torch.Tensor) -> None:
        first = self._filled.setdefault(identity(part), entry)
        if first is not entry and _known_to_differ(first, entry):
            self.misfits.mismatched[entry.key] = f"tied to {first.key} here, but saved with other values"
        elif not (self.saved.is_split(entry) or internals.is_wrapper(part)):
            self._requests.append((entry, box, part))
        elif inner := self._matching_inner_tensors(entry, box, part):
            for inner_entry, inner_tensor in inner:
                self.fill(inner_entry, inner_tensor)
        else:
            self.copy_into(entry.key, self.saved.reader(entry, box, part), part)

    def copy_into(self, key: str, read: Callable[[], torch.Tensor], target: torch.Tensor) -> None:
        self._overwrites.append((key, read, target))

    def is_filled_already(self, entry: Entry, tensor: Any) -> bool:
        """Whether the same memory is to get another entry, which may hold other values."""
        first = self._filled.get(identity(tensor), entry)
        return first is not entry and (first.pieces != entry.pieces or not entry.pieces)

    def fresh(self, entry: Entry, template: Any = None) -> Any:
        """The entry's value, or a new tensor that will hold it whole."""
        if not entry.dtype:
            return self.saved.value(entry)
        if self.saved.is_wrapper(entry):
            return self.read_wrapper(entry, whole(entry.shape), template)
        tensor = self.fill(entry, torch.empty(entry.shape, dtype=dtype_of(entry.dtype), device="cpu"))
        return tensor.numpy() if entry.numpy else tensor

    def read_wrapper(self, entry: Entry, box: Box, template: Any = None) -> torch.Tensor:
        """Reads at once, because a class's constructor may look at its inner tensors."""
        with torch.no_grad():
            tensor = self.saved.reader(entry, box, template)()
        if not internals.is_wrapper(tensor):
            self._converted[entry.key] = "to a plain tensor"
        return tensor

    def run(self, check_first: bool) -> None:
        casts = Casts()
        with torch.no_grad():
            for _, read, _ in self._overwrites if check_first else ():
                read()
            self.saved.source.fill(self._requests, check_first)
            for key, read, target in self._overwrites:
                if not internals.is_wrapper(target):
                    casts.copy(key, target, _wrappers.dense(read()))
                elif not _wrappers.overwrite(target, read()):
                    self._converted[key] = f"to {type(target).__name__}"
        torch.autograd.graph.increment_version([target for *_, target in (*self._requests, *self._overwrites)])
        casts.warn()
        warn_of(
            "tensor subclasses were converted, as they were saved as another class or sharded otherwise",
            self._converted,
        )

    def _matching_inner_tensors(self, entry: Entry, box: Box, part: torch.Tensor) -> list[tuple[Entry, torch.Tensor]]:
        """If a wrapper differs from the saved one only in the values of its inner tensors, those are read in place."""
        saved = self.saved.description(entry, box)
        if saved is None or not internals.is_wrapper(part):
            return []
        present, tensors = _wrappers.describe(part)
        if present != saved:
            return []
        pairs = [(self.saved.inner_entry(entry, box, name), tensor) for name, tensor in tensors.items()]
        fit = all((inner.dtype, inner.shape) == (dtype_name(t.dtype), t.shape) for inner, t in pairs)
        return pairs if fit and not any(self.is_filled_already(*pair) for pair in pairs) else []


def _known_to_differ(first: Entry, second: Entry) -> bool:
    cut_alike = first.dtype == second.dtype and [p.box for p in first.pieces] == [p.box for p in second.pieces]
    return cut_alike and [p.checksum for p in first.pieces] != [p.checksum for p in second.pieces]
