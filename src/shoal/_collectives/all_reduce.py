"""all_reduce and barrier. Buffer 0 is reduced in place.

Small data goes along a tree (tree.py). Large data is cut into slices. Each rank of a domain reduces one slice. Then the
ranks that own the same bytes in the domains of a host share those bytes out and reduce them, and then the owners on
different hosts do, in teams. The results return the same way. Where domains or hosts differ in size, a rank's slice
overlaps the slices of several others, and it works with each on the bytes that they have in common. Each byte is
reduced by one rank, or identically by two, so every rank gets the same bits.
"""

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from shoal._collectives import tree
from shoal._collectives.plan import Builder, Place, Plan, buffer, peer
from shoal._collectives.topology import PASS_BYTES, Topology, branches_of, form_teams

_Slices = Sequence[tuple[range, int]]  # consecutive bytes of a stride, and the owner of each
_Step = tuple[int, Sequence[int], range, int]  # the target's rank, the sources' ranks, the bytes and the divisor
_IN_DOMAIN, _IN_HOST, _BETWEEN_HOSTS = range(3)
_UP, _TOP, _DOWN = range(3)


def all_reduce(topology: Topology, rank: int, nbytes: int, divisor: int = 1, rounds_once: bool = False) -> Plan:
    """With `rounds_once`, one step reduces all of a host's inputs, so that no partial result is rounded there."""
    if tree.suits_reduction(topology, nbytes, rounds_once):
        return tree.reduce(topology, rank, nbytes, None, divisor, rounds_once)

    builder = open_with_barrier(topology, rank)
    chunk = topology.chunk_bytes(1)
    # A pass needs every rank, so none can run ahead, and there is nothing to pace.
    most = min(chunk * (1 if topology.size == 2 else topology.size), PASS_BYTES)
    stride = -(-nbytes // (64 * -(-nbytes // most))) * 64
    reduction = _Reduction(rank, divisor)
    reduction.add(topology, range(stride), rounds_once)
    for _, steps in sorted(reduction.stages.items()):
        for target, sources, part, step_divisor in steps:
            for at in part[::chunk]:
                places = [_place(other, rank, at) for other in sources]
                builder.step(_place(target, rank, at), places, nbytes - at, min(chunk, part.stop - at), step_divisor)
        builder.next_stage()
    # Two ranks on one host swap shared-memory slots in lockstep. A second lane would only evict them from the cache.
    return builder.plan(stride, 1 if (topology.size, len(topology.hosts)) == (2, 1) else topology.lanes)


def barrier(topology: Topology, rank: int) -> Plan:
    builder = Builder()
    tree.add_barrier(builder, topology, rank)
    return builder.plan(1)


def open_with_barrier(topology: Topology, rank: int) -> Builder:
    """A plan whose data moves only when all ranks have entered it with the same signature."""
    builder = Builder()
    tree.add_barrier(builder, topology, rank)
    builder.end_opening()
    return builder


class _Reduction:
    """Collects one rank's steps by level, since it may work in several teams of one level at once."""

    def __init__(self, rank: int, divisor: int) -> None:
        self._rank, self._divisor = rank, divisor
        self.stages: defaultdict[tuple[int, int], list[_Step]] = defaultdict(list)

    def add(self, topology: Topology, whole: range, rounds_once: bool) -> None:
        index = topology.host_index(self._rank)
        self._in_host(topology.domains[index], whole, rounds_once, is_top=len(topology.hosts) == 1)
        if len(topology.hosts) == 1:
            return
        shapes = [tuple(map(len, host)) for host in topology.domains]
        distinct = list(dict.fromkeys(shapes))
        for part, offsets in _overlaps([_slices_of_host(whole, shape) for shape in distinct]):
            offset = dict(zip(distinct, offsets, strict=True))
            if topology.host_branches[index][offset[shapes[index]]] == topology.positions[self._rank]:
                hosts = zip(topology.host_branches, shapes, strict=True)
                self._between_hosts(_BETWEEN_HOSTS, [topology.order[host[offset[s]]] for host, s in hosts], part)

    def _in_host(self, domains: Sequence[Sequence[int]], whole: range, rounds_once: bool, *, is_top: bool) -> None:
        domain = next(domain for domain in domains if self._rank in domain)
        self._in_team(_IN_DOMAIN, domain, whole, domain, is_top=is_top and len(domains) == 1)
        if len(domains) == 1:
            return
        for part, owners in _overlaps([_slices(whole, domain) for domain in domains]):
            if self._rank in owners:
                self._in_team(_IN_HOST, owners, part, owners, is_top=is_top and not rounds_once)
        if rounds_once:  # the inputs go straight to their last owners, and only the results pass through the domains
            ranks = list(itertools.chain(*domains))
            slices = [(piece, ranks[at]) for piece, at in _slices_of_host(whole, tuple(map(len, domains)))]
            self.stages[_UP, _IN_DOMAIN] = []
            self.stages[_UP, _IN_HOST] = self._reduce_onto(slices, sorted(ranks), self._divisor if is_top else 1)

    def _between_hosts(self, level: int, owners: Sequence[int], part: range) -> None:
        """Teams differ in size by one at most. The last member of a larger one owns nothing."""
        teams = form_teams(owners)
        team, count = next(team for team in teams if self._rank in team), min(map(len, teams))
        self._in_team(level, team, part, team[:count], is_top=len(teams) == 1)
        for own, at in _slices(part, range(count)) if len(teams) > 1 else ():
            if team[at] == self._rank:
                self._between_hosts(level + 1, [other[at] for other in teams], own)

    def _in_team(self, level: int, team: Sequence[int], part: range, owners: Sequence[int], *, is_top: bool) -> None:
        """The team reduces these bytes onto the owners, who later share out the results."""
        rank, divisor = self._rank, self._divisor if is_top else 1
        others = [member for member in team if member != rank]
        up, down = self.stages[_UP, level], self.stages[_DOWN, -level]
        if is_top and len(team) == 2:  # an exchange moves as many bytes, in one hop
            up.append((others[0], [rank], part, 1))
            self.stages[_TOP, 0].append((rank, team, part, divisor))
            return
        slices = _slices(part, owners) if others else ()
        up += self._reduce_onto(slices, team, divisor)
        down += [(other, [rank], piece, 1) for piece, owner in slices if owner == rank for other in others]
        down += [(rank, [owner], piece, 1) for piece, owner in slices if owner != rank]

    def _reduce_onto(self, slices: _Slices, team: Sequence[int], divisor: int) -> list[_Step]:
        sends: list[_Step] = [(owner, [self._rank], piece, 1) for piece, owner in slices if owner != self._rank]
        return [*sends, *((owner, team, piece, divisor) for piece, owner in slices if owner == self._rank)]


def _place(holder: int, rank: int, offset: int) -> Place:
    return buffer(0, offset) if holder == rank else peer(holder)


def _slices(part: range, owners: Sequence[int]) -> _Slices:
    """Nearly equal ones, of whole cache lines, and so of whole elements. Empty ones are left out."""
    cuts = [part.start + len(part) // 64 * index // len(owners) * 64 for index in range(len(owners) + 1)]
    return [(range(*ends), o) for ends, o in zip(itertools.pairwise(cuts), owners, strict=True) if ends[0] < ends[1]]


@functools.lru_cache(64)
def _slices_of_host(whole: range, domain_sizes: tuple[int, ...]) -> _Slices:
    """Who owns which bytes once a host has reduced them. The owners are counted from the host's first position."""
    overlaps = _overlaps([_slices(whole, domain) for domain in branches_of(domain_sizes)])
    return [piece for part, owners in overlaps for piece in _slices(part, owners)]


def _overlaps(slicings: Sequence[_Slices]) -> Iterator[tuple[range, list[int]]]:
    """Cuts the bytes wherever any slicing does, and gives each part's owner in every slicing."""
    ends = [[piece.stop for piece, _ in slices] for slices in slicings]
    for start, stop in itertools.pairwise(sorted({0, *itertools.chain(*ends)})):
        yield range(start, stop), [s[bisect.bisect_right(e, start)][1] for s, e in zip(slicings, ends, strict=True)]
