"""What launchers and the hub say to each other. The hub also sends `spec.Assignment` and `failures.Outcome`."""

import os
import time
from collections.abc import Iterable

import msgspec

from shoal._launch.failures import Failure
from shoal._launch.spec import Assignment
from shoal._mesh.membership_file import WorldView
from shoal._net.records import Message

LAUNCHER = os.urandom(8).hex()  # this one's id. A host's number may pass to another


class HostStatus(Message):
    """Under --min-ranks; the hub relays it. Ranks go by their mesh ids, as their numbers change with each regroup."""

    launcher: str
    place: Assignment
    ranks: int
    running: list[str] = msgspec.field(default_factory=list)
    failed: list[str] = msgspec.field(default_factory=list)
    finished: list[str] = msgspec.field(default_factory=list)
    view: WorldView | None = None  # the newest that a rank of this host has written


def newest_view(statuses: Iterable[HostStatus]) -> WorldView | None:
    return max((status.view for status in statuses if status.view), key=lambda view: view.version, default=None)


class Join(Message):
    """A launcher's first message. The hub answers with `Waiting`, and at last with its decision."""

    name: str
    index: int | None  # None lets the hub number this host
    ranks: int
    restarts: int
    terms: dict[str, str]  # the options that must be the same on every host
    role: str = "default"
    status: HostStatus | None = None  # from a launcher whose ranks run, and that has lost its hub
    launcher: str = ""


class Waiting(Message):
    text: str  # for whom


class Rejected(Message):
    text: str
    retry: bool = False


class Failed(Message):
    failure: Failure
    sent_at: float = msgspec.field(default_factory=time.monotonic)

    def on_local_clock(self) -> Failure:
        """Hosts share no clock, so only the failure's age carries over."""
        return msgspec.structs.replace(self.failure, at=self.failure.at - self.sent_at + time.monotonic())


class Done(Message):
    """This host's ranks have all ended. The hub answers with the `Outcome` once every host is done."""

    stopped: bool  # whether the launcher had to stop one


class Admitted(Message):
    """In place of an `Assignment`, for a launcher that comes to a running job."""

    place: Assignment
    others: list[HostStatus]


class HostLost(Message):
    launcher: str
    what: str


class HubCloses(Message):
    """Its launcher is well, and has found another hub."""
