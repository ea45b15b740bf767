"""all_reduce and barrier. Buffer 0 is reduced in place.

The algorithm is hierarchical (topology.py defines teams and delegates): a reduce-scatter onto each team's
delegates, an all_reduce of each slice between the teams, and an all-gather within the team. Small data is not
sliced, which saves messages. Sources are reduced in rank order, by one rank or identically by all, so every rank
gets the same bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal._collectives.plan import Builder, Place, Plan, buffer, peer
from shoal._collectives.topology import PASS_BYTES, SMALL_BYTES, Teams, Topology, form_teams, team_of

_EXCHANGING_RANKS = 4  # in a team up to this size, each rank reduces the whole of a small tensor itself


def all_reduce(topology: Topology, rank: int, nbytes: int, divisor: int = 1) -> Plan:
    widest = max(len(topology.hosts), *map(len, topology.hosts))
    if nbytes * max(1, widest - 1) <= SMALL_BYTES:
        builder, width = Builder(), max(nbytes, 1)
        _Reduction(builder, rank, nbytes, width, divisor, sliced=False).add(topology.hosts, 0, width)
        return builder.plan(width)

    builder = open_with_barrier(topology, rank)
    chunk = topology.chunk_bytes(1)
    # A pass needs every rank, so none can run ahead, and there is nothing to pace.
    most = min(chunk * (1 if topology.size == 2 else topology.size), PASS_BYTES)
    stride = _share(nbytes, -(-nbytes // most))
    _Reduction(builder, rank, nbytes, chunk, divisor, sliced=True).add(topology.hosts, 0, stride)
    # Two ranks on one host swap shared-memory slots in lockstep. A second lane would only evict them from the cache.
    return builder.plan(stride, 1 if (topology.size, len(topology.hosts)) == (2, 1) else topology.lanes)


def barrier(topology: Topology, rank: int) -> Plan:
    builder = Builder()
    add_barrier(builder, topology, rank)
    return builder.plan(1)


def open_with_barrier(topology: Topology, rank: int) -> Builder:
    """A plan whose data moves only when all ranks have entered it with the same signature."""
    builder = Builder()
    add_barrier(builder, topology, rank)
    builder.end_opening()
    return builder


def add_barrier(builder: Builder, topology: Topology, rank: int) -> None:
    builder.next_stage()
    _Reduction(builder, rank, 0, 0, 1, sliced=False).add(topology.hosts, 0, 0)


@dataclass
class _Reduction:
    builder: Builder
    rank: int
    nbytes: int
    chunk: int
    divisor: int
    sliced: bool

    def add(self, teams: Teams, start: int, width: int) -> None:
        """Reduces bytes [start, start + width) of each stride over all members of the teams."""
        team = team_of(teams, self.rank)
        others = [member for member in team if member != self.rank]
        divisor = self.divisor if len(teams) == 1 else 1
        if len(teams) == 1 and len(team) <= (2 if self.sliced else _EXCHANGING_RANKS):
            self._send(others, start, width)
            self.builder.next_stage()
            self._combine(team, start, width, divisor)
            self.builder.next_stage()
            return

        delegates = min(map(len, teams)) if self.sliced else 1
        share = _share(width, delegates) if self.sliced else width
        slices = {
            delegate: (start + index * share, max(0, min(share, width - index * share)))
            for index, delegate in enumerate(team[:delegates])
        }
        own = slices.pop(self.rank, None)
        for delegate, theirs in slices.items():
            self._send([delegate], *theirs)
        if own:
            self._combine(team, *own, divisor)
        self.builder.next_stage()
        if own and len(teams) > 1:
            self.add(form_teams([other[team.index(self.rank)] for other in teams]), *own)
        if own:
            self._send(others, *own)
        for delegate, theirs in slices.items():
            self._combine([delegate], *theirs, 1)
        self.builder.next_stage()

    def _send(self, ranks: Sequence[int], start: int, width: int) -> None:
        for place, nbytes, piece in self._pieces(start, width):
            for rank in ranks:
                self.builder.step(peer(rank), [place], nbytes, piece)

    def _combine(self, ranks: Sequence[int], start: int, width: int, divisor: int) -> None:
        if list(ranks) != [self.rank]:
            for place, nbytes, piece in self._pieces(start, width):
                sources = [place if rank == self.rank else peer(rank) for rank in ranks]
                self.builder.step(place, sources, nbytes, piece, divisor)

    def _pieces(self, start: int, width: int) -> list[tuple[Place, int, int]]:
        """Splits a slice into (place, nbytes, width) for steps that each fit a chunk. An empty slice is a token."""
        if width == 0:
            return [(buffer(0), 0, 0)]
        offsets = range(start, start + width, self.chunk)
        return [(buffer(0, at), max(0, self.nbytes - at), min(self.chunk, start + width - at)) for at in offsets]


def _share(nbytes: int, parts: int) -> int:
    """The size of one part, rounded up to whole cache lines, and so to whole elements."""
    return -(-nbytes // (64 * parts)) * 64
