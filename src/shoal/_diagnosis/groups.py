"""The groups of this process, with what diagnosis has learned about each."""

from dataclasses import dataclass, field

import msgspec

from shoal._diagnosis.oplog import OpLog, OpRecord
from shoal._errors import Fault
from shoal._mesh.recent import Recent

_CLOSED_GROUPS = 256


class Leave(msgspec.Struct, frozen=True):
    """A member's notice that it makes no more calls on a group."""

    group: int
    finished: int  # collectives
    exception: str = ""  # the one that it was leaving with
    aborted: bool = False
    in_handler: bool = False  # the exception was being handled, so it may not have been fatal
    cause: Fault | None = None  # another rank's failure, which made it leave
    sends: list[OpRecord] = []  # its last ones, in case a later recv does not fit one
    parted: list[OpRecord] = []  # as in its op log

    @property
    def failed(self) -> bool:
        return bool(self.cause or (self.exception and not self.in_handler))


@dataclass(eq=False)
class TrackedGroup:
    log: OpLog
    left: dict[int, Leave] = field(default_factory=dict)  # by rank in the group, in the order heard
    investigating: bool = False  # a mismatch has been seen, and the ranks' calls are being fetched
    disagreed: bool = False  # it has had a Mismatch, which a watched group outlives
    failing: bool = False  # it has a fault, to which the ranks' parted lines are being added


class GroupTable:
    """By `OpLog.id`."""

    def __init__(self) -> None:
        self.open: dict[int, TrackedGroup] = {}
        self.closed: Recent[int, TrackedGroup] = Recent(_CLOSED_GROUPS)  # their ops still show in traces
        self.ops_before_regroup = 0  # a failure among the ops up to this id explains no later one

    def find(self, group_id: int) -> TrackedGroup | None:
        return self.open.get(group_id) or self.closed.get(group_id)

    def all(self) -> list[TrackedGroup]:
        return [*self.closed.values(), *self.open.values()]

    def pending(self) -> list[OpRecord]:
        return sorted((op for group in self.open.values() for op in group.log.pending()), key=lambda op: op.id)

    def recent(self, limit: int) -> list[OpRecord]:
        ops = [op for group in self.all() for op in group.log.recent(limit)]
        is_mixed = any(op.foreign for op in ops)  # then the ids are from different counters
        return sorted(ops, key=lambda op: op.start_ns if is_mixed else op.id)[-limit:]
