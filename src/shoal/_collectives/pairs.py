"""Collectives of two ranks. Each hears from all others in one exchange, so small data needs no barrier before it.

Arguments and buffers are as in the general algorithms, and a sum of two is always rounded once. all_reduce and barrier
have no special form.
"""

from collections.abc import Sequence
from typing import NamedTuple

from shoal._collectives.plan import Builder, Place, Plan, buffer, peer
from shoal._collectives.topology import SMALL_BYTES, Topology


class _Move(NamedTuple):
    target: Place
    sources: Sequence[Place]
    nbytes: int
    divisor: int = 1


def broadcast(topology: Topology, rank: int, nbytes: int, root: int) -> Plan:
    move = _Move(peer(1 - rank), [buffer(0)], nbytes) if rank == root else _Move(buffer(0), [peer(root)], nbytes)
    return _plan(topology, rank, [move])


def reduce(topology: Topology, rank: int, nbytes: int, root: int, divisor: int, rounds_once: bool) -> Plan:
    if rank != root:
        return _plan(topology, rank, [_Move(peer(root), [buffer(0)], nbytes)])
    return _plan(topology, rank, [_Move(buffer(0), _in_rank_order(rank, buffer(0)), nbytes, divisor)])


def gather(topology: Topology, rank: int, nbytes: int, root: int) -> Plan:
    if rank != root:
        return _plan(topology, rank, [_Move(peer(root), [buffer(0)], nbytes)])
    own, other = _Move(buffer(1 + rank), [buffer(0)], nbytes), _Move(buffer(2 - rank), [peer(1 - rank)], nbytes)
    return _plan(topology, rank, [own, other])


def scatter(topology: Topology, rank: int, nbytes: int, root: int) -> Plan:
    if rank != root:
        return _plan(topology, rank, [_Move(buffer(0), [peer(root)], nbytes)])
    other, own = _Move(peer(1 - rank), [buffer(2 - rank)], nbytes), _Move(buffer(0), [buffer(1 + rank)], nbytes)
    return _plan(topology, rank, [other, own])


def all_gather(topology: Topology, rank: int, sizes: Sequence[int]) -> Plan:
    other = 1 - rank
    send, own = _Move(peer(other), [buffer(0)], sizes[rank]), _Move(buffer(1 + rank), [buffer(0)], sizes[rank])
    return _plan(topology, rank, [send, own, _Move(buffer(1 + other), [peer(other)], sizes[other])])


def reduce_scatter(topology: Topology, rank: int, sizes: Sequence[int], divisor: int, rounds_once: bool) -> Plan:
    send = _Move(peer(1 - rank), [buffer(2 - rank)], sizes[1 - rank])
    return _plan(topology, rank, [send, _Move(buffer(0), _in_rank_order(rank, buffer(1 + rank)), sizes[rank], divisor)])


def all_to_all(topology: Topology, rank: int, sent: Sequence[int], received: Sequence[int]) -> Plan:
    other = 1 - rank
    send, own = _Move(peer(other), [buffer(other)], sent[other]), _Move(buffer(2 + rank), [buffer(rank)], sent[rank])
    receive = _Move(buffer(2 + other), [peer(other)], received[other])
    return _plan(topology, rank, [send, own, receive], sizes=(received[other], sent[other]))


def _in_rank_order(rank: int, own: Place) -> list[Place]:
    return [own if member == rank else peer(member) for member in range(2)]


def _plan(topology: Topology, rank: int, moves: Sequence[_Move], sizes: tuple[int, int] | None = None) -> Plan:
    """Runs the moves in one stage. `sizes` are the bytes received and sent, where the signature lacks them.

    A rank that sends no data sends a token. With `sizes` both do, and each token names what its sender expects.
    """
    builder, other = Builder(), peer(1 - rank)
    sent = [move.nbytes for move in moves if move.target == other]
    received = [move.nbytes for move in moves if other in move.sources]
    large = max(sent + received) > SMALL_BYTES
    if large or sizes or not sent:
        builder.step(other, [buffer(0)], sizes[0] if sizes else 0, 0)
    if large or sizes or not received:
        builder.step(buffer(0), [other], sizes[1] if sizes else 0, 0)
    if large:
        builder.end_opening()
    chunk = topology.chunk_bytes(1) if large else SMALL_BYTES
    for target, sources, nbytes, divisor in moves:
        builder.step(target, sources, nbytes, chunk, divisor)
    # In an even exchange neither rank can run ahead, so there is nothing to pace.
    return builder.plan(chunk, topology.lanes, paced=large and sent != received)
