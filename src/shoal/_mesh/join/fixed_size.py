"""Joins a job whose size is known."""

import resource
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shoal import _errors
from shoal._mesh.connection import explain_failure
from shoal._mesh.join.attempt import GRACE_S, Attempt, pauses
from shoal._mesh.join.follower import Follower
from shoal._mesh.join.leader import lead
from shoal._mesh.join.messages import Claim, Joined, Refused, Retry
from shoal._mesh.join.neighbours import neighbours
from shoal._mesh.node import Node
from shoal._mesh.peer import Peer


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
    _allow_descriptors(4 * size + 512)
    numbers = list(global_ranks or range(size))
    attempt = Attempt(node, store, f"shoal/join/{name}", numbers, rank, timeout_s, payload)
    node.join_progress = attempt.progress
    try:
        if rank != 0 or isinstance(answer := lead(attempt), Retry):
            answer = Follower(attempt).follow()
    finally:
        node.join_progress = None
    if isinstance(answer, Refused):
        raise answer.fault.error()
    assert isinstance(answer, Joined)
    peers = [node.peers.add(info, attempt.secret) for info in answer.peers]
    for peer, global_rank in zip(peers, numbers, strict=True):
        if global_ranks or peer.rank is None:  # RPC may number the same processes in another way
            peer.rank = global_rank
    node.update_crowding()
    deadline = max(attempt.deadline, time.monotonic() + GRACE_S)
    _link(node, [peers[other] for other in neighbours(rank, size)], deadline)
    return Roster(node, attempt.token, peers, answer.payloads)


def _link(node: Node, peers: list[Peer], deadline: float) -> None:
    for peer in peers:
        node.connect(peer)
    pauses_s = pauses(0.001)
    while unlinked := [peer for peer in peers if peer.link != "up"]:
        lost = [peer for peer in node.liveness.departed if peer in unlinked]
        if lost or time.monotonic() > deadline:
            peer = (lost or unlinked)[0]
            trouble = peer.dial_error or explain_failure(node.me.info, peer.info, "no answer")
            problem = peer.departure.describe() if peer.departure else f"cannot be reached: {trouble}"
            kind = _errors.PeerLost if lost else _errors.Timeout
            raise kind(f"{peer.name} {problem}.", [peer.rank or 0])
        time.sleep(next(pauses_s))


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
