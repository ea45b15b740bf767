"""`Writer` and `Reader`: shoal's format under the planners of torch.distributed.checkpoint (DCP)."""

import dataclasses
import io
import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.planner import LoadItemType, WriteItem
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from shoal.checkpoint import _commit, _manifest, _values
from shoal.checkpoint._boxes import Box, slices, tile, whole
from shoal.checkpoint._dcp_source import path_from_dcp
from shoal.checkpoint._find import require
from shoal.checkpoint._manifest import Entry, Piece, step_kind, step_text
from shoal.checkpoint._open import open_source
from shoal.checkpoint._pieces import piece_boxes
from shoal.checkpoint._saved import Saved
from shoal.checkpoint._shards import alignment_order, piece_name, write_shard
from shoal.checkpoint._storage import Folder, Location, open_folder
from shoal.checkpoint._tensors import bytes_of, dtype_name, dtype_of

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
        values = {i.index.fqn: _encoded(i, planner) for i in plan.items if i.tensor_data is None}
        chunks = sorted((_Chunk(i) for i in plan.items if i.tensor_data), key=lambda c: alignment_order(c.dtype))
        pieces = [(chunk, box) for chunk in chunks for box in chunk.boxes]

        def contents() -> Iterator[memoryview]:
            for chunk in chunks:
                tensor = planner.resolve_data(chunk.item)
                assert isinstance(tensor, torch.Tensor)
                yield from (bytes_of(tensor.detach()[slices(box, chunk.box)]) for box in chunk.boxes)

        layouts = [(piece_name(chunk.key, box, chunk.shape), chunk.dtype, box[1]) for chunk, box in pieces]
        shard, places = write_shard(self._folder(), plan.storage_data, layouts, contents())
        written = [(chunk.key, box, *place) for (chunk, box), place in zip(pieces, places, strict=True)]
        return _done([WriteResult(dcp.metadata.MetadataIndex(shard.name), shard.size, (shard, written, values))])

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        entries = {key: Entry(key, path_from_dcp(key, metadata)) for key in metadata.state_dict_metadata}
        for key, stored in metadata.state_dict_metadata.items():
            if isinstance(stored, dcp.TensorStorageMetadata):
                entries[key].dtype, entries[key].shape = dtype_name(stored.properties.dtype), tuple(stored.size)
        shards = []
        for rank, (result,) in enumerate(results):
            shard, written, values = result.storage_data
            shards.append(shard)
            for key, box, offset, digest in written:
                entries[key].pieces.append(Piece(box, rank, offset, digest))
            for key, value in values.items():
                entries[key].value = value
        for entry in entries.values():
            if entry.dtype and not tile(tuple(piece.box for piece in entry.pieces), entry.shape):
                raise ValueError(f"the ranks that save do not hold each element of key {entry.key!r} once")
        with self._folder().lock():
            self._commit.finish(shards, list(entries.values()))


class _Chunk:
    def __init__(self, item: WriteItem) -> None:
        assert item.tensor_data
        self.item = item
        self.key = item.index.fqn
        self.dtype = dtype_name(item.tensor_data.properties.dtype)
        self.shape = tuple(item.tensor_data.size)
        self.box: Box = tuple(item.tensor_data.chunk.offsets), tuple(item.tensor_data.chunk.sizes)
        self.boxes = [] if 0 in self.box[1] else piece_boxes(self.box, self.dtype)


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
        for entry in self._saved.entries.values():
            if entry.key in self._saved.foreign:
                continue
            steps = list(itertools.takewhile(lambda step: step_kind(step) != "tuple", entry.path))
            key = _manifest.key_of(tuple(steps))  # to DCP a tuple is one value, whatever is in it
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
                torch.save(self._saved.rebuild(key, self._saved.at(key), self._whole), content)
                content.seek(0)
                planner.load_bytes(item, content)
                continue
            batch.append((item, planner.resolve_tensor(item).detach()))
            batch_bytes += batch[-1][1].nbytes
            if batch_bytes >= _BATCH_BYTES:  # a planner may allocate what it resolves, until it is committed
                self._fill(batch, planner)
                batch, batch_bytes = [], 0
        self._fill(batch, planner)
        return _done(None)

    def _fill(self, batch: list[tuple[dcp.ReadItem, torch.Tensor]], planner: dcp.LoadPlanner) -> None:
        self._saved.source.fill(
            (self._saved.entries[item.storage_index.fqn], (tuple(item.storage_offsets), tuple(item.lengths)), tensor)
            for item, tensor in batch
        )
        for item, tensor in batch:
            planner.commit_tensor(item, tensor)

    def _whole(self, entry: Entry) -> Any:
        if not entry.dtype:
            return self._saved.source.value(entry)
        tensor = self._saved.source.read(entry, whole(entry.shape))
        return tensor.numpy() if entry.numpy else tensor


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
