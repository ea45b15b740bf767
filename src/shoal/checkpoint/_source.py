"""`Source`, the interface through which every checkpoint format is read, and the one for shoal's own format."""

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from shoal.checkpoint import _values
from shoal.checkpoint._boxes import Box, Shape, overlap, slices
from shoal.checkpoint._casts import Casts
from shoal.checkpoint._manifest import Entry, Manifest, Piece, size_of
from shoal.checkpoint._shards import ShardReader
from shoal.checkpoint._storage import Folder
from shoal.checkpoint._tensors import bytes_of, dtype_of, is_dense_in_memory

Request = tuple[Entry, Box, torch.Tensor]  # fill the tensor with this box of the entry
# Reads and checks a piece, and returns its content. If it is given a tensor of the piece's shape and dtype, it may
# read into that. Otherwise the content is valid only until its next call.
PieceReader = Callable[[Entry, Piece, torch.Tensor | None], torch.Tensor]
_Use = tuple[Box, torch.Tensor]  # a part of a piece, and the tensor to copy it to


class Source(abc.ABC):
    folder: Folder
    entries: list[Entry]
    world_size: int | None
    allow_pickle: bool
    flat = False  # whether an entry's path may be just its key, which does not show how the state was nested

    @abc.abstractmethod
    def value(self, entry: Entry) -> Any: ...

    @abc.abstractmethod
    def piece_reader(self) -> contextlib.AbstractContextManager[PieceReader]: ...

    def pieces(self, entry: Entry, box: Box) -> Iterable[Piece]:
        """The units in which to read a box of the entry. Those that do not overlap it are skipped."""
        return entry.pieces

    def read(self, entry: Entry, box: Box) -> torch.Tensor:
        tensor = torch.empty(box[1], dtype=dtype_of(entry.dtype), device="cpu")
        self.fill([(entry, box, tensor)])
        return tensor

    def fill(self, requests: Iterable[Request], check_first: bool = False) -> None:
        """Reads each piece that is needed once, in the order of the files.

        With `check_first` it reads them twice, so that damage is found before any tensor changes.
        """
        wanted: dict[tuple[int, int, int, Box], tuple[Entry, Piece, list[_Use]]] = {}
        for entry, box, tensor in requests:
            for piece in self.pieces(entry, box):
                if shared := box if piece.box == box else overlap(piece.box, box):
                    place = piece.shard, piece.offset, id(entry), piece.box
                    view = tensor if shared is box else tensor.detach()[slices(shared, box)]
                    wanted.setdefault(place, (entry, piece, []))[2].append((shared, view))
        # All that can be is worked out first, as each read pushes the interpreter out of the CPU's cache.
        order = [(*wanted[place], _direct_target(*wanted[place])) for place in sorted(wanted)]
        casts = Casts()
        with self.piece_reader() as read, torch.no_grad():
            for entry, piece, _, _ in order if check_first else ():
                read(entry, piece, None)
            for entry, piece, uses, target in order:
                content = read(entry, piece, target)
                for shared, view in uses:
                    if view is not content:
                        part = content if shared == piece.box else content[slices(shared, piece.box)]
                        casts.copy(entry.key, view, part)
        casts.warn()


def _direct_target(entry: Entry, piece: Piece, uses: list[_Use]) -> torch.Tensor | None:
    """The tensor that a piece can be read straight into, if there is one."""
    box, tensor = uses[0]
    return tensor if box == piece.box and tensor.dtype is dtype_of(entry.dtype) and is_dense_in_memory(tensor) else None


class Scratch:
    """Memory that is reused for each piece that cannot be read straight into its target."""

    def __init__(self) -> None:
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._views: dict[tuple[str, Shape], tuple[torch.Tensor, memoryview]] = {}  # a model repeats a few shapes

    def view(self, dtype: str, shape: Shape) -> tuple[torch.Tensor, memoryview]:
        """A tensor in this memory, and its bytes."""
        if known := self._views.get((dtype, shape)):
            return known
        size = size_of(dtype, shape)
        if len(self._bytes) < size:
            self._bytes = torch.empty(size, dtype=torch.uint8, device="cpu")
            self._views.clear()
        tensor = self._bytes[:size].view(dtype_of(dtype)).view(shape)
        return self._views.setdefault((dtype, shape), (tensor, bytes_of(tensor)))


class ShoalSource(Source):
    def __init__(self, folder: Folder, manifest: Manifest, allow_pickle: bool) -> None:
        self.folder = folder
        self.entries = manifest.entries
        self.world_size = manifest.world_size
        self.allow_pickle = allow_pickle
        self._shards = manifest.shards

    def value(self, entry: Entry) -> Any:
        return _values.decode(entry.value, entry.key, str(self.folder), self.allow_pickle)

    @contextlib.contextmanager
    def piece_reader(self) -> Iterator[PieceReader]:
        scratch = Scratch()

        def read(entry: Entry, piece: Piece, target: torch.Tensor | None) -> torch.Tensor:
            content, memory = scratch.view(entry.dtype, piece.box[1]) if target is None else (target, bytes_of(target))
            shards.read_into(entry.key, piece, memory)
            return content

        with ShardReader(self.folder, self._shards) as shards:
            yield read
