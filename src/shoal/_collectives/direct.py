"""Collectives in which each block has one sender and one receiver, and goes straight there.

A rank uses each chunk as it arrives and holds none, so these plans need no opening.
"""

from collections.abc import Sequence

from shoal._collectives.plan import Builder, Plan, buffer, peer
from shoal._collectives.topology import SMALL_BYTES, Topology
from shoal._collectives.tree import add_barrier


def gather(topology: Topology, rank: int, nbytes: int, root: int) -> Plan:
    """Buffer 0 is the input. On the root, buffer 1 + r is the output for rank r."""
    builder, chunk = Builder(), topology.chunk_bytes(topology.size)
    if rank == root:
        for other in range(topology.size):
            builder.step(buffer(1 + other), [buffer(0) if other == root else peer(other)], nbytes, chunk)
    else:
        builder.step(peer(root), [buffer(0)], nbytes, chunk)
    builder.next_stage()
    _add_tokens(builder, topology, rank, root, outward=True)
    return builder.plan(chunk, topology.lanes, paced=nbytes > min(chunk, SMALL_BYTES // topology.size))


def scatter(topology: Topology, rank: int, nbytes: int, root: int) -> Plan:
    """Buffer 0 is the output. On the root, buffer 1 + r is the input for rank r."""
    builder, chunk = Builder(), topology.chunk_bytes(1)
    _add_tokens(builder, topology, rank, root, outward=False)
    builder.next_stage()
    if rank == root:
        for other in _rotated_ranks(topology, rank):
            builder.step(buffer(0) if other == root else peer(other), [buffer(1 + other)], nbytes, chunk)
    else:
        builder.step(buffer(0), [peer(root)], nbytes, chunk)
    return builder.plan(chunk, topology.lanes * (1 if len(topology.hosts) == 1 else 2), paced=nbytes > chunk)


def all_to_all(topology: Topology, rank: int, sent: Sequence[int], received: Sequence[int]) -> Plan:
    """Buffer r is the input for rank r, and buffer size + r the output from it.

    No rank knows all the sizes, so they cannot be in the signature. Pacing makes both ends of each pair
    compare them, and a barrier then keeps the other ranks from returning before all pairs have.
    """
    builder, chunk, size = Builder(), topology.chunk_bytes(topology.size), topology.size
    for other in _rotated_ranks(topology, rank):
        builder.step(buffer(size + rank) if other == rank else peer(other), [buffer(other)], sent[other], chunk)
    for other in _rotated_ranks(topology, rank)[:-1]:
        builder.step(buffer(size + other), [peer(other)], received[other], chunk)
    add_barrier(builder, topology, rank)
    return builder.plan(chunk, topology.lanes, paced=True)


def _add_tokens(builder: Builder, topology: Topology, rank: int, root: int, *, outward: bool) -> None:
    """A token between the root and each other rank, which it has a link to anyway."""
    for other in _rotated_ranks(topology, rank)[:-1] if rank == root else [root]:
        target, source = (peer(other), buffer(0)) if outward == (rank == root) else (buffer(0), peer(other))
        builder.step(target, [source], 0, 0)


def _rotated_ranks(topology: Topology, rank: int) -> list[int]:
    """All ranks, ending with this one, so that the ranks do not all send to the same peer first."""
    return [(rank + 1 + turn) % topology.size for turn in range(topology.size)]
