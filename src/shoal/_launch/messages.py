"""What launchers and the hub say to each other. The hub also sends `spec.Assignment` and `failures.Outcome`."""

import time

import msgspec

from shoal._launch.failures import Failure
from shoal._net.records import Message


class Join(Message):
    """A launcher's first message. The hub answers with `Waiting`, and at last with `Assignment` or `Rejected`."""

    name: str
    index: int | None  # None lets the hub number this host
    ranks: int
    restarts: int
    terms: dict[str, str]  # the options that must be the same on every host
    role: str = "default"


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


class HostStatus(Message):
    """Under --min-ranks; the hub relays it. Ranks go by their mesh ids, as their numbers change with each regroup."""

    host: int
    running: list[str] = msgspec.field(default_factory=list)
    failed: list[str] = msgspec.field(default_factory=list)
    finished: list[str] = msgspec.field(default_factory=list)
    # From the newest WorldView that a rank of this host has written:
    version: tuple[int, ...] = ()
    members: list[str] = msgspec.field(default_factory=list)
    expelled: list[str] = msgspec.field(default_factory=list)


class HostLost(Message):
    host: int
    what: str
