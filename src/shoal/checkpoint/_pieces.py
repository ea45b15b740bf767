"""One rank's share of a save: its tensors cut into pieces, and the shard that it writes."""

from typing import NamedTuple

import torch

from shoal.checkpoint._boxes import Box, Shape, slices, split
from shoal.checkpoint._flatten import FlatState
from shoal.checkpoint._manifest import DTYPES, PIECE_BYTES, Shard, checksum
from shoal.checkpoint._plan import Extras, Item, Offer
from shoal.checkpoint._shards import alignment_order, piece_name, write_shard
from shoal.checkpoint._storage import Folder
from shoal.checkpoint._tensors import bytes_of, identity

_NO_EXTRAS = Extras()  # one object, so that it is pickled once


class LocalPiece(NamedTuple):
    key: str
    dtype: str
    shape: Shape  # of the whole tensor
    box: Box
    tensor: torch.Tensor


def piece_boxes(box: Box, dtype: str) -> list[Box]:
    return list(split(box, PIECE_BYTES // DTYPES[dtype][0]))


def cut(flat: FlatState, compare: bool, first_number: int = 0) -> tuple[list[Item], list[LocalPiece]]:
    """What to tell the leader, and the pieces by number. With `compare`, replicas get checksums."""
    items: list[Item] = []
    pieces: list[LocalPiece] = []
    numbers: dict[object, int] = {}
    for leaf in flat.leaves.values():
        held = leaf.tensor
        extras = Extras(leaf.classes, held.mesh if held else None, leaf.wrappers)
        extras = extras if any(extras) else _NO_EXTRAS
        if held is None:
            items.append((leaf.key, leaf.path, leaf.per_rank, "", (), False, False, leaf.value, extras))
            continue
        offers: list[Offer] = []
        for part_box, part in held.parts:
            for box in piece_boxes(part_box, held.dtype):
                tensor = part if box is part_box else part.detach()[slices(box, part_box)]
                number = numbers.setdefault(identity(tensor), len(pieces))
                if number == len(pieces):
                    pieces.append(LocalPiece(leaf.key, held.dtype, held.shape, box, tensor))
                shared = compare and held.replicated and not leaf.per_rank
                offers.append((box, first_number + number, checksum(bytes_of(tensor)) if shared else None))
        items.append(
            (leaf.key, leaf.path, leaf.per_rank, held.dtype, held.shape, held.numpy, held.stale, offers, extras)
        )
    return items, pieces


def write_pieces(
    folder: Folder, name: str, pieces: list[LocalPiece], duty: list[int]
) -> tuple[Shard, dict[int, tuple[int, str]]]:
    """Writes the pieces with these numbers. Returns the shard, and the offset and checksum of each."""
    order = sorted(duty, key=lambda number: alignment_order(pieces[number].dtype))
    chosen = [pieces[number] for number in order]
    layouts = [(piece_name(piece.key, piece.box, piece.shape), piece.dtype, piece.box[1]) for piece in chosen]
    shard, places = write_shard(folder, name, layouts, (bytes_of(piece.tensor) for piece in chosen))
    return shard, dict(zip(order, places, strict=True))
