"""Reads safetensors files. They have no checksums, so a rank can read just the bytes of its own part."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from shoal.checkpoint import _values
from shoal.checkpoint._boxes import Box, overlap
from shoal.checkpoint._hugging_face import Weights
from shoal.checkpoint._manifest import Entry, Piece
from shoal.checkpoint._runs import boxes_to_read, run_offsets
from shoal.checkpoint._shards import ShardReader
from shoal.checkpoint._source import PieceReader, Scratch, Source
from shoal.checkpoint._storage import Folder
from shoal.checkpoint._tensors import bytes_of


class SafetensorsSource(Source):
    world_size = None
    flat = True

    def __init__(self, place: Folder, weights: Weights, allow_pickle: bool) -> None:
        self.folder = place
        self.entries = weights.entries
        self.allow_pickle = allow_pickle
        self._weights = weights

    def value(self, entry: Entry) -> Any:
        return _values.decode(entry.value, entry.key, str(self.folder), self.allow_pickle)

    def pieces(self, entry: Entry, box: Box) -> Iterator[Piece]:
        """Cuts the part that is needed into pieces of bounded size. Each has the offset of the tensor around it."""
        for stored in entry.pieces:
            if needed := box if stored.box == box else overlap(stored.box, box):
                for part in boxes_to_read(needed, stored.box, entry.dtype, self.folder):
                    yield Piece(part, stored.shard, stored.offset, "")

    @contextlib.contextmanager
    def piece_reader(self) -> Iterator[PieceReader]:
        scratch = Scratch()

        def read(entry: Entry, piece: Piece, target: torch.Tensor | None) -> torch.Tensor:
            content, memory = scratch.view(entry.dtype, piece.box[1]) if target is None else (target, bytes_of(target))
            stored = next(stored for stored in entry.pieces if stored.shard == piece.shard)
            offsets = run_offsets(piece.box, stored.box, entry.dtype, stored.offset)
            files.read_runs(entry.key, piece.shard, offsets, memory)
            return content

        with ShardReader(self._weights.folder(self.folder), self._weights.files, readahead=False) as files:
            yield read
