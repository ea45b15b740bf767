"""Where a group's ranks are, and the sizes that follow from it.

A team is a set of ranks that all exchange data directly: the ranks of one host or, at each level above that, up to
eight ranks of different hosts. Its delegates are the members that take part in the next level: its first ones, as
many as the smallest team has members.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from shoal._core.engine import SHARED_CHUNK_BYTES

Teams = Sequence[Sequence[int]]

SMALL_BYTES = 128 << 10  # the most that a rank may send before it knows that the others have entered the collective
_TEAM_HOSTS = 8
PASS_BYTES = 4 << 20
_MIN_CHUNK_BYTES = 4 << 10


@dataclass(frozen=True)
class Topology:
    """`hosts` lists the ranks that share memory, host by host."""

    hosts: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, host_of_rank: Iterable[Hashable]) -> "Topology":
        hosts: dict[Hashable, list[int]] = {}
        for rank, host in enumerate(host_of_rank):
            hosts.setdefault(host, []).append(rank)
        return cls(tuple(map(tuple, hosts.values())))

    @cached_property
    def size(self) -> int:
        return sum(map(len, self.hosts))

    @property
    def lanes(self) -> int:
        """A network has more latency to hide than shared memory."""
        return 2 if len(self.hosts) == 1 else 4

    def chunk_bytes(self, chunks_per_pass: int) -> int:
        """Chunks are small enough to stay in cache, and a pass small enough to hold in memory."""
        per_host = max(map(len, self.hosts))
        # Over TCP alone a chunk need not fit a shared-memory slot. With many ranks on a host, a pass has many chunks.
        most = SHARED_CHUNK_BYTES * (4 if per_host == 1 else 2 if per_host <= 4 else 1) // 2
        return max(_MIN_CHUNK_BYTES, min(most, PASS_BYTES // chunks_per_pass // 64 * 64))


def team_of(teams: Teams, rank: int) -> Sequence[int]:
    return next(team for team in teams if rank in team)


def form_teams(ranks: Sequence[int]) -> Teams:
    """Splits ranks that are on different hosts into teams of nearly equal size."""
    count = -(-len(ranks) // _TEAM_HOSTS)
    return [ranks[len(ranks) * team // count : len(ranks) * (team + 1) // count] for team in range(count)]
