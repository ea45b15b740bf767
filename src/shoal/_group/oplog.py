"""The op log of a group whose ops run in shoal's engine."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from shoal import _settings
from shoal._core import engine
from shoal._diagnosis.oplog import OpRecord
from shoal._errors import Fault
from shoal._mesh.node import Node
from shoal._mesh.peer import Peer
from shoal._signature import Signature

FAILED = engine.CLOSED + 1  # the outcome of ops in a group that has a fault; `fail_op` uses higher ones


@dataclass
class Interest:
    """The ways in which a program awaits an op that the engine does not see. Times are monotonic."""

    since: float
    has_future: bool = False
    polled_at: float | None = None
    waiters: list[int] = field(default_factory=list)  # threads that are blocked on a future of several ops
    timed_waiters: list[int] = field(default_factory=list)  # threads whose wait has a timeout of its own


class AsyncOp(Protocol):
    """The caller's handle on an op that it does not wait for at once. It keeps the op's buffers alive."""

    @property
    def group_id(self) -> int: ...

    @property
    def interest(self) -> Interest | None: ...

    def settle(self, *, wait: bool = True) -> None:
        """Delivers the outcome, if the op has one, and calls `Group.forget`. Any thread may call it, at any time.

        With `wait` it also waits for another thread that is doing so.
        """

    def drive(self) -> None:
        """Blocks until it has settled."""

    def wait(self) -> bool:
        """The same, and then raises if the op has failed."""


class StartedOp(AsyncOp, Protocol):
    """A handle whose op `Group` starts."""

    op: engine.Op | None


class EngineLog:
    """Implements `OpLog` over the engine's channel with the same id."""

    def __init__(
        self,
        node: Node,
        unsettled: dict[int, AsyncOp],
        group_id: int,
        job: int,
        name: str,
        members: Sequence[Peer],
        ranks: Sequence[int],
        timeout_s: float,
    ) -> None:
        self.unsettled = unsettled  # by op, for all groups of the process
        self.id = group_id
        self.job = job
        self.name = name
        self.members: Sequence[Peer] = list(members)
        self.ranks: Sequence[int] = list(ranks)
        self.rank = members.index(node.me)
        self.timeout_s = timeout_s
        self.foreign = False
        self.fault: Fault | None = None
        self._op_faults: list[Fault] = []
        self._node = node

    def pending(self) -> list[OpRecord]:
        ops = list(map(self._convert, self._node.engine.pending(self.id)))
        last = self._node.engine.history(1)
        quiet_s = (time.time_ns() - last[0].start_ns) / 1e9 if last else 0
        for op in ops:
            if (handle := self.unsettled.get(op.id)) and (interest := handle.interest):
                self._add_interest(op, interest, quiet_s)
        return ops

    def recent(self, limit: int) -> list[OpRecord]:
        return list(map(self._convert, self._node.engine.history(limit, self.id)))

    def parted(self) -> list[OpRecord]:
        if _settings.checks_lines():  # the parting is then a mismatch, which has its own message
            return []
        return list(map(self._convert, self._node.engine.parted(self.id)))

    def counts(self) -> tuple[int, int]:
        return self._node.engine.counts(self.id)

    def fail(self, fault: Fault) -> None:
        self.fault = fault
        self._node.failed = True
        self._node.engine.fail_channel(self.id, FAILED, keep_sends=fault.kind == "PeerLost")

    def fail_op(self, op_id: int, fault: Fault) -> None:
        if fault not in self._op_faults:
            self._op_faults.append(fault)
        self._node.engine.fail_op(op_id, FAILED + 1 + self._op_faults.index(fault))

    def fault_of(self, outcome: int) -> Fault | None:
        """The fault that `fail` or `fail_op` turned into this outcome."""
        return [self.fault, *self._op_faults][outcome - FAILED] if outcome >= FAILED else None

    def _add_interest(self, op: OpRecord, interest: Interest, quiet_s: float) -> None:
        """`quiet_s` is the time since this process last started an op."""
        now = time.monotonic()
        op.has_future, op.timed_waiters = interest.has_future, list(interest.timed_waiters)
        if not (op.is_collective or op.waiters):
            is_polled = interest.polled_at is not None and now - interest.polled_at < self.timeout_s / 2
            op.watched = interest.has_future or is_polled
            # A rank that goes on with other calls is not stuck on this one.
            op.idle_s = min(op.idle_s, now - interest.since, op.idle_s if interest.waiters else quiet_s)
        op.waiters = [*op.waiters, *interest.waiters]

    def _convert(self, record: engine.Record) -> OpRecord:
        signature = _decode(record.description)
        op = OpRecord(record.id, signature, self.id, self.name, record.site, record.start_ns, thread=record.thread)
        op.end_ns = None if record.outcome == engine.PENDING else record.end_ns
        op.failed, op.idle_s, op.waiters = record.outcome > 0, record.idle_s, record.waiters
        if record.type == "collective":
            op.number, op.may_finish = record.number + 1, record.may_finish
            op.root = self.ranks[signature.root] if signature.root >= 0 else None
        else:
            op.signature = Signature(
                record.type, signature.dtype, signature.itemsize, (record.bytes // signature.itemsize,)
            )
            op.peer = None if record.rank == engine.ANY_RANK else self.ranks[record.rank]
            op.tag = record.tag
        return op


def encode(signature: Signature) -> str:
    """The engine keeps this with each op, and never reads it."""
    return msgspec.json.encode(signature).decode()


@functools.lru_cache(256)
def _decode(description: str) -> Signature:
    return msgspec.json.decode(description, type=Signature)
