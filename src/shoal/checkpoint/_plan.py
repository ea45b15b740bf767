"""Decides, from what each rank holds, which rank writes what. It does no I/O."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

from shoal._errors import Mismatch
from shoal.checkpoint._boxes import Box, Shape, tile, whole
from shoal.checkpoint._failures import ranks_text
from shoal.checkpoint._manifest import Entry, Path, Piece, inner_step, join, size_of, step_text, subclass_value

_MOST_KEYS_SHOWN = 50


class Extras(NamedTuple):
    """What few items have."""

    classes: tuple[Any, ...] = ()  # as in `Entry`
    mesh: tuple[int, ...] | None = None  # the global ranks of a DTensor under `per_rank`, if they are not all ranks
    wrappers: tuple[tuple[Box, Any], ...] = ()  # the parts that are wrapper subclasses, each with its description


# A piece that a rank could write: its box, its number on that rank (tied tensors share numbers), and its
# checksum if another rank may hold it too.
Offer = tuple[Box, int, str | None]
# One leaf of one rank: key, path, whether it is per rank, dtype, shape, whether it is an array, whether the copy is
# stale, the offers (or, where dtype is empty, the encoded value), and the extras. Plain tuples pickle fastest.
Item = tuple[str, Path, bool, str, Shape, bool, bool, Any, Extras]
_KEY: Final = 0
_PER_RANK: Final = 2
_DTYPE: Final = 3
_SHAPE: Final = 4
_STALE: Final = 6
_CONTENT: Final = 7
_EXTRAS: Final = 8

_Copies = list[tuple[int, Item]]  # of one key, each with its rank
_Holders = dict[Box, list[tuple[int, int]]]  # for each box, the ranks that hold it, each with its number there


class Holdings(NamedTuple):
    """What one rank tells the leader."""

    items: list[Item]
    container_keys: dict[str, list[str] | None]  # as in `FlatState`
    label: dict[str, Any]  # a Manager's step and metric


@dataclass
class WritePlan:
    entries: list[Entry]
    sources: list[list[tuple[Box, int, int]]]  # for each entry: each box, the rank that writes it, and its number
    duties: list[list[int]]  # for each rank, the numbers of the pieces that it writes

    def finished(self, places: Sequence[dict[int, tuple[int, str]]]) -> list[Entry]:
        """The entries, given the offset and checksum of each piece that each rank wrote."""
        for entry, sources in zip(self.entries, self.sources, strict=True):
            entry.pieces = [Piece(box, rank, *places[rank][number]) for box, rank, number in sources]
        return self.entries


class _Merged(NamedTuple):
    """The copies of a key on several ranks, as one tensor or value."""

    first: Item
    dissenters: list[int]  # the ranks whose copy disagrees with the first
    holders: _Holders
    wrappers: dict[Box, Any]

    @property
    def is_whole(self) -> bool:
        return not self.first[_DTYPE] or tile((*self.holders, *self.wrappers), self.first[_SHAPE])


def make_plan(holdings: Sequence[Holdings], members: Sequence[int]) -> WritePlan:
    copies: dict[tuple[str, int | None], _Copies] = {}
    per_rank: dict[str, list[int]] = {}
    for rank, held in enumerate(holdings):
        for item in held.items:
            copies.setdefault((item[_KEY], rank if item[_PER_RANK] else None), []).append((rank, item))
            if item[_PER_RANK]:
                per_rank.setdefault(item[_KEY], []).append(rank)
    differences = _container_differences(holdings)
    planned: list[tuple[Entry, _Holders]] = []
    for (key, owner), found in copies.items():
        versions: list[tuple[_Merged, int | None, tuple[int, ...]]]
        if owner is None and all(item[_EXTRAS].mesh for _, item in found):
            versions = _by_mesh(found, per_rank.get(key, []), members)
        else:
            versions = [(_merge(found), owner, ())]
            if owner is None and key in per_rank:
                differences[key] = per_rank[key][-1:]  # it is per rank on some ranks only
        for merged, rank_of_entry, ranks in versions:
            if merged.dissenters:
                differences[key] = merged.dissenters
            elif not merged.is_whole:
                raise ValueError(
                    f"the ranks that save do not hold each element of key {key!r} in one way. Save with a "
                    "process group that covers its device mesh, and place it alike on all ranks."
                )
            planned += _entries(merged, rank_of_entry, ranks)
    if differences:
        raise _mismatch(differences, members)
    return _share_work([entry for entry, _ in planned], [holders for _, holders in planned], len(holdings))


def _by_mesh(
    copies: _Copies, plain_on: list[int], members: Sequence[int]
) -> list[tuple[_Merged, int | None, tuple[int, ...]]]:
    """A DTensor under `per_rank` gets an entry for each device mesh, such as each pipeline stage's.

    Where the meshes agree there is one entry, which belongs to no rank and so loads on any number of them.
    """
    meshes: dict[Any, _Copies] = {}
    for rank, item in copies:
        meshes.setdefault(item[_EXTRAS].mesh, []).append((rank, item))
    # Not every rank of a mesh holds each inner tensor of a sharded wrapper, but each may need it.
    silent = set(range(len(members))) - {rank for rank, _ in copies} - set(plain_on)
    owners = []
    for mesh, found in meshes.items():
        in_mesh = set(mesh)
        joining = {rank for rank in silent if members[rank] in in_mesh}
        silent -= joining
        owners.append(tuple(sorted(joining | {rank for rank, _ in found})))
    merged = _merge(copies)
    if not (plain_on or merged.dissenters) and merged.is_whole:
        return [(merged, None, tuple(sorted(rank for ranks in owners for rank in ranks)) if silent else ())]
    return [
        (_merge(found), ranks[0], ranks if len(ranks) > 1 else ())
        for found, ranks in zip(meshes.values(), owners, strict=True)
    ]


def _merge(copies: _Copies) -> _Merged:
    first = copies[0][1]
    if not first[_DTYPE]:
        texts = [(rank, not item[_DTYPE] and json.dumps(item[_CONTENT])) for rank, item in copies]
        return _Merged(first, [rank for rank, text in texts if text != texts[0][1]], {}, {})
    if not first[_CONTENT]:  # a rank that holds no element of a tensor with its own layout cannot know the dtype
        first = next((item for _, item in copies if item[_DTYPE] and item[_CONTENT]), first)
    dissenters = [
        rank
        for rank, item in copies
        if item[_SHAPE] != first[_SHAPE] or not item[_DTYPE] or (item[_DTYPE] != first[_DTYPE] and item[_CONTENT])
    ]
    merged = _Merged(first, dissenters, {}, {})
    if dissenters:
        return merged
    digests: dict[Box, str | None] = {}
    for rank, item in [(rank, item) for rank, item in copies if not item[_STALE]] or copies:
        for box, number, digest in item[_CONTENT]:
            if box in digests and (digest is None or digest != digests[box]):
                dissenters.append(rank)
            digests.setdefault(box, digest)
            merged.holders.setdefault(box, []).append((rank, number))
        for box, description in item[_EXTRAS].wrappers:
            if merged.wrappers.setdefault(box, description) != description:
                dissenters.append(rank)
    return merged


def _entries(merged: _Merged, rank: int | None, ranks: tuple[int, ...]) -> Iterator[tuple[Entry, _Holders]]:
    key, path, _, dtype, shape, numpy, _, content, extras = merged.first
    if not merged.wrappers:
        value = None if dtype else content
        yield Entry(key, path, rank, dtype, shape, [], numpy, value, ranks, extras.classes), merged.holders
        return
    # Some parts may be dense all the same: torchao quantizes a shard only if its size suits the blocks.
    value = subclass_value(dtype, shape, merged.wrappers | dict.fromkeys(merged.holders))
    yield Entry(key, path, rank, value=value, ranks=ranks, classes=extras.classes), {}
    for box, holders in merged.holders.items():
        step = inner_step(box, shape, None)
        yield (
            Entry(join(key, step_text(step)), (*path, step), rank, dtype, box[1], ranks=ranks),
            {whole(box[1]): holders},
        )


def _container_differences(holdings: Sequence[Holdings]) -> dict[str, list[int]]:
    """Containers that hold other keys on some ranks. Their union would be a value that no rank had."""
    first: dict[str, object] = {}
    differences: dict[str, list[int]] = {}
    for rank, held in enumerate(holdings):
        for key, names in held.container_keys.items():
            if first.setdefault(key, names) != names:
                differences.setdefault(key, []).append(rank)
    for rank, held in enumerate(holdings):
        for item in held.items:
            if item[_KEY] in first and item[_KEY] not in held.container_keys:
                differences.setdefault(item[_KEY], []).append(rank)
    return differences


def _mismatch(differences: dict[str, list[int]], members: Sequence[int]) -> Mismatch:
    ranks = {key: sorted({members[rank] for rank in found}) for key, found in differences.items()}
    lines = [f"  {key}: {ranks_text(found)}" for key, found in ranks.items()]
    if len(lines) > _MOST_KEYS_SHOWN:
        lines[_MOST_KEYS_SHOWN:] = [f"  and {len(lines) - _MOST_KEYS_SHOWN} more keys"]
    return Mismatch(
        "nothing was saved, because these keys differ between ranks (shown with those that stand out):\n"
        + "\n".join(lines)
        + f"\nMake them equal, or keep a copy for each rank with per_rank=[{next(iter(ranks))!r}, ...].",
        [rank for found in ranks.values() for rank in found],
    )


def _share_work(entries: list[Entry], choices: list[_Holders], size: int) -> WritePlan:
    """Gives each piece to the least loaded of the ranks that hold it, and a tied piece to nobody again."""
    loads = [0] * size
    duties: list[dict[int, None]] = [{} for _ in range(size)]
    writers: list[dict[Box, tuple[int, int]]] = [{} for _ in entries]
    pieces = [
        (len(holders) > 1, size_of(entry.dtype, box[1]), index, box, holders)
        for index, (entry, boxes) in enumerate(zip(entries, choices, strict=True))
        if entry.dtype
        for box, holders in boxes.items()
    ]
    pieces.sort(key=lambda piece: (piece[0], -piece[1]))  # first what only one rank can write, then the largest
    for _, piece_bytes, index, box, holders in pieces:
        rank, number = holders[0]
        if len(holders) > 1:
            rank, number = min(holders, key=lambda holder: (holder[1] not in duties[holder[0]], loads[holder[0]]))
        if number not in duties[rank]:
            duties[rank][number] = None
            loads[rank] += piece_bytes
        writers[index][box] = rank, number
    sources = [[(box, *writer) for box, writer in sorted(boxes.items())] for boxes in writers]
    return WritePlan(entries, sources, [sorted(numbers) for numbers in duties])
