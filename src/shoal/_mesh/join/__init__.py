"""How processes find each other through a store.

Rank 0 puts an invitation in the store, and the others bring their cards straight to it. So the store sees
a few calls for each rank, and what an earlier job left in it misleads nobody: its rank 0 does not answer.
"""

import resource
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shoal import _errors
from shoal._mesh.connection import explain_failure
from shoal._mesh.join.attempt import LAST_WORD_S, Attempt, pauses, service_of
from shoal._mesh.join.guest import Guest
from shoal._mesh.join.leader import lead
from shoal._mesh.node import Node
from shoal._mesh.peer import Card, Peer

_FULLY_LINKED_RANKS = 16


@dataclass
class Roster:
    node: Node
    token: int  # random, and the same on all members
    peers: list[Peer]  # by rank
    infos: list[Any]

    def close(self) -> None:
        """Frees the ranks for other processes to claim."""
        self.node.listener.services.pop(service_of(self.token), None)


def join(
    node: Node,
    store: Any,
    name: str,
    rank: int,
    size: int,
    timeout_s: float,
    info: Any = None,
    global_ranks: Sequence[int] | None = None,
) -> Roster:
    """Waits until `size` processes have joined under this name, and links this one to its neighbours."""
    if not 0 <= rank < size:
        raise ValueError(f"the rank is {rank}, but a world of {size} has the ranks 0 to {size - 1}")
    _allow_descriptors(4 * size + 512)
    names = list(global_ranks or range(size))
    attempt = Attempt(node, store, f"shoal/join/{name}", names, rank, timeout_s, info)
    node.reporters["join"] = attempt.report
    try:
        if rank != 0 or "retry" in (answer := lead(attempt)):
            answer = Guest(attempt).attend()
    finally:
        node.reporters.pop("join", None)
    if "error" in answer:
        raise _errors.Fault(answer["error"], answer["ranks"], answer["text"]).error()
    peers = [node.meet(Card.from_json(card), attempt.secret) for card in answer["cards"]]
    for peer, global_rank in zip(peers, names, strict=True):
        if global_ranks or peer.rank is None:  # RPC may number the same processes in another way
            peer.rank = global_rank
    node.note_crowding()
    deadline = max(attempt.deadline, time.monotonic() + LAST_WORD_S)
    _link(node, [peers[other] for other in neighbours(rank, size)], deadline)
    return Roster(node, attempt.token, peers, answer["infos"])


def neighbours(rank: int, size: int) -> list[int]:
    """The ranks that link at the start, to watch each other and pass news on. Others link on first use."""
    if size <= _FULLY_LINKED_RANKS:
        return [other for other in range(size) if other != rank]
    distances = [1 << power for power in range((size - 1).bit_length())]
    return sorted({(rank + sign * distance) % size for distance in distances for sign in (1, -1)})


def _link(node: Node, peers: list[Peer], deadline: float) -> None:
    for peer in peers:
        node.connect(peer)
    pauses_s = pauses(0.001)
    while unlinked := [peer for peer in peers if peer.link != "up"]:
        lost = [peer for peer in node.liveness.departed if peer in unlinked]
        if lost or time.monotonic() > deadline:
            peer = (lost or unlinked)[0]
            trouble = peer.trouble or explain_failure(node.card, peer.card, "no answer")
            problem = peer.departure.describe() if peer.departure else f"cannot be reached: {trouble}"
            kind = _errors.PeerLost if lost else _errors.Timeout
            raise kind(f"{peer.name} {problem}.", [peer.rank or 0])
        time.sleep(next(pauses_s))


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
