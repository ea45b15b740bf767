"""Decides, from what each rank holds, who writes what. It does no I/O."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

from shoal._errors import Mismatch
from shoal.checkpoint._boxes import Box, Shape, tile
from shoal.checkpoint._failures import ranks_text
from shoal.checkpoint._manifest import Entry, Path, Piece, size_of

_MOST_KEYS_SHOWN = 50

# A piece that a rank could write: its box, its number on that rank (tied tensors share numbers), and its
# checksum if another rank may hold it too.
Offer = tuple[Box, int, str | None]
# A key, path, whether it is the rank's own, dtype, shape, whether it is an array, whether the copy is stale,
# and the offers; or, where dtype is empty, the encoded value in their place. Plain tuples pickle fastest.
Item = tuple[str, Path, bool, str, Shape, bool, bool, Any]
_KEY: Final = 0
_OWN: Final = 2
_DTYPE: Final = 3
_SHAPE: Final = 4
_STALE: Final = 6
_CONTENT: Final = 7

_Holders = dict[Box, list[tuple[int, int]]]  # for each box, the ranks that hold it, each with its number there


class Holdings(NamedTuple):
    items: list[Item]
    outlines: dict[str, list[str] | None]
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


Plan = WritePlan


def make_plan(holdings: Sequence[Holdings], members: Sequence[int]) -> WritePlan:
    copies: dict[tuple[str, int | None], list[tuple[int, Item]]] = {}
    for rank, held in enumerate(holdings):
        for item in held.items:
            copies.setdefault((item[_KEY], rank if item[_OWN] else None), []).append((rank, item))
    differences = _outline_differences(holdings)
    for key, owner in copies:
        if owner is not None and (key, None) in copies:
            differences[key] = [owner]  # it is per rank on some ranks only
    entries, choices = [], []
    for (key, owner), versions in copies.items():
        _, path, _, dtype, shape, numpy, _, content = versions[0][1]
        dissenters, holders = _compare(versions)
        if dissenters:
            differences[key] = dissenters
        elif dtype and not tile(tuple(holders), shape):
            raise ValueError(
                f"the ranks that save do not hold each element of key {key!r} in one way. Save with a "
                "process group that covers its device mesh, and place it alike on all ranks."
            )
        entries.append(Entry(key, path, owner, dtype, shape, [], numpy, None if dtype else content))
        choices.append(holders)
    if differences:
        raise _mismatch(differences, members)
    return _share_work(entries, choices, len(holdings))


def _compare(versions: list[tuple[int, Item]]) -> tuple[list[int], _Holders]:
    """The ranks whose version of a key disagrees with the first, and who holds each box of it."""
    first = versions[0][1]
    if not first[_DTYPE]:
        texts = [(rank, not item[_DTYPE] and json.dumps(item[_CONTENT])) for rank, item in versions]
        return [rank for rank, text in texts if text != texts[0][1]], {}
    dissenters = [rank for rank, item in versions if item[_DTYPE] != first[_DTYPE] or item[_SHAPE] != first[_SHAPE]]
    holders: _Holders = {}
    if dissenters:
        return dissenters, holders
    digests: dict[Box, str | None] = {}
    for rank, item in [(rank, item) for rank, item in versions if not item[_STALE]] or versions:
        for box, number, digest in item[_CONTENT]:
            if box in holders and (digest is None or digest != digests[box]):
                dissenters.append(rank)
            digests.setdefault(box, digest)
            holders.setdefault(box, []).append((rank, number))
    return dissenters, holders


def _outline_differences(holdings: Sequence[Holdings]) -> dict[str, list[int]]:
    """Containers that hold other keys on some ranks. Their union would be a value that no rank had."""
    first: dict[str, object] = {}
    differences: dict[str, list[int]] = {}
    for rank, held in enumerate(holdings):
        for key, outline in held.outlines.items():
            if first.setdefault(key, outline) != outline:
                differences.setdefault(key, []).append(rank)
    for rank, held in enumerate(holdings):
        for item in held.items:
            if item[_KEY] in first and item[_KEY] not in held.outlines:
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
