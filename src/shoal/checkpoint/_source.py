"""A stored checkpoint to read tensors and values from, whoever wrote it."""

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from shoal.checkpoint import _values
from shoal.checkpoint._boxes import Box, overlap, slices
from shoal.checkpoint._manifest import Entry, Manifest, Piece, size_of
from shoal.checkpoint._shards import ShardReader
from shoal.checkpoint._storage import Folder
from shoal.checkpoint._tensors import bytes_of, dtype_of, is_dense_in_memory

Request = tuple[Entry, Box, torch.Tensor]  # fill the tensor with this box of the entry
# Reads and checks a piece. It may put it in the tensor that it is offered, which has its shape and dtype.
PieceReader = Callable[[Entry, Piece, torch.Tensor | None], torch.Tensor]


class Source(abc.ABC):
    folder: Folder
    entries: list[Entry]
    world_size: int | None
    allow_pickle: bool

    @abc.abstractmethod
    def value(self, entry: Entry) -> Any: ...

    @abc.abstractmethod
    def piece_reader(self) -> contextlib.AbstractContextManager[PieceReader]: ...

    def read(self, entry: Entry, box: Box) -> torch.Tensor:
        tensor = torch.empty(box[1], dtype=dtype_of(entry.dtype), device="cpu")
        self.fill([(entry, box, tensor)])
        return tensor

    def fill(self, requests: Iterable[Request], check_first: bool = False) -> None:
        """Reads each piece that is needed once, in the order of the files.

        With `check_first` it reads them twice, so that damage is found before any tensor changes.
        """
        wanted: dict[tuple[int, int, int, int], tuple[Entry, Piece, list[tuple[Box, Box, torch.Tensor]]]] = {}
        for entry, box, target in requests:
            for number, piece in enumerate(entry.pieces):
                if shared := box if piece.box == box else overlap(piece.box, box):
                    place = piece.shard, piece.offset, id(entry), number
                    wanted.setdefault(place, (entry, piece, []))[2].append((shared, box, target))
        order = [wanted[place] for place in sorted(wanted)]
        with self.piece_reader() as read, torch.no_grad():
            for entry, piece, _ in order if check_first else ():
                read(entry, piece, None)
            for entry, piece, uses in order:
                views = [t if shared is box else t.detach()[slices(shared, box)] for shared, box, t in uses]
                fits = uses[0][0] == piece.box and views[0].dtype is dtype_of(entry.dtype)
                content = read(entry, piece, views[0] if fits and is_dense_in_memory(views[0]) else None)
                for (shared, _, _), view in zip(uses, views, strict=True):
                    if view is not content:
                        view.copy_(content[slices(shared, piece.box)])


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
        scratch = torch.empty(0, dtype=torch.uint8, device="cpu")

        def read(entry: Entry, piece: Piece, target: torch.Tensor | None) -> torch.Tensor:
            nonlocal scratch
            if target is None:
                size = size_of(entry.dtype, piece.box[1])
                if len(scratch) < size:
                    scratch = torch.empty(size, dtype=torch.uint8, device="cpu")
                target = scratch[:size].view(dtype_of(entry.dtype)).view(piece.box[1])
            shards.read_into(entry.key, piece, bytes_of(target))
            return target

        with ShardReader(self.folder, self._shards) as shards:
            yield read
