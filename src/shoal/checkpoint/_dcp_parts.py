"""Reads DCP's large chunks in parts, so that memory does not grow with the size of a tensor."""

import contextlib
import pickle
import struct
import zipfile
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import torch

from shoal.checkpoint._boxes import Box, overlap
from shoal.checkpoint._dcp_source import DcpSource
from shoal.checkpoint._manifest import DTYPES, Entry, Piece, size_of
from shoal.checkpoint._runs import boxes_to_read, read_runs, run_offsets
from shoal.checkpoint._source import PieceReader, Scratch
from shoal.checkpoint._storage import Folder
from shoal.checkpoint._tensors import dtype_of

_LARGE_BYTES = 4 << 20
_ZIP_MEMBER = struct.Struct("<26xHH")  # a member's local header, which ends with the lengths of two fields after it


class _RawChunk(NamedTuple):
    """A chunk whose archive holds its elements uncompressed and with no gaps, as `torch.save` writes them."""

    box: Box
    offset: int  # of the elements, in the file
    dims: list[int]  # from the outermost in memory to the innermost

    def as_stored(self, box: Box) -> Box:
        return tuple(box[0][dim] for dim in self.dims), tuple(box[1][dim] for dim in self.dims)


class DcpPartsSource(DcpSource):
    """A part has the file and offset of its chunk. The chunk's CRC is checked once, before its first part is read."""

    def __init__(self, folder: Folder, content: bytes, allow_pickle: bool) -> None:
        super().__init__(folder, content, allow_pickle)
        self._raw: dict[tuple[int, int], _RawChunk | None] = {}

    def pieces(self, entry: Entry, box: Box) -> Iterator[Piece]:
        for chunk in entry.pieces:
            if needed := overlap(chunk.box, box):
                if (place := (chunk.shard, chunk.offset)) not in self._raw:
                    self._raw[place] = self._locate(entry, chunk)
                if self._raw[place] is None:
                    yield chunk
                else:
                    parts = boxes_to_read(needed, chunk.box, entry.dtype, self.folder)
                    yield from (chunk._replace(box=part) for part in parts)

    @contextlib.contextmanager
    def piece_reader(self) -> Iterator[PieceReader]:
        scratch = Scratch()

        def read(entry: Entry, piece: Piece, target: torch.Tensor | None) -> torch.Tensor:
            raw = self._raw.get((piece.shard, piece.offset))
            if raw is None:
                return read_whole(entry, piece, target)
            box = raw.as_stored(piece.box)
            content, memory = scratch.view(entry.dtype, box[1])
            offsets = run_offsets(box, raw.as_stored(raw.box), entry.dtype, raw.offset)
            with self._opened(entry.key, piece) as file:
                if not read_runs(file, offsets, memory):
                    raise self._damage(entry.key, piece, "is cut short")
            return content.permute([raw.dims.index(dim) for dim in range(len(raw.dims))])

        with super().piece_reader() as read_whole:
            yield read

    def _locate(self, entry: Entry, chunk: Piece) -> _RawChunk | None:
        """None for a small chunk, and for any that is not a plain dense tensor: `torch.load` reads those whole."""
        if entry.dtype not in DTYPES or (size := size_of(entry.dtype, chunk.box[1])) <= _LARGE_BYTES:
            return None
        with self._opened(entry.key, chunk) as file:
            archive = self._archive(file, entry.key, chunk)
            try:
                tensor = torch.load(archive, map_location="meta", weights_only=True)
            except (pickle.UnpicklingError, RuntimeError):
                return None
            start = _start_of_elements(archive, size)
        if start is None or type(tensor) is not torch.Tensor or tensor.is_conj() or tensor.is_neg():
            return None
        dims = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        as_described = tensor.dtype is dtype_of(entry.dtype) and tensor.shape == chunk.box[1]
        dense = tensor.permute(dims).is_contiguous() and not tensor.storage_offset()
        return _RawChunk(chunk.box, chunk.offset + start, dims) if as_described and dense else None


def _start_of_elements(archive: BinaryIO, size: int) -> int | None:
    """The offset in an archive of its only storage, if that is `size` bytes, uncompressed and little-endian."""
    with zipfile.ZipFile(archive) as members:
        storages = [member for member in members.infolist() if member.filename.split("/")[-2:-1] == ["data"]]
        swapped = any(members.read(name) != b"little" for name in members.namelist() if name.endswith("/byteorder"))
    if swapped or [(member.file_size, member.compress_type) for member in storages] != [(size, zipfile.ZIP_STORED)]:
        return None
    archive.seek(storages[0].header_offset)
    return storages[0].header_offset + _ZIP_MEMBER.size + sum(_ZIP_MEMBER.unpack(archive.read(_ZIP_MEMBER.size)))
