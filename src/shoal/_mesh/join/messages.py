"""What rank 0 and the other ranks say to each other in a join, and the checks on it. There is no I/O here."""

from typing import Any

import msgspec

from shoal import _wording
from shoal._errors import Fault
from shoal._mesh.peer import PeerInfo
from shoal._net.records import Message


class Contact(msgspec.Struct):
    """How to reach a process, as it stands in a store."""

    peer: PeerInfo
    secret: str | None = None  # see secret.py; None if only its own host can reach it
    token: int = 0  # of the join that it leads


class Claim(msgspec.Struct):
    """A process's request to be a rank."""

    rank: int
    size: int
    version: str
    peer: PeerInfo
    payload: Any

    def global_rank(self, global_ranks: list[int]) -> int:
        return global_ranks[self.rank] if 0 <= self.rank < len(global_ranks) else self.rank


class Accepted(Message):
    """Rank 0 has the claim, and waits for the others."""


class Listen(Message):
    """Rank 0 asks for a TCP port, as not all ranks share memory."""

    on_network: bool  # or on loopback only
    secret: bytes | None
    lookalikes: list[str]  # the ids of the lower ranks that name the same host


class Listening(Message):
    peer: PeerInfo


class TimedOut(Message):
    """A rank's timeout has run out, so rank 0 should say who is missing."""

    waited_s: float


class Joined(Message):
    peers: list[PeerInfo]  # by rank
    payloads: list[Any]


class Refused(Message):
    fault: Fault


class Retry(Message):
    """The invitation is not this job's. Look for a newer one."""


Answer = Joined | Refused | Retry


def refusal(kind: str, ranks: list[int], text: str) -> Refused:
    return Refused(Fault(kind, ranks, text))


def ended_early(rank: int, peer: PeerInfo) -> Refused:
    text = f"rank {rank} ({peer.process}) ended while the others were joining. Read its output."
    return refusal("PeerLost", [rank], text)


def find_conflict(claims: list[Claim], global_ranks: list[int]) -> Refused | None:
    """The error for claims that cannot belong to one job."""
    for field, label, cure in (
        ("version", "shoal version", "Install the same version on every host."),
        ("size", "world size", "Give every rank the same world size."),
    ):
        sides: dict[Any, list[int]] = {}
        for claim in claims:
            sides.setdefault(getattr(claim, field), []).append(claim.global_rank(global_ranks))
        if len(sides) > 1:
            rows = _wording.table([(_wording.ranks(ranks), f"{label} {value}") for value, ranks in sides.items()])
            text = f"the ranks differ in {label}\n{rows}\n{cure}"
            return refusal("Mismatch", _wording.minority(list(sides.values())), text)
    holders: dict[int, list[str]] = {}
    for claim in claims:
        holders.setdefault(claim.global_rank(global_ranks), []).append(claim.peer.process)
    if twice := {rank: processes for rank, processes in holders.items() if len(processes) > 1}:
        rows = _wording.table([(f"rank {rank}", " and ".join(processes)) for rank, processes in twice.items()])
        text = f"several processes claim one rank\n{rows}\nGive each its own rank, and each job its own store."
        return refusal("Mismatch", list(twice), text)
    return None
