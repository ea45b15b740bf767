"""Joins a job whose size is known."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shoal import _errors
from shoal._mesh import shortage
from shoal._mesh.connection import explain_failure
from shoal._mesh.join.attempt import GRACE_S, Attempt, pauses
from shoal._mesh.join.follower import Follower
from shoal._mesh.join.leader import lead
from shoal._mesh.join.messages import Claim, Joined, Refused, Retry
from shoal._mesh.join.neighbours import neighbours
from shoal._mesh.node import Node
from shoal._mesh.peer import Peer

_SLOW_LINKS_S = 1.0


@dataclass
class Roster:
    """The result of a join."""

    node: Node
    token: int  # random, and the same on all members
    peers: list[Peer]  # by rank
    payloads: list[Any]  # what each rank gave to `join`, as JSON would return it

    def close(self) -> None:
        """Frees the ranks for other processes to claim."""
        self.node.listener.stop_serving(Claim, self.token)


def join(
    node: Node,
    store: Any,
    name: str,
    rank: int,
    size: int,
    timeout_s: float,
    payload: Any = None,
    global_ranks: Sequence[int] | None = None,
) -> Roster:
    """Waits until `size` processes have joined under this name, and links this one to its neighbours."""
    if not 0 <= rank < size:
        raise ValueError(f"the rank is {rank}, but a world of {size} has the ranks 0 to {size - 1}")
    shortage.allow_descriptors(size)
    numbers = list(global_ranks or range(size))
    attempt = Attempt(node, store, name, numbers, rank, timeout_s, payload)
    joined = _meet(attempt)
    peers = [node.peers.add(info, attempt.secret) for info in joined.peers]
    for peer, global_rank in zip(peers, numbers, strict=True):
        if global_ranks or peer.rank is None:  # RPC may number the same processes in another way
            peer.rank = global_rank
    node.update_crowding()
    _link(attempt, [peers[other] for other in neighbours(rank, size)])
    return Roster(node, attempt.token, peers, joined.payloads)


def _meet(attempt: Attempt) -> Joined:
    attempt.node.join_progress = attempt.progress
    try:
        if attempt.rank != 0 or isinstance(answer := lead(attempt), Retry):
            answer = Follower(attempt).follow()
    finally:
        attempt.node.join_progress = None
    if isinstance(answer, Refused):
        raise answer.fault.error()
    assert isinstance(answer, Joined)
    return answer


def _link(attempt: Attempt, peers: list[Peer]) -> None:
    node, began = attempt.node, time.monotonic()
    deadline = max(attempt.deadline, began + GRACE_S)
    for peer in peers:
        node.connect(peer)
    pauses_s = pauses(0.001)
    while unlinked := [peer for peer in peers if peer.link != "up"]:
        lost = [(peer, peer.departure) for peer in node.liveness.departed if peer.departure and peer in unlinked]
        if lack := next((peer.forgone_for for peer in unlinked if peer.forgone_for), None):
            raise shortage.Shortage(lack)
        if (lost or time.monotonic() > began + _SLOW_LINKS_S) and (dropout := attempt.find_dropout()):
            raise dropout.fault.error()
        if lost:
            peer, departure = min(lost, key=lambda pair: pair[1].kind != "exhausted")
            if departure.cause:
                raise departure.cause.error()
            cure = f"\n{shortage.CURE}" if departure.kind == "exhausted" else "."
            raise _errors.PeerLost(f"{peer.name} {departure.describe()}{cure}", [peer.rank or 0])
        if time.monotonic() > deadline:
            peer = unlinked[0]
            trouble = peer.dial_error or explain_failure(node.me.info, peer.info, "no answer")
            raise _errors.Timeout(f"{peer.name} cannot be reached: {trouble}.", [peer.rank or 0])
        time.sleep(next(pauses_s))
