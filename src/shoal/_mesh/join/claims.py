"""What a joining process says of itself, and why a join fails. There is no I/O here."""

from dataclasses import dataclass
from typing import Any

from shoal import _wording
from shoal._mesh.connection import Connection
from shoal._mesh.peer import Card

# What rank 0 tells a guest in the end: everybody's "cards" and "infos", an "error", or to "retry".
Answer = dict[str, Any]


@dataclass
class Claim:
    """What a process says of itself."""

    rank: int
    size: int
    version: str
    card: Card
    info: Any
    connection: Connection | None = None  # None for rank 0 itself

    @classmethod
    def from_json(cls, fields: dict[str, Any], connection: Connection | None = None) -> "Claim":
        card = Card.from_json(fields["card"])
        return cls(fields["rank"], fields["size"], fields["version"], card, fields["info"], connection)

    def name(self, names: list[int]) -> int:
        """Its global rank. `names` maps ranks in the group to global ranks."""
        return names[self.rank] if 0 <= self.rank < len(names) else self.rank


def refusal(kind: str, ranks: list[int], text: str) -> Answer:
    return {"error": kind, "ranks": ranks, "text": text}


def ended_early(rank: int, card: Card) -> Answer:
    text = f"rank {rank} ({card.process}) ended while the others were joining. Read its output."
    return refusal("PeerLost", [rank], text)


def find_conflict(claims: list[Claim], names: list[int]) -> Answer | None:
    """The error for claims that cannot belong to one job."""
    for field, label, cure in (
        ("version", "shoal version", "Install the same version on every host."),
        ("size", "world size", "Give every rank the same world size."),
    ):
        sides: dict[Any, list[int]] = {}
        for claim in claims:
            sides.setdefault(getattr(claim, field), []).append(claim.name(names))
        if len(sides) > 1:
            rows = _wording.table([(_wording.ranks(ranks), f"{label} {value}") for value, ranks in sides.items()])
            text = f"the ranks differ in {label}\n{rows}\n{cure}"
            return refusal("Mismatch", _wording.minority(list(sides.values())), text)
    holders: dict[int, list[str]] = {}
    for claim in claims:
        holders.setdefault(claim.name(names), []).append(claim.card.process)
    if twice := {rank: processes for rank, processes in holders.items() if len(processes) > 1}:
        rows = _wording.table([(f"rank {rank}", " and ".join(processes)) for rank, processes in twice.items()])
        text = f"several processes claim one rank\n{rows}\nGive each its own rank, and each job its own store."
        return refusal("Mismatch", list(twice), text)
    return None
