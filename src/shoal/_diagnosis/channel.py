"""A group's share of the links, and the fault that ended it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from shoal import _errors
from shoal._core import engine
from shoal._errors import Fault
from shoal._lifecycle import exits
from shoal._mesh.peer import Peer

if TYPE_CHECKING:
    from shoal._diagnosis.monitor import Monitor

FAILED = engine.CLOSED + 1  # the outcome of ops on a channel with a fault
ABANDONED = FAILED + 1  # plus a rank: the outcome of a single send or recv, whose other side has left


@dataclass(frozen=True)
class Leave:
    """A member's word that it makes no more calls on a channel."""

    finished: int  # collectives
    exception: str = ""  # the one that it was leaving with
    aborted: bool = False
    cause: Fault | None = None  # another rank's failure, which made it leave
    sends: list[dict[str, Any]] = field(default_factory=list)  # its last ones: a recv may yet not fit them

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Leave":
        return cls(**{**fields, "cause": fields["cause"] and Fault(**fields["cause"])})

    @property
    def failed(self) -> bool:
        return bool(self.exception or self.cause)


class Channel:
    """Open once it is made. All members give the same id, and no other channel ever has it."""

    def __init__(
        self,
        monitor: "Monitor",
        channel_id: int,
        job: int,
        name: str,
        peers: Sequence[Peer],
        ranks: Sequence[int],
        timeout_s: float,
    ) -> None:
        self.monitor = monitor
        self.node = monitor.node
        self.id = channel_id
        self.job = job  # the token of the join that it comes from
        self.name = name
        self.peers = list(peers)
        self.ranks = list(ranks)  # the members' global ranks
        self.rank = self.peers.index(self.node.peers[0])
        self.timeout_s = timeout_s
        self.fault: Fault | None = None
        self.left: dict[int, Leave] = {}  # by rank in the group, in the order heard
        self.disputed = False  # a mismatch has been seen, and is being looked into
        self.closed = False
        monitor.open(self)

    def connect(self, rank: int) -> None:
        self.node.connect(self.peers[rank])

    def error(self, outcome: int) -> _errors.Error:
        """A new exception for an op that did not succeed."""
        if outcome >= ABANDONED:
            return self.monitor.hand_out(self, self.monitor.explain_absence(self, outcome - ABANDONED))
        if self.fault and outcome == FAILED:
            return self.monitor.hand_out(self, self.fault)
        if outcome == engine.INTERRUPTED:
            return _errors.Error(
                f'a collective of group "{self.name}" was interrupted, so its ranks are out of step. '
                "Destroy the group, or call shoal.regroup()."
            )
        return _errors.Error(f'group "{self.name}" has been destroyed')

    def abort(self, cause: BaseException | None = None) -> None:
        """Fails what is pending here, and lets the other members know that they wait in vain."""
        self.node.failed = True
        self.node.loop.call_soon(self.monitor.leave, self, cause, True)
        if not self.fault and cause is None:
            self.fault = Fault("Error", [], f'group "{self.name}" was aborted on this rank')
        self.node.engine.fail_channel(self.id, FAILED if self.fault else engine.INTERRUPTED)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.monitor.close(self, exits.exception_in_flight())
