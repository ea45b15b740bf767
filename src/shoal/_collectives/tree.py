"""Barriers, and all_reduce, reduce and broadcast of small data: one trip up a tree, and one down.

The first rank of a branch leads it (topology.py defines branches and teams). A leader hears from its children, tells
its parent, and passes the answer down. The leaders of a small top team tell each other, which saves a hop. All these
calls use one tree, whatever their root, and so the same few links. A message that need not carry data is a token.
"""

from collections.abc import Sequence

from shoal._collectives.plan import Builder, Place, Plan, buffer, peer, scratch
from shoal._collectives.topology import SMALL_BYTES, TREE_FAN, Topology


def add_barrier(builder: Builder, topology: Topology, rank: int) -> None:
    builder.next_stage()
    _Member(builder, topology, rank, 0).reduce(None, 1, rounds_once=False)


def suits_reduction(topology: Topology, nbytes: int, rounds_once: bool) -> bool:
    """Whether the data is small, given how many copies of it one leader receives."""
    hosts = (len(host) if rounds_once or topology.is_star(host) else min(len(host), 8) for host in topology.hosts)
    return nbytes * max(1, min(len(topology.hosts), 16) - 1, max(hosts) - 1) <= SMALL_BYTES


def suits_broadcast(topology: Topology, nbytes: int) -> bool:
    """Whether copying the data at each hop costs less than a barrier ahead of it."""
    is_flat = len(topology.hosts) == 1 and topology.is_star(topology.hosts[0])
    return nbytes <= (SMALL_BYTES if is_flat else SMALL_BYTES // 8)


def reduce(topology: Topology, rank: int, nbytes: int, root: int | None, divisor: int, rounds_once: bool) -> Plan:
    """Buffer 0 is the input, and on the root the output too. With no root, every rank gets the result."""
    builder = Builder()
    _Member(builder, topology, rank, nbytes).reduce(root, divisor, rounds_once=rounds_once)
    return builder.plan(SMALL_BYTES)


def broadcast(topology: Topology, rank: int, nbytes: int, root: int) -> Plan:
    builder = Builder()
    _Member(builder, topology, rank, nbytes).broadcast(root)
    return builder.plan(SMALL_BYTES)


class _Member:
    """One rank's place in the tree. A branch stands for its leader."""

    def __init__(self, builder: Builder, topology: Topology, rank: int, nbytes: int) -> None:
        self._builder, self._topology, self._rank, self._nbytes = builder, topology, rank, nbytes
        position = topology.positions[rank]
        self._own = range(position, position + 1)  # the largest branch that it leads
        self._children: list[range] = []
        self._top: Sequence[range] = ()  # the top team, if it leads a branch of that, and the team has no leader
        self._above: list[range] = []  # its parent, or the rest of that team
        for team in topology.teams(rank, tree=True):
            whole = range(team[0].start, team[-1].stop)
            if len(whole) == topology.size and len(team) <= TREE_FAN:
                self._top, self._above = team, [branch for branch in team if branch != self._own]
            elif position != whole.start:
                self._above = [whole]
                break
            else:
                self._own = whole
                self._children += team[1:]

    def broadcast(self, root: int) -> None:
        """The data climbs from the root, and descends everywhere else."""
        source, data = self._topology.positions[root], buffer(0)
        for child in self._children:
            self._receive(data, child, source in child)
        self._builder.next_stage()
        for other in self._above:
            self._send(other, data, source in self._own)
        for other in self._above:
            self._receive(data, other, source in other if self._top else source not in self._own)
        self._builder.next_stage()
        for child in reversed(self._children):
            self._send(child, data, source not in child)
        self._builder.next_stage()

    def reduce(self, root: int | None, divisor: int, *, rounds_once: bool) -> None:
        """Partial results climb, and the result descends toward the ranks that want it."""

        def wants(branch: range) -> bool:
            return root is None or self._topology.positions[root] in branch

        result = buffer(0) if root in (None, self._rank) else scratch(0)
        host = self._topology.host_branches[self._topology.host_index(self._rank)]
        operands, children, above = [buffer(0)], self._children, self._above
        if rounds_once and not self._topology.is_star(self._topology.hosts[self._topology.host_index(self._rank)]):
            operands, children = self._collect_inputs(host), [child for child in children if child.start not in host]
            if self._top and len(self._topology.hosts) == 1:  # it has all inputs, and nothing more to tell
                above = []

        operands += map(self._leader, children) if operands else ()
        if len(operands) > 1:
            self._combine(result, operands, 1 if above else divisor)
        partial = result if len(operands) > 1 else buffer(0)
        for other in above if operands else ():
            self._send(other, partial, wants(other) or not self._top)
        self._builder.next_stage()
        if above and self._top and wants(self._own):
            self._combine(result, [partial if b == self._own else self._leader(b) for b in self._top], divisor)
        else:
            for other in above:
                self._receive(result, other, wants(self._own))
        self._builder.next_stage()
        for child in reversed(self._children):  # the largest branches have the farthest to go
            self._send(child, result, wants(child))
        self._builder.next_stage()

    def _collect_inputs(self, host: range) -> list[Place]:
        """Passes a host's inputs up side by side, unreduced. Returns them on the ranks where they all arrive."""

        def slot(position: int) -> Place:
            return scratch((position - host.start) * self._nbytes)

        self._builder.step(slot(self._own.start), [buffer(0)], self._nbytes, self._nbytes)
        for child in self._children:
            if child.start in host:
                self._receive(slot(child.start), child, len(child))
        self._builder.next_stage()
        neighbours = [other for other in self._above if other.start in host]
        for other in neighbours:
            self._send(other, slot(self._own.start), len(self._own))
        for other in neighbours if self._top else ():
            self._receive(slot(other.start), other, len(other))
        self._builder.next_stage()
        return [] if neighbours and not self._top else [slot(position) for position in host]

    def _leader(self, branch: range) -> Place:
        return peer(self._topology.order[branch.start])

    def _send(self, branch: range, source: Place, copies: int) -> None:
        """A message holds so many times the call's bytes. With none, it is a token."""
        self._builder.step(self._leader(branch), [source], copies * self._nbytes, copies * self._nbytes)

    def _receive(self, target: Place, branch: range, copies: int) -> None:
        self._builder.step(target, [self._leader(branch)], copies * self._nbytes, copies * self._nbytes)

    def _combine(self, target: Place, sources: Sequence[Place], divisor: int) -> None:
        self._builder.step(target, sources, self._nbytes, self._nbytes, divisor)
        self._builder.next_stage()
