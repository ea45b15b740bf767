"""Which members of a job with --min-ranks are alive, summed over the hosts' statuses. No I/O."""

from shoal._launch.messages import HostStatus


class JobStatus:
    def __init__(self, own: HostStatus) -> None:
        self.hosts = {own.host: own}

    @property
    def newest(self) -> HostStatus:
        return max(self.hosts.values(), key=lambda status: status.version)

    @property
    def finished(self) -> set[str]:
        return {member for status in self.hosts.values() for member in status.finished}

    @property
    def living(self) -> int:
        """A rank that has finished successfully counts, and a replacement does once it has joined."""
        failed = {member for status in self.hosts.values() for member in status.failed}
        return len(set(self.newest.members) - failed | self.finished)

    def lose_host(self, index: int) -> list[str]:
        """Returns the members that were running there."""
        status = self.hosts.setdefault(index, HostStatus(index))
        lost, status.running = status.running, []
        status.failed += lost
        return lost
