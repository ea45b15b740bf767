"""Where a group's ranks are, and the sizes that follow from it.

The ranks form a hierarchy. A **domain** is the ranks of one host that run on one NUMA node (a socket, as a rule). Above
the domains come the hosts, and above those, level by level, sets of up to eight. A rank's **position** is its index in
`Topology.order`, in which each part of the hierarchy is a range: a **branch**. A **team** is the branches that together
make one branch of the next level. They exchange data directly.
"""

import bisect
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from shoal._core.engine import SHARED_CHUNK_BYTES

Team = Sequence[range]
_Member = TypeVar("_Member")

SMALL_BYTES = 128 << 10  # the most that a rank may send before it knows that the others have entered the collective
TREE_FAN = 4  # the size of a team in a host's tree. A rank handles a message in about half the time that one travels.
_TEAM_HOSTS = 8
PASS_BYTES = 4 << 20
_MIN_CHUNK_BYTES = 4 << 10
_TCP_CHUNK_BYTES = 512 << 10  # each costs system calls, and need not fit a slot
_FEW_RANKS = 16  # up to here, links have the slots for more lanes


@dataclass(frozen=True)
class Topology:
    hosts: tuple[tuple[int, ...], ...]  # the ranks that share memory, host by host
    numa_nodes: tuple[int | None, ...] = ()  # by rank, if any is known. A host's unknown ones are one domain.
    crowded: frozenset[int] = frozenset()  # the ranks of the hosts that lack a core for each

    @classmethod
    def of(
        cls, host_of_rank: Iterable[Hashable], numa_nodes: Iterable[int | None] = (), crowded: Iterable[int] = ()
    ) -> "Topology":
        return cls(grouped(enumerate(host_of_rank)), tuple(numa_nodes), frozenset(crowded))

    @cached_property
    def size(self) -> int:
        return sum(map(len, self.hosts))

    @cached_property
    def domains(self) -> list[tuple[tuple[int, ...], ...]]:
        """Host by host, the ranks of each domain."""
        nodes = self.numa_nodes
        return [grouped((rank, nodes[rank]) for rank in host) if nodes else (host,) for host in self.hosts]

    @cached_property
    def without_domains(self) -> "Topology":
        return replace(self, numa_nodes=())

    @cached_property
    def order(self) -> list[int]:
        return [rank for host in self.domains for domain in host for rank in domain]

    @cached_property
    def positions(self) -> dict[int, int]:
        return {rank: position for position, rank in enumerate(self.order)}

    @cached_property
    def host_branches(self) -> Team:
        return branches_of(map(len, self.hosts))

    @cached_property
    def largest_host(self) -> int:
        return max(map(len, self.hosts))

    @property
    def lanes(self) -> int:
        """A rank that shares its core moves more in each of its turns. A network has more latency to hide."""
        return 4 if self._takes_turns or 1 < len(self.hosts) < self.size else 2

    @property
    def _takes_turns(self) -> bool:
        return bool(self.crowded) and 2 < self.largest_host <= _FEW_RANKS

    def chunk_bytes(self, chunks_per_pass: int) -> int:
        """Chunks are small enough to stay in cache, and a pass small enough to hold in memory."""
        if self.largest_host == 1:
            most = _TCP_CHUNK_BYTES
        else:  # with many ranks on a host, a pass has many chunks
            most = SHARED_CHUNK_BYTES // (1 if self.largest_host <= 4 or self._takes_turns else 2)
        return max(_MIN_CHUNK_BYTES, min(most, PASS_BYTES // chunks_per_pass // 64 * 64))

    def host_index(self, rank: int) -> int:
        return branch_index(self.host_branches, self.positions[rank])

    def is_star(self, host: Sequence[int]) -> bool:
        """Whether a host's ranks are one team in a tree. A crowded host's are, which takes the fewest task switches."""
        return len(host) <= TREE_FAN or host[0] in self.crowded

    def teams(self, rank: int, *, tree: bool = False) -> list[Team]:
        """The teams that hold this rank, from the lowest up. In a `tree`, those within a host are small."""
        position, index = self.positions[rank], self.host_index(rank)
        host = self.host_branches[index]
        star = tree and self.is_star(self.hosts[index])
        domains = [host] if star else branches_of(map(len, self.domains[index]), host.start)
        ranks = [range(at, at + 1) for at in domains[branch_index(domains, position)]]
        fan = TREE_FAN if tree and not star else len(host)
        levels = (ranks, fan), (domains, fan), (self.host_branches, _TEAM_HOSTS)
        return [team for branches, most in levels for team in _climb(branches, position, most)]


def branch_index(team: Team, position: int) -> int:
    return bisect.bisect_right(team, position, key=lambda branch: branch.start) - 1


def form_teams(members: Sequence[_Member], most: int = _TEAM_HOSTS) -> list[Sequence[_Member]]:
    """Splits them into teams of nearly equal size."""
    count = -(-len(members) // most)
    return [members[len(members) * team // count : len(members) * (team + 1) // count] for team in range(count)]


def _climb(branches: Team, position: int, most: int) -> Iterator[Team]:
    while len(branches) > 1:
        teams = form_teams(branches, most)
        branches = [range(team[0].start, team[-1].stop) for team in teams]
        yield teams[branch_index(branches, position)]


def branches_of(sizes: Iterable[int], start: int = 0) -> Team:
    """Consecutive ones, of these sizes."""
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes, initial=start))))


def grouped(keyed_ranks: Iterable[tuple[int, Hashable]]) -> tuple[tuple[int, ...], ...]:
    groups: dict[Hashable, list[int]] = {}
    for rank, key in keyed_ranks:
        groups.setdefault(key, []).append(rank)
    return tuple(map(tuple, groups.values()))
