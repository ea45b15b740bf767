"""Reads torch's flight recorder. It alone sees the calls that C++ makes, such as DDP's, and the state of the GPU.

Its counters cost 0.1 ms to read. Its entries can only be read all at once, which holds the GIL for tens of ms.
"""

import contextlib
import functools
import gc
import math
import pickle
import re
import time
from collections.abc import Iterator
from typing import Any

import msgspec
import torch

from shoal import _settings, _site
from shoal._lifecycle import forks
from shoal._signature import Signature
from shoal._torch import watch as private

_KINDS = {
    "all_reduce": ("all_reduce", "allreduce_coalesced"),
    "all_gather": ("all_gather", "_all_gather_base", "all_gather_into_tensor_coalesced"),
    "reduce_scatter": ("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
    "gather": ("gather", "gather_single"),
    "barrier": ("barrier", "all_reduce_barrier"),
    **{kind: (kind,) for kind in ("broadcast", "reduce", "scatter", "all_to_all", "send", "recv")},
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names}
_UNEVEN = ("gather", "scatter", "all_to_all", "send", "recv")
_BY_OUTPUT = ("reduce_scatter", "scatter")
_TITLE = re.compile(r"(?:\w+:)?(\S*)(?: \d+(?:->|<-)(\d+))?")  # such as "gloo:all_reduce" or "nccl:recv 1<-0"
_DTYPES = {"Byte": "uint8", "Char": "int8", "ComplexFloat": "complex64", "ComplexDouble": "complex128"}

Counters = tuple[int, int, int]  # a group's last enqueued, started and completed op

_captures = functools.cache(private.Captures)


class Entry(msgspec.Struct, gc=False):  # thousands are kept, which would bring garbage collections forward
    start_ns: int
    number: int  # 0 for a send or recv
    sequence: int  # gloo's count of collectives and transfers together
    signature: Signature
    peer: int | None  # of a transfer: a rank in the group
    stack: tuple[_site.Frame, ...]  # innermost first
    site: str
    thread: int
    counters: str  # the key of its group's
    finished: bool = False
    begun: bool = False  # on the GPU


class Recorder:
    """Of one library. Runs on the mesh's thread."""

    def __init__(self, library: str) -> None:
        self.library = library
        self.entries: dict[str, list[Entry]] = {}  # by the group's name, oldest first, as of the last read
        self.unfinished: dict[str, list[Entry]] = {}
        self.reads = 0
        self.read_at = -math.inf
        self.cost_s = 0.0  # of the last read
        self.counters: dict[str, Counters] = {}
        self.changed_at = time.monotonic()
        self._counters_read: dict[str, Counters] = {}
        self._polled_at = -math.inf
        self._captures = _captures() if library == "nccl" else None
        self._keeps_shapes = _settings.checks_lines()

    @property
    def is_stale(self) -> bool:
        return self.counters != self._counters_read

    @property
    def is_busy(self) -> bool:
        """Whether an op may be unfinished. gloo's counter also lags if two ops finish out of order."""
        return any(enqueued != completed for enqueued, _, completed in self.counters.values())

    @property
    def has_captured(self) -> bool:
        """The entries of a CUDA graph have events that cannot be queried, for which each read logs an error."""
        return bool(self._captures and self._captures.begun)

    def poll(self, max_age_s: float = 0) -> None:
        if (now := time.monotonic()) - self._polled_at >= max_age_s:
            self._polled_at = now
            self._note_counters(pickle.loads(private.dump_recorder(self.library, entries=False)))

    def pending(self, group: str) -> list[Entry]:
        """Those entries of the last read that are known to be unfinished still."""
        if not (entries := self.unfinished.get(group)):
            return []
        self.poll(0.02)
        return [entry for entry in entries if self.counters[entry.counters] == self._counters_read[entry.counters]]

    def read(self) -> None:
        self.poll()
        if not self.is_stale or (self._captures and self._captures.begun != self._captures.ended):
            return
        began_s = time.thread_time()
        with _without_collections():
            self._take_in(pickle.loads(private.dump_recorder(self.library, entries=True)))
        self.reads += 1
        self.read_at, self.cost_s = time.monotonic(), time.thread_time() - began_s

    def _take_in(self, dump: dict[str, Any]) -> None:
        self._note_counters(dump)
        self._counters_read = self.counters
        known = {entry.start_ns: entry for entries in self.entries.values() for entry in entries}
        places: dict[tuple[int, ...], tuple[tuple[_site.Frame, ...], str]] = {}
        batches: dict[tuple[int, bool, int], list[Entry]] = {}
        self.entries, self.unfinished = {}, {}
        for raw in dump["entries"]:
            is_transfer = raw["is_p2p"]
            batch = batches.setdefault(
                (raw["pg_id"], is_transfer, raw["p2p_seq_id" if is_transfer else "collective_seq_id"]), []
            )
            # NCCL records each call of a coalesced batch, and then the batch, which alone has a state.
            if not batch or (is_transfer and raw["input_sizes"]):
                batch.append(known.get(raw["time_created_ns"]) or self._convert(raw, places))
                self.entries.setdefault(raw["process_group"][0], []).append(batch[-1])
            for entry in batch:
                entry.finished, entry.begun = raw["retired"] or raw["state"] == "completed", raw["state"] == "started"
        busy = {key for key, (enqueued, _, completed) in self.counters.items() if enqueued != completed}
        for group, entries in self.entries.items():
            if unfinished := [entry for entry in entries if not entry.finished and entry.counters in busy]:
                self.unfinished[group] = unfinished

    def _note_counters(self, dump: dict[str, Any]) -> None:
        counters = {
            key: (each["last_enqueued_collective"], each["last_started_collective"], each["last_completed_collective"])
            for key, each in dump["pg_status"].items()
        }
        if counters != self.counters:
            self.counters, self.changed_at = counters, time.monotonic()

    def _convert(self, raw: dict[str, Any], places: dict[tuple[int, ...], Any]) -> Entry:
        if (key := tuple(map(id, raw["frames"]))) not in places:  # the dump has one object for each distinct frame
            stack = tuple((frame["filename"], frame["line"], frame["name"]) for frame in raw["frames"])
            places[key] = stack, _site.of_frames(stack)
        kind, peer = _parse(raw["profiling_name"])
        side = "output" if kind in _BY_OUTPUT else "input"
        sizes, dtypes = tuple(map(tuple, raw[f"{side}_sizes"])), raw[f"{side}_dtypes"]
        signature = _signature(kind, dtypes[0] if dtypes else "", sizes, self._keeps_shapes)
        number = 0 if raw["is_p2p"] else raw["collective_seq_id"]
        stack, site = places[key]
        thread, counters = int(raw["thread_id"]), str(raw["pg_id"])
        return Entry(raw["time_created_ns"], number, raw["op_id"], signature, peer, stack, site, thread, counters)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A dump's many objects would start dozens of garbage collections, which run the program's destructors here.

    DDP's takes a lock that a backward pass holds. The program's own `gc.disable` and `gc.enable` stay in force.
    """
    with forks.no_fork:
        threshold = gc.get_threshold()[0]
        gc.set_threshold(0)
        try:
            yield
        finally:
            gc.set_threshold(gc.get_threshold()[0] or threshold)


@functools.lru_cache(256)
def _parse(title: str) -> tuple[str, int | None]:
    match = _TITLE.match(title)
    assert match  # every part of it is optional
    return _KIND_OF.get(match[1], match[1]), int(match[2]) if match[2] else None


@functools.lru_cache(1024)
def _signature(kind: str, dtype: str, sizes: tuple[tuple[int, ...], ...], keeps_shapes: bool) -> Signature:
    """Of a kind that is not known here, only the name is compared."""
    if kind not in _KINDS or kind == "barrier" or not dtype:
        return Signature(kind)
    shape = sizes[0] if keeps_shapes and kind in ("all_reduce", "broadcast", "reduce") else None
    known = getattr(torch, _DTYPES.get(dtype, dtype.lower()), None)
    return describe(kind, known, sum(map(math.prod, sizes)), kind not in _UNEVEN, shape=shape)


def describe(
    kind: str, dtype: torch.dtype | None, count: int, even: bool, root: int = -1, shape: tuple[int, ...] | None = None
) -> Signature:
    if not isinstance(dtype, torch.dtype):
        return Signature(kind)
    name = str(dtype).removeprefix("torch.")
    return Signature(kind, name, dtype.itemsize, (count,), root=root, shape=shape, uneven=not even)
