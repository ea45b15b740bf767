"""Barriers, and collectives of small data: one trip up a tree, and one down.

The first rank of a branch leads it (topology.py defines branches and teams). A leader hears from its children, tells
its parent, and passes the answer down. The leaders of a small top team tell each other, which saves a hop. All these
calls use one tree, whatever their root, and so the same few links. A message that need not carry data is a token.
"""

import itertools
from collections.abc import Sequence

from shoal._collectives.plan import Builder, Place, Plan, buffer, peer, scratch
from shoal._collectives.topology import SMALL_BYTES, TREE_FAN, Topology

_RELAYED_BYTES = SMALL_BYTES // 8  # up to this size, a copy at each hop costs less than the messages that it saves
_PACKED_BLOCK_BYTES = 128  # the same for a rank's block, where all blocks travel together


def suits_reduction(topology: Topology, nbytes: int, rounds_once: bool) -> bool:
    """Whether the data is small, given about how many copies of it one leader receives."""
    hosts = (len(host) if rounds_once or topology.is_star(host) else min(len(host), 8) for host in topology.hosts)
    return nbytes * max(1, min(len(topology.hosts), 16) - 1, max(hosts) - 1) <= SMALL_BYTES


def suits_broadcast(topology: Topology, nbytes: int) -> bool:
    is_flat = len(topology.hosts) == 1 and topology.is_star(topology.hosts[0])
    return nbytes <= (SMALL_BYTES if is_flat else _RELAYED_BYTES)


def suits_blocks(topology: Topology, sizes: Sequence[int]) -> bool:
    """Whether one message for all blocks is better than one for each. The ranks of a star send theirs directly."""
    is_small = sum(sizes) <= min(_PACKED_BLOCK_BYTES * topology.size, _RELAYED_BYTES)
    return is_small and not all(map(topology.is_star, topology.hosts))


def add_barrier(builder: Builder, topology: Topology, rank: int) -> None:
    builder.next_stage()
    _Member(builder, topology, rank).reduce(buffer(0), 0)


def reduce(topology: Topology, rank: int, nbytes: int, root: int | None, divisor: int, rounds_once: bool) -> Plan:
    """Buffer 0 is the input, and on the root the output too. With no root, every rank gets the result."""
    builder = Builder()
    _Member(builder, topology, rank).reduce(buffer(0), nbytes, root, divisor, rounds_once)
    return builder.plan(SMALL_BYTES)


def broadcast(topology: Topology, rank: int, nbytes: int, root: int) -> Plan:
    builder = Builder()
    _Member(builder, topology, rank).broadcast(nbytes, root)
    return builder.plan(SMALL_BYTES)


def all_gather(topology: Topology, rank: int, sizes: Sequence[int]) -> Plan:
    builder, offsets = Builder(), list(itertools.accumulate((sizes[other] for other in topology.order), initial=0))
    _Member(builder, topology, rank).all_gather(offsets)
    for other, offset in zip(topology.order, offsets, strict=False):
        builder.step(buffer(1 + other), [scratch(offset)], sizes[other], sizes[other])
    return builder.plan(SMALL_BYTES)


def reduce_scatter(topology: Topology, rank: int, sizes: Sequence[int], divisor: int, rounds_once: bool) -> Plan:
    """An all_reduce of all blocks side by side, from which each rank takes its own."""
    builder, offsets = Builder(), list(itertools.accumulate(sizes, initial=0))
    for other, nbytes in enumerate(sizes):
        builder.step(scratch(offsets[other]), [buffer(1 + other)], nbytes, nbytes)
    builder.next_stage()
    _Member(builder, topology, rank).reduce(scratch(0), offsets[-1], None, divisor, rounds_once)
    builder.step(buffer(0), [scratch(offsets[rank])], sizes[rank], sizes[rank])
    return builder.plan(SMALL_BYTES)


class _Member:
    """Adds the steps of one rank of the tree. A branch stands for its leader, and a message of no bytes is a token."""

    def __init__(self, builder: Builder, topology: Topology, rank: int) -> None:
        self._builder, self._topology, self._rank = builder, topology, rank
        position = topology.positions[rank]
        self._own = range(position, position + 1)  # the largest branch that it leads
        self._children: list[range] = []
        self._top: Sequence[range] = ()  # the top team, if that has no leader, and this rank leads a branch of it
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

    def broadcast(self, nbytes: int, root: int) -> None:
        """The data climbs from the root, and descends everywhere else."""
        source, data = self._topology.positions[root], buffer(0)
        for child in self._children:
            self._receive(data, child, nbytes if source in child else 0)
        self._builder.next_stage()
        for other in self._above:
            self._send(other, data, nbytes if source in self._own else 0)
        for other in self._above:
            has_data = source in other if self._top else source not in self._own
            self._receive(data, other, nbytes if has_data else 0)
        self._descend(data, [0 if source in child else nbytes for child in self._children])

    def all_gather(self, offsets: Sequence[int]) -> None:
        """Leaves each rank's buffer 0 in scratch, at the offset for its position."""
        if not self._collect(buffer(0), range(self._topology.size), offsets):
            self._receive(scratch(0), self._above[0], offsets[-1])
        self._descend(scratch(0), [offsets[-1]] * len(self._children))

    def reduce(
        self, given: Place, nbytes: int, root: int | None = None, divisor: int = 1, rounds_once: bool = False
    ) -> None:
        """Partial results climb. The result descends toward the root, or to all, and replaces what they gave."""

        def wanted(branch: range) -> int:
            return nbytes if root is None or topology.positions[root] in branch else 0

        topology, index = self._topology, self._topology.host_index(self._rank)
        result = given if root in (None, self._rank) else scratch(0)
        operands, children, above = [given], self._children, self._above
        if rounds_once and not topology.is_star(topology.hosts[index]):  # a host's inputs climb unreduced
            host = topology.host_branches[index]
            offsets = [(1 + at) * nbytes for at in range(len(host) + 1)]  # past `given`, which may be in scratch
            operands = list(map(scratch, offsets[:-1])) if self._collect(given, host, offsets) else []
            children = [child for child in children if child.start not in host]
            above = [other for other in above if other.start not in host or not operands]

        operands += map(self._leader, children)
        partial = result if len(operands) > 1 else given
        if len(operands) > 1:
            self._builder.step(result, operands, nbytes, nbytes, 1 if above else divisor)
            self._builder.next_stage()
        for other in above if operands else ():
            self._send(other, partial, wanted(other) if self._top else nbytes)
        self._builder.next_stage()
        if above and self._top and wanted(self._own):
            operands = [partial if branch == self._own else self._leader(branch) for branch in self._top]
            self._builder.step(result, operands, nbytes, nbytes, divisor)
        else:
            for other in above:
                self._receive(result, other, wanted(self._own))
        self._descend(result, list(map(wanted, self._children)))

    def _collect(self, given: Place, whole: range, offsets: Sequence[int]) -> bool:
        """Passes the inputs of a branch up, side by side in scratch. Returns whether they all arrive at this rank."""

        def span(branch: range) -> tuple[Place, int]:
            start, stop = (offsets[position - whole.start] for position in (branch.start, branch.stop))
            return scratch(start), stop - start

        place, nbytes = span(self._own[:1])
        self._builder.step(place, [given], nbytes, nbytes)
        children, above = ([b for b in branches if b.start in whole] for branches in (self._children, self._above))
        for child in children:
            place, nbytes = span(child)
            self._receive(place, child, nbytes)
        self._builder.next_stage()
        for other in above:
            self._send(other, *span(self._own))
        for other in above if self._top else ():
            place, nbytes = span(other)
            self._receive(place, other, nbytes)
        self._builder.next_stage()
        return bool(self._top or not above)

    def _descend(self, source: Place, sizes: Sequence[int]) -> None:
        """One stage, so that the data is written once. The last child has the largest branch, and so goes first."""
        self._builder.next_stage()
        for child, nbytes in reversed(list(zip(self._children, sizes, strict=True))):
            self._send(child, source, nbytes)
        self._builder.next_stage()

    def _leader(self, branch: range) -> Place:
        return peer(self._topology.order[branch.start])

    def _send(self, branch: range, source: Place, nbytes: int) -> None:
        self._builder.step(self._leader(branch), [source], nbytes, nbytes)

    def _receive(self, target: Place, branch: range, nbytes: int) -> None:
        self._builder.step(target, [self._leader(branch)], nbytes, nbytes)
