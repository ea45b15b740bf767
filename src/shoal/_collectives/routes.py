"""Collectives along trees: all_gather and broadcast outward, reduce_scatter and reduce inward.

A block is one rank's share of the data. A route lists one rank's sends and receives, level by level, as each
block spreads from its root. Run backward, the same route is a reduction.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shoal._collectives.all_reduce import open_with_barrier
from shoal._collectives.plan import Builder, Place, Plan, buffer, peer, scratch
from shoal._collectives.topology import SMALL_BYTES, Topology, form_teams, team_of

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
                target = scratch(0) if block == rank else places[block]  # its own block may come back
                builder.step(target, [peer(other)], sizes[block], chunk)
        builder.next_stage()
    return builder.plan(chunk, topology.lanes, paced=large)


def reduce_scatter(topology: Topology, rank: int, sizes: Sequence[int], divisor: int = 1) -> Plan:
    """Buffer 0 is the output, and buffer 1 + r the input for rank r."""
    builder, chunk, large = _begin_between_all(topology, rank, sizes)
    inputs = {block: buffer(1 + block) for block in range(topology.size)}
    _reduce_along(builder, _route_between_all(topology, rank), rank, inputs, dict(enumerate(sizes)), chunk, divisor)
    return builder.plan(chunk, topology.lanes, paced=large)


def broadcast(topology: Topology, rank: int, nbytes: int, root: int) -> Plan:
    """Buffer 0 is the input on the root, and the output elsewhere."""
    builder, chunk = open_with_barrier(topology, rank), topology.chunk_bytes(1)
    for level in _route_from_root(topology, rank, root, nbytes):
        for _, other, outward in level.hops:
            target, source = (peer(other), buffer(0)) if outward else (buffer(0), peer(other))
            builder.step(target, [source], nbytes, chunk)
        builder.next_stage()
    return builder.plan(chunk, 2 * topology.lanes, paced=nbytes > chunk)


def reduce(topology: Topology, rank: int, nbytes: int, root: int, divisor: int = 1) -> Plan:
    """Buffer 0 is the input, and on the root the output too."""
    builder, chunk = open_with_barrier(topology, rank), topology.chunk_bytes(max(map(len, topology.hosts)))
    route = _route_from_root(topology, rank, root, nbytes)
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
    """Each block crosses to each host once: delegates exchange blocks between teams, then share them in theirs.

    A member that is no delegate first sends its blocks to one that is.
    """
    up: list[Level] = []
    down: list[Level] = []
    teams: Sequence[Sequence[int]] = topology.hosts
    carried = {member: [member] for member in range(topology.size)}
    while True:
        team = team_of(teams, rank)
        position, delegates = team.index(rank), min(map(len, teams))
        handed = [(member, team[at % delegates]) for at, member in enumerate(team) if at >= delegates]
        up.append(Level(_hops(rank, [(member, [delegate], carried[member]) for member, delegate in handed])))
        loads = [[[b for m in other[at::delegates] for b in carried[m]] for other in teams] for at in range(delegates)]
        shared = [(team[at], team, [block for load in loads[at] for block in load]) for at in range(delegates)]
        down.append(Level(_hops(rank, shared), final=len(teams) == 1))
        if len(teams) == 1 or position >= delegates:
            levels = [level for level in (*up, *reversed(down)) if level.hops]
            return levels or [Level([])]
        carried = {other[position]: load for other, load in zip(teams, loads[position], strict=True)}
        teams = form_teams(list(carried))


def _hops(rank: int, transfers: Sequence[tuple[int, Sequence[int], Sequence[int]]]) -> list[Hop]:
    """This rank's part in transfers of (sender, receivers, blocks)."""
    hops = []
    for sender, receivers, blocks in transfers:
        if sender == rank:
            hops += [Hop(block, other, True) for block in blocks for other in receivers if other != rank]
        elif rank in receivers:
            hops += [Hop(block, sender, False) for block in blocks]
    return hops


def _route_from_root(topology: Topology, rank: int, root: int, nbytes: int) -> list[Level]:
    """A tree over one leader on each host, and a star within the host."""
    host = team_of(topology.hosts, rank)
    leader = root if root in host else host[0]
    if rank != leader:
        return [Level([Hop(root, leader, False)])]
    leaders = [root, *(other[0] for other in topology.hosts if root not in other)]
    fan = 8 if nbytes <= SMALL_BYTES // 8 else 1 if len(leaders) <= _CHAINED_HOSTS else 2
    at = leaders.index(rank)
    children = [*leaders[fan * at + 1 : fan * at + fan + 1], *(member for member in host if member != rank)]
    parent = [Hop(root, leaders[(at - 1) // fan], False)] if at else []
    return [Level(parent), Level([Hop(root, child, True) for child in children], final=rank == root)]
