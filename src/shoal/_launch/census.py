"""What the launchers of a job with --min-ranks know of its members. No I/O.

Ranks go by their ids in the mesh here, as their numbers change with each regroup.
"""

from dataclasses import dataclass, field


@dataclass
class Census:
    """One host's part. Each launcher sends its own to the others, by way of the hub."""

    running: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    finished: list[str] = field(default_factory=list)
    # The newest world that a rank of this host has reported:
    age: list[int] = field(default_factory=list)
    members: list[str] = field(default_factory=list)
    expelled: list[str] = field(default_factory=list)


class Tally:
    def __init__(self) -> None:
        self.hosts: dict[int, Census] = {}

    @property
    def newest(self) -> Census:
        return max(self.hosts.values(), key=lambda census: census.age, default=Census())

    @property
    def finished(self) -> set[str]:
        return {member for census in self.hosts.values() for member in census.finished}

    @property
    def living(self) -> int:
        """A rank that has done its work counts, and a replacement does once it has joined."""
        failed = {member for census in self.hosts.values() for member in census.failed}
        return len(set(self.newest.members) - failed | self.finished)

    def lose_host(self, index: int) -> list[str]:
        """Returns the members that went with it."""
        census = self.hosts.setdefault(index, Census())
        lost, census.running = census.running, []
        census.failed += lost
        return lost
