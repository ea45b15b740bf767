"""Collectives along trees: all_gather and broadcast outward, reduce_scatter and reduce inward.

A block is one rank's share of the data. A route lists one rank's sends and receives, level by level, as each
block spreads from its root. Run backward, the same route is a reduction. A block enters each host, and each domain,
once. A reduction that `rounds_once` ignores the domains, so that one step reduces all of a host's inputs.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shoal._collectives import tree
from shoal._collectives.all_reduce import open_with_barrier
from shoal._collectives.plan import Builder, Place, Plan, buffer, peer, scratch
from shoal._collectives.topology import SMALL_BYTES, Topology, branch_index

_CHAINED_HOSTS = 8  # up to this many hosts, large data goes along a chain, which loads each network link once


class Hop(NamedTuple):
    block: int
    peer: int
    outward: bool  # going forward, whether this rank sends the block or receives it


class Level(NamedTuple):
    hops: list[Hop]
    final: bool = False  # going backward, this level's reductions give final results


def all_gather(topology: Topology, rank: int, sizes: Sequence[int]) -> Plan:
    """Buffer 0 is the input, and buffer 1 + r the output for rank r."""
    if tree.suits_blocks(topology, sizes):
        return tree.all_gather(topology, rank, sizes)
    builder, chunk, large = _begin_between_all(topology, rank, sizes)
    places = {block: buffer(0 if block == rank else 1 + block) for block in range(topology.size)}
    route = _route_between_all(topology, rank)
    for index, level in enumerate(route):
        for block, other, outward in level.hops:
            if outward:
                builder.step(peer(other), [places[block]], sizes[block], chunk)
        if index == 0:
            builder.step(buffer(1 + rank), [buffer(0)], sizes[rank], chunk)
        for block, other, outward in level.hops:
            if not outward:
                builder.step(places[block], [peer(other)], sizes[block], chunk)
        builder.next_stage()
    return builder.plan(chunk, topology.lanes, paced=large)


def reduce_scatter(
    topology: Topology, rank: int, sizes: Sequence[int], divisor: int = 1, rounds_once: bool = False
) -> Plan:
    """Buffer 0 is the output, and buffer 1 + r the input for rank r."""
    if tree.suits_blocks(topology, sizes) and tree.suits_reduction(topology, sum(sizes), rounds_once):
        return tree.reduce_scatter(topology, rank, sizes, divisor, rounds_once)
    builder, chunk, large = _begin_between_all(topology, rank, sizes)
    inputs = {block: buffer(1 + block) for block in range(topology.size)}
    route = _route_between_all(topology.without_domains if rounds_once else topology, rank)
    _reduce_along(builder, route, rank, inputs, dict(enumerate(sizes)), chunk, divisor)
    return builder.plan(chunk, topology.lanes, paced=large)


def broadcast(topology: Topology, rank: int, nbytes: int, root: int) -> Plan:
    """Buffer 0 is the input on the root, and the output elsewhere."""
    if tree.suits_broadcast(topology, nbytes):
        return tree.broadcast(topology, rank, nbytes, root)
    builder, chunk = open_with_barrier(topology, rank), topology.chunk_bytes(1)
    for level in _route_from_root(topology, rank, root, nbytes):
        for _, other, outward in level.hops:
            target, source = (peer(other), buffer(0)) if outward else (buffer(0), peer(other))
            builder.step(target, [source], nbytes, chunk)
        builder.next_stage()
    return builder.plan(chunk, 2 * topology.lanes, paced=nbytes > chunk)


def reduce(topology: Topology, rank: int, nbytes: int, root: int, divisor: int = 1, rounds_once: bool = False) -> Plan:
    """Buffer 0 is the input, and on the root the output too."""
    if tree.suits_reduction(topology, nbytes, rounds_once):
        return tree.reduce(topology, rank, nbytes, root, divisor, rounds_once)
    builder, chunk = open_with_barrier(topology, rank), topology.chunk_bytes(topology.largest_host)
    route = _route_from_root(topology.without_domains if rounds_once else topology, rank, root, nbytes)
    _reduce_along(builder, route, rank, {root: buffer(0)}, {root: nbytes}, chunk, divisor)
    return builder.plan(chunk, topology.lanes, paced=nbytes > chunk)


def _begin_between_all(topology: Topology, rank: int, sizes: Sequence[int]) -> tuple[Builder, int, bool]:
    """The builder, the size of a chunk, and whether the data is large."""
    if max(sizes) * max(1, topology.size - 1) <= SMALL_BYTES:
        return Builder(), SMALL_BYTES, False
    return open_with_barrier(topology, rank), topology.chunk_bytes(topology.size), True


def _reduce_along(
    builder: Builder,
    route: list[Level],
    rank: int,
    inputs: Mapping[int, Place],
    sizes: Mapping[int, int],
    chunk: int,
    divisor: int,
) -> None:
    """Leaves the block that has this rank's number in buffer 0."""
    partial = dict(inputs)  # what this rank holds of each block
    scratch_places: dict[int, Place] = {}
    used = 0
    for level in reversed(route):
        senders: dict[int, list[int]] = {}
        for block, other, outward in level.hops:
            if outward:
                senders.setdefault(block, []).append(other)
            else:
                builder.step(peer(other), [partial.pop(block)], sizes[block], chunk)
        for block, others in senders.items():
            complete = level.final or block not in partial
            if block not in scratch_places and not (complete and block == rank):
                scratch_places[block] = scratch(used)
                used += -(-min(chunk, sizes[block]) // 64) * 64
            target = buffer(0) if complete and block == rank else scratch_places[block]
            members = sorted([*others, rank]) if block in partial else others
            sources = [partial[block] if member == rank else peer(member) for member in members]
            builder.step(target, sources, sizes[block], chunk, divisor if level.final else 1)
            partial[block] = target
        builder.next_stage()
    if partial.get(rank, buffer(0)) != buffer(0):  # a rank alone
        builder.step(buffer(0), [partial[rank]], sizes[rank], chunk)


def _route_between_all(topology: Topology, rank: int) -> list[Level]:
    """From the top team down, the rank that holds a block in one branch sends it to one rank in each of the others."""
    order, position = topology.order, topology.positions[rank]
    held = {at: [block] for at, block in enumerate(order)}  # by position, the blocks of each rank in the team
    levels: list[Level] = []
    for team in reversed(topology.teams(rank)):
        own = team[branch_index(team, position)]
        others = [branch for branch in team if branch != own]
        dealt = [_deal(held[position], position, own, branch) for branch in others]
        hops = [Hop(block, order[at], True) for turn in zip(*dealt, strict=True) for block, at in turn]
        for branch in others:
            for holder in branch:
                for block, at in _deal(held.pop(holder), holder, branch, own):
                    held[at].append(block)
                    if at == position:
                        hops.append(Hop(block, order[holder], False))
        levels.append(Level(hops, final=not levels))
    return levels or [Level([])]


def _deal(blocks: Sequence[int], holder: int, origin: range, branch: range) -> list[tuple[int, int]]:
    """Each block, and the position in another branch that the holder sends it to.

    That is the holder's counterpart. In a larger branch it has several, which take turns, so that all share the work.
    """
    first, size = (holder - origin.start) * len(branch), len(branch)
    return [(block, branch[(first + turn % size) // len(origin)]) for turn, block in enumerate(blocks, holder)]


def _route_from_root(topology: Topology, rank: int, root: int, nbytes: int) -> list[Level]:
    """A tree over one leader on each host. That one serves its own domain, and a leader in each of the others."""
    domains = topology.domains[topology.host_index(rank)]
    heads = [root if root in domain else domain[0] for domain in domains]
    leader = root if root in heads else heads[0]
    head, domain = next((head, domain) for head, domain in zip(heads, domains, strict=True) if rank in domain)
    if rank != head:
        return [Level([Hop(root, head, False)])]
    parents, children = [leader], [member for member in domain if member != rank]
    if rank == leader:
        leaders = [root, *(other[0] for other in topology.hosts if root not in other)]
        fan = 8 if nbytes <= SMALL_BYTES // 8 else 1 if len(leaders) <= _CHAINED_HOSTS else 2
        at = leaders.index(rank)
        parents = [leaders[(at - 1) // fan]] if at else []
        children[:0] = [*leaders[fan * at + 1 : fan * at + fan + 1], *(other for other in heads if other != rank)]
    return [
        Level([Hop(root, parent, False) for parent in parents]),
        Level([Hop(root, child, True) for child in children], final=rank == root),
    ]
