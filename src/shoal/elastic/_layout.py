"""Decides, from what each rank holds, what it sends to its *holder*: the peer that keeps a copy. It does no I/O."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from shoal.checkpoint._manifest import DTYPES, size_of
from shoal.checkpoint._plan import Holdings, Item

ALIGNMENT = 64


class Layout(NamedTuple):
    """Where one rank's pieces lie in a copy. Those that go to the holder come first."""

    steady: Holdings
    offsets: dict[int, int]  # by the number of the piece
    size: int
    sent_size: int
    sent_keys: frozenset[str]
    shared_keys: frozenset[str]  # those of which other ranks have the same parts


class Need(NamedTuple):
    """Some part of the state is on just these ranks, and with `is_sent` on their holders too."""

    ranks: frozenset[int]
    is_sent: bool


def holders(hosts: Sequence[str]) -> list[int]:
    """Each rank's holder. Every rank holds for one other, which bounds its memory.

    The holder is on another host, unless one host has most of the ranks. No job survives the loss of that host.
    """
    ring = sorted(range(len(hosts)), key=lambda rank: hosts.index(hosts[rank]))
    half = len(ring) // 2
    by_rank = dict(zip(ring, ring[half:] + ring[:half], strict=True))
    return [by_rank[rank] for rank in range(len(ring))]


def plan(sections: Sequence[tuple[Holdings, Holdings]], hosts: Sequence[str]) -> tuple[list[Layout], list[Need]]:
    """Takes each rank's steady and changing holdings. A part is sent unless it has a replica that is as safe."""
    items = [steady.items + changing.items for steady, changing in sections]
    found: dict[object, set[int]] = {}
    for rank, own in enumerate(items):
        for item in own:
            for part in _parts(item, rank):
                found.setdefault(part, set()).add(rank)
    places = list(hosts) if len(set(hosts)) > 1 else list(range(len(hosts)))  # what one fault can take away
    needs = {
        ranks: Need(ranks, len(ranks) < len(hosts) and len({places[rank] for rank in ranks}) == 1)
        for ranks in set(map(frozenset, found.values()))
    }
    need_of = {part: needs[frozenset(ranks)] for part, ranks in found.items()}
    layouts = []
    for rank, own in enumerate(items):
        wants = [(item[0], need_of[part]) for item in own for part in _parts(item, rank)]
        sent = frozenset(key for key, need in wants if need.is_sent)
        shared = frozenset(key for key, need in wants if len(need.ranks) > 1)
        layouts.append(_lay_out(sections[rank][0], own, sent, shared))
    return layouts, list(needs.values())


def missing(needs: Sequence[Need], own: Collection[int], held: Collection[int]) -> set[int]:
    """The ranks whose part of the state is gone, if just these ranks' own and held copies are left."""
    gone = [need for need in needs if need.ranks.isdisjoint(own) and not (need.is_sent and need.ranks & set(held))]
    return {rank for need in gone for rank in need.ranks}


def _parts(item: Item, rank: int) -> Iterator[object]:
    """Names that are equal on all ranks that have the same data. An empty shard has none."""
    key, _, per_rank, dtype, shape, _, _, content, extras = item
    for box in [box for box, *_ in (*content, *extras.wrappers)] if dtype and all(shape) else [None]:
        yield key, box, rank if per_rank else extras.mesh


def _lay_out(steady: Holdings, items: list[Item], sent: frozenset[str], shared: frozenset[str]) -> Layout:
    pieces = [
        (key in sent, size_of(dtype, box[1]), DTYPES[dtype][0], number)
        for key, _, _, dtype, _, _, _, offers, _ in items
        if dtype
        for box, number, _ in offers
    ]
    pieces.sort(key=lambda piece: (piece[1] % ALIGNMENT > 0, -piece[2]))  # so that all are aligned, with no padding
    offsets: dict[int, int] = {}
    ends = [0]
    for wanted in (True, False):
        end = ends[-1] + -ends[-1] % ALIGNMENT
        for is_sent, size, _, number in pieces:
            if is_sent == wanted and number not in offsets:
                offsets[number], end = end, end + size
        ends.append(end)
    return Layout(steady, offsets, ends[2], ends[1], sent, shared)
