"""The op log of a group whose ops run in shoal's engine."""

import functools
from collections.abc import Sequence

import msgspec

from shoal._core import engine
from shoal._diagnosis.oplog import OpRecord
from shoal._errors import Fault
from shoal._mesh.node import Node
from shoal._mesh.peer import Peer
from shoal._signature import Signature

FAILED = engine.CLOSED + 1  # the outcome of ops in a group that has a fault; `fail_op` uses higher ones


class EngineLog:
    """Implements `OpLog` over the engine's channel with the same id."""

    def __init__(
        self,
        node: Node,
        group_id: int,
        job: int,
        name: str,
        members: Sequence[Peer],
        ranks: Sequence[int],
        timeout_s: float,
    ) -> None:
        self.id = group_id
        self.job = job
        self.name = name
        self.members: Sequence[Peer] = list(members)
        self.ranks: Sequence[int] = list(ranks)
        self.rank = members.index(node.me)
        self.timeout_s = timeout_s
        self.fault: Fault | None = None
        self._op_faults: list[Fault] = []
        self._node = node

    def pending(self) -> list[OpRecord]:
        return list(map(self._convert, self._node.engine.pending(self.id)))

    def recent(self, limit: int) -> list[OpRecord]:
        return list(map(self._convert, self._node.engine.history(limit, self.id)))

    def counts(self) -> tuple[int, int]:
        return self._node.engine.counts(self.id)

    def fail(self, fault: Fault) -> None:
        self.fault = fault
        self._node.failed = True
        self._node.engine.fail_channel(self.id, FAILED)

    def fail_op(self, op_id: int, fault: Fault) -> None:
        if fault not in self._op_faults:
            self._op_faults.append(fault)
        self._node.engine.fail_op(op_id, FAILED + 1 + self._op_faults.index(fault))

    def fault_of(self, outcome: int) -> Fault | None:
        """The fault that `fail` or `fail_op` turned into this outcome."""
        return [self.fault, *self._op_faults][outcome - FAILED] if outcome >= FAILED else None

    def _convert(self, record: engine.Record) -> OpRecord:
        signature = _decode(record.description)
        op = OpRecord(record.id, signature, self.id, self.name, record.site, record.start_ns)
        op.end_ns = None if record.outcome == engine.PENDING else record.end_ns
        op.failed, op.idle_s, op.waiters = record.outcome > 0, record.idle_s, record.waiters
        if record.type == "collective":
            op.number = record.number + 1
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
