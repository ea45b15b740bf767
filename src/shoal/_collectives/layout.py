"""A group's topology, from what its members told each other at the join. So every member derives the same one."""

from collections.abc import Sequence

from shoal._collectives.topology import Topology, grouped
from shoal._mesh.peer import PeerInfo


def topology_of(members: Sequence[PeerInfo]) -> Topology:
    machines = grouped(enumerate(member.machine for member in members))
    return Topology.of(
        (member.host if member.shares_memory else member.id for member in members),
        (member.numa_node for member in members),
        (rank for ranks in machines if _are_crowded([members[rank] for rank in ranks]) for rank in ranks),
    )


def _are_crowded(members: Sequence[PeerInfo]) -> bool:
    """Whether the processes of one machine cannot each have a CPU. Those with the least choice take theirs first."""
    taken = 0
    for member in sorted(members, key=lambda member: member.cpus.bit_count()):
        free = member.cpus & ~taken
        if not free or (member.cpu_quota or len(members)) < len(members):
            return True
        taken |= free & -free
    return False
