"""`Writer` and `Reader`: shoal's format under the planners of torch.distributed.checkpoint (DCP)."""

import dataclasses
import functools
import io
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.planner import LoadItemType, WriteItem
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from shoal._torch.checkpoint import is_wrapper
from shoal.checkpoint import _commit, _manifest, _values
from shoal.checkpoint._boxes import Box, Shape, slices, whole
from shoal.checkpoint._dcp_source import path_from_dcp
from shoal.checkpoint._find import require
from shoal.checkpoint._flatten import flatten_tensor
from shoal.checkpoint._manifest import Entry, Path, step_kind, step_text
from shoal.checkpoint._open import open_source
from shoal.checkpoint._pieces import piece_boxes
from shoal.checkpoint._plan import Extras, Holdings, Item, make_plan
from shoal.checkpoint._reads import Reads
from shoal.checkpoint._saved import Saved
from shoal.checkpoint._shards import Layout, alignment_order, piece_name, write_shard
from shoal.checkpoint._storage import Folder, Location, open_folder
from shoal.checkpoint._tensors import Held, bytes_of, dtype_name, dtype_of

_BATCH_BYTES = 64 << 20


class _Place:
    def __init__(self, path: Location | None = None, *, storage_options: Mapping[str, Any] | None = None) -> None:
        self.checkpoint_id = path
        self.storage_options = storage_options

    def reset(self, checkpoint_id: str | os.PathLike | None = None) -> None:
        self.checkpoint_id = checkpoint_id or self.checkpoint_id

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike) -> bool:
        try:
            open_folder(checkpoint_id)
        except (ValueError, ImportError):
            return False
        return True

    def _folder(self) -> Folder:
        return open_folder(self.checkpoint_id or "", self.storage_options)


class Writer(_Place, dcp.StorageWriter):
    """`dcp.save(state, storage_writer=Writer(path))` writes a shoal checkpoint, which is whole or absent."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ValueError("a checkpoint is whole only if its ranks coordinate. Drop use_collectives=False.")

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        self._folder().create()
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        # With its plan cache on, DCP would reuse the last plan, and the last save's file name with it.
        if not all(plan.usable for plan in plans):
            raise ValueError("each save needs new file names, so it cannot reuse a plan. Drop enable_plan_caching.")
        folder = self._folder()
        with folder.lock():
            self._commit = _commit.Commit(folder)
        names = [_manifest.shard_name(self._commit.id, rank) for rank in range(len(plans))]
        return [dataclasses.replace(plan, storage_data=name) for plan, name in zip(plans, names, strict=True)]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        items: list[Item] = []
        chunks: list[_Chunk] = []
        for request in plan.items:
            key = request.index.fqn
            if request.tensor_data is None:
                items.append((key, (key,), False, "", (), False, False, _encoded(request, planner), Extras()))
            else:
                chunks += _chunks(request, planner)
        chunks.sort(key=lambda chunk: alignment_order(chunk.dtype))
        layouts: list[Layout] = []
        for chunk in chunks:
            offers = [(box, number, None) for number, box in enumerate(chunk.pieces, len(layouts))]
            items.append((chunk.key, chunk.path, False, chunk.dtype, chunk.shape, False, False, offers, chunk.extras))
            layouts += [(piece_name(chunk.key, box, chunk.shape), chunk.dtype, box[1]) for box in chunk.pieces]
        contents = itertools.chain.from_iterable(chunk.contents() for chunk in chunks)
        shard, places = write_shard(self._folder(), plan.storage_data, layouts, contents)
        written = shard, Holdings(items, {}, {}), dict(enumerate(places))
        return _done([WriteResult(dcp.metadata.MetadataIndex(shard.name), shard.size, written)])

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        shards, holdings, places = zip(*(result.storage_data for (result,) in results), strict=True)
        entries = make_plan(holdings, range(len(results))).finished(places)
        order = {key: position for position, key in enumerate(metadata.state_dict_metadata)}
        entries.sort(key=lambda entry: (order[entry.path[0]], len(entry.path)))
        for entry in entries:
            entry.path = (*path_from_dcp(entry.path[0], metadata), *entry.path[1:])
            entry.by_dcp = True
        with self._folder().lock():
            self._commit.finish(list(shards), entries)


class _Chunk(NamedTuple):
    """A box of a tensor. A planner may allocate what it resolves, so that is put off until the box is written."""

    key: str
    path: Path
    dtype: str
    shape: Shape
    box: Box | None  # None if there is nothing to write: the box is empty, or is written as its inner tensors
    resolve: Callable[[], Any]
    extras: Extras = Extras()

    @property
    def pieces(self) -> list[Box]:
        return piece_boxes(self.box, self.dtype) if self.box else []

    def contents(self) -> Iterator[memoryview]:
        if self.box:
            if is_wrapper(tensor := self.resolve()):
                raise ValueError(f"the planner turns key {self.key!r} into a tensor subclass. Do that before the save.")
            yield from (bytes_of(tensor.detach()[slices(box, self.box)]) for box in self.pieces)


def _chunks(request: WriteItem, planner: dcp.SavePlanner) -> list[_Chunk]:
    """The chunk that DCP asks for, and those of its inner tensors if it is a wrapper subclass."""
    assert request.tensor_data
    key, data = request.index.fqn, request.tensor_data
    dtype, shape = dtype_name(data.properties.dtype), tuple(data.size)
    box = tuple(data.chunk.offsets), tuple(data.chunk.sizes)
    resolve = functools.partial(planner.resolve_data, request)
    if 0 in box[1]:
        return [_Chunk(key, (key,), dtype, shape, None, resolve)]
    if not (_may_be_wrapper(request, planner) and is_wrapper(tensor := cast(torch.Tensor, resolve()))):
        return [_Chunk(key, (key,), dtype, shape, box, resolve)]
    chunks = []
    for leaf in flatten_tensor(key, Held(dtype, shape, [(box, tensor)], distributed=True)):
        assert leaf.tensor
        described, extras = (leaf.key, leaf.path, leaf.tensor.dtype, leaf.tensor.shape), Extras(wrappers=leaf.wrappers)
        parts = [_Chunk(*described, part_box, part.detach, extras) for part_box, part in leaf.tensor.parts]
        chunks += parts or [_Chunk(*described, None, resolve, extras)]
    return chunks


def _may_be_wrapper(request: WriteItem, planner: dcp.SavePlanner) -> bool:
    """The default planner shows a tensor at no cost. Any other must resolve it."""
    if type(planner).resolve_data is dcp.DefaultSavePlanner.resolve_data:
        return is_wrapper(cast(dcp.DefaultSavePlanner, planner).lookup_object(request.index))
    return True


def _encoded(item: WriteItem, planner: dcp.SavePlanner) -> Any:
    """The planner hands over a plain value as a pickle, which this same process has just made."""
    content = planner.resolve_data(item)
    assert isinstance(content, io.BytesIO)
    content.seek(0)
    return _values.encode(torch.load(content, weights_only=False))


class Reader(_Place, dcp.StorageReader):
    """`dcp.load(state, storage_reader=Reader(path))` reads a shoal checkpoint, and checks what it reads."""

    def __init__(
        self,
        path: Location | None = None,
        *,
        allow_pickle: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(path, storage_options=storage_options)
        self._allow_pickle = allow_pickle

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        """Shows each tensor as one chunk, since any part of it can be read."""
        folder = self._folder()
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self._saved = Saved(open_source(folder, require(folder), self._allow_pickle), rank, size)
        stored: dict[str, Any] = {}
        paths = {}
        entries = [entry for entry in self._saved.entries.values() if entry.key not in self._saved.foreign]
        self._paths: dict[str, Path] = {}
        for entry, steps in zip(entries, _dcp_paths(entries), strict=True):
            key = _manifest.key_of(steps)
            if key == entry.key and entry.value == {"dict": []}:  # it would make DCP assume the layout of torch 2.3
                continue
            self._paths[key] = steps
            paths[key] = tuple(step[1] if step_kind(step) == "list" else step_text(step) for step in steps)
            if not entry.dtype or entry.numpy or key != entry.key:
                stored[key] = dcp.BytesStorageMetadata()
            else:
                chunk = dcp.ChunkStorageMetadata(*map(torch.Size, whole(entry.shape)))
                properties = dcp.metadata.TensorProperties(dtype_of(entry.dtype))
                stored[key] = dcp.TensorStorageMetadata(properties, chunk.sizes, [chunk])
        return dcp.Metadata(stored, planner_data=paths)

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        batch: list[tuple[dcp.ReadItem, torch.Tensor]] = []
        batch_bytes = 0
        for item in plan.items:
            if item.type == LoadItemType.BYTE_IO:
                key, content = item.storage_index.fqn, io.BytesIO()
                torch.save(self._saved.rebuild(key, self._saved.at(self._paths[key]), self._whole), content)
                content.seek(0)
                planner.load_bytes(item, content)
                continue
            entry, target = self._saved.entries[item.storage_index.fqn], planner.resolve_tensor(item)
            if is_wrapper(target) or self._saved.is_split(entry):
                reads = Reads(self._saved)
                reads.fill_box(entry, _box(item), target)
                reads.run(check_first=False)
                planner.commit_tensor(item, target)
                continue
            batch.append((item, target.detach()))
            batch_bytes += batch[-1][1].nbytes
            if batch_bytes >= _BATCH_BYTES:  # a planner may allocate what it resolves, until it is committed
                self._fill(batch, planner)
                batch, batch_bytes = [], 0
        self._fill(batch, planner)
        return _done(None)

    def _fill(self, batch: list[tuple[dcp.ReadItem, torch.Tensor]], planner: dcp.LoadPlanner) -> None:
        self._saved.source.fill((self._saved.entries[item.storage_index.fqn], _box(item), t) for item, t in batch)
        for item, tensor in batch:
            planner.commit_tensor(item, tensor)

    def _whole(self, entry: Entry, template: Any) -> Any:
        if not entry.dtype:
            return self._saved.value(entry)
        tensor = self._saved.reader(entry, whole(entry.shape))()
        return tensor.numpy() if entry.numpy else tensor


def _dcp_paths(entries: list[Entry]) -> Iterator[Path]:
    """Each entry's path, cut where DCP sees one value: at a tuple, or at a list with no dict or tensor in it."""
    open_lists = set()
    for entry in entries:
        kinds = [*map(step_kind, entry.path), "key" if _opens_its_list(entry) else "tuple"]
        for at, kind in enumerate(kinds[:-1]):
            if kind == "list" and next(later for later in kinds[at:] if later != "list") == "key":
                open_lists.add(_manifest.key_of(entry.path[:at]))
    for entry in entries:
        closed = (
            at
            for at, kind in enumerate(map(step_kind, entry.path))
            if kind == "tuple" or (kind == "list" and _manifest.key_of(entry.path[:at]) not in open_lists)
        )
        yield entry.path[: next(closed, None)]


def _opens_its_list(entry: Entry) -> bool:
    return not entry.numpy if entry.dtype else type(entry.value) is dict and "dict" in entry.value


def _box(item: dcp.ReadItem) -> Box:
    return tuple(item.storage_offsets), tuple(item.lengths)


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
