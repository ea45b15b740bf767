"""What a launcher under --min-ranks knows of the whole job, from the hosts' statuses. There is no I/O here."""

from collections.abc import Iterable

from shoal._launch.messages import HostStatus, newest_view
from shoal._launch.spec import Assignment
from shoal._mesh.membership_file import WorldView


class JobStatus:
    def __init__(self, own: HostStatus, others: Iterable[HostStatus]) -> None:
        self.own = own
        self._hosts = {status.launcher: status for status in (*others, own)}
        self._connected = set(self._hosts)
        self._lost: dict[str, WorldView | None] = {}  # by launcher: the newest world when it was lost

    @property
    def view(self) -> WorldView | None:
        return newest_view(self._hosts.values())

    @property
    def members(self) -> set[str]:
        return {member.id for member in view.members} if (view := self.view) else set()

    @property
    def finished(self) -> set[str]:
        return {member for status in self._hosts.values() for member in status.finished}

    @property
    def living(self) -> int:
        """A rank that has finished successfully counts, and a replacement does once it has joined.

        The ranks of a lost launcher do not, unless a later world has them: then only the launcher is out of reach.
        """
        failed, view = {member for status in self._hosts.values() for member in status.failed}, self.view
        for launcher, then in self._lost.items():
            if not view or (then and then.version == view.version):
                failed.update(self._hosts[launcher].running)
        return len(self.members - failed | self.finished)

    @property
    def is_in_sight(self) -> bool:
        """Whether this launcher would hear of it if the job ended."""
        return any(self._hosts[launcher].running for launcher in self._connected) or bool(self.finished)

    @property
    def addresses_ahead(self) -> list[str]:
        """Of the hosts with lower numbers that are not known to be lost."""
        hosts = sorted(self._hosts.values(), key=lambda status: (status.place.host_index, status.launcher))
        ahead = hosts[: hosts.index(self.own)]
        return [status.place.own_address for status in ahead if status.launcher not in self._lost]

    def place_of(self, launcher: str) -> Assignment | None:
        return self._hosts[launcher].place if launcher in self._hosts else None

    def update(self, status: HostStatus) -> None:
        self._hosts[status.launcher] = status
        self._connected.add(status.launcher)
        self._lost.pop(status.launcher, None)

    def lose(self, launcher: str) -> list[str]:
        """Returns the members that were running there."""
        if launcher not in self._hosts:
            return []
        self._connected.discard(launcher)
        self._lost[launcher] = self.view
        return self._hosts[launcher].running

    def lose_hub(self) -> None:
        self._connected = {self.own.launcher}
