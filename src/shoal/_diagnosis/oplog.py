"""The op log: all that diagnosis knows of a process group, whatever moves the group's data."""

from collections.abc import Sequence
from typing import Protocol

import msgspec

from shoal._errors import Fault
from shoal._mesh.peer import Peer
from shoal._signature import Signature

_MAX_NAME = 160


class OpRecord(msgspec.Struct, omit_defaults=True):
    """One collective, send or recv of one rank. The ranks in it are global ranks."""

    id: int  # unique in its process, and larger for later ops
    signature: Signature
    group: int  # OpLog.id
    group_name: str
    site: str  # see shoal._site
    start_ns: int
    number: int | None = None  # a collective's place among its group's, from 1
    root: int | None = None
    peer: int | None = None  # of a send or recv; None for a recv from any rank
    tag: int = 0
    thread: str = ""  # the name of the one that made the call, if Python knows it
    end_ns: int | None = None
    failed: bool = False
    idle_s: float = 0  # since it last made progress, not counting time in which its process was suspended
    waiters: list[int] = []  # the native ids of the threads that are blocked in it
    timed_waiters: list[int] = []  # those of them whose wait has a timeout of its own
    has_future: bool = False  # so its end may run a callback
    watched: bool = False  # a send or recv that is awaited by polling, or through its future
    may_finish: bool = False  # a running collective that, so far, needs nothing more from a member that is gone
    # Only in a watched group:
    foreign: bool = False
    hooked: bool = False  # Python made the call, and `signature` is from its arguments
    recorded: Signature | None = None  # as torch's flight recorder has it
    ordinal: int = 0  # a send's or recv's place among those with its peer and tag, from 1, if that is known
    begun: bool | None = None  # whether the GPU has begun it, if that is known
    stack: str = ""  # if it was asked for

    @property
    def is_collective(self) -> bool:
        return self.number is not None

    @property
    def is_awaited(self) -> bool:
        """A send or recv may be posted long ahead, so it is late only while the program awaits it."""
        return self.is_collective or self.watched or bool(self.waiters)

    @property
    def name(self) -> str:
        """Such as "broadcast int64[1] root=0"."""
        call = self.signature
        words = [call.kind]
        if call.splits:
            words.append(call.dtype)
        elif call.shape is not None:
            words.append(f"{call.dtype}{list(call.shape)}")
        elif call.counts:
            words.append(f"{call.dtype}{list(call.counts if len(set(call.counts)) > 1 else call.counts[:1])}")
        if sparse := call.sparse:
            words.append(f"of {sparse.dtype}{list(sparse.shape)} sparse_dim={sparse.sparse_dim} {sparse.op.upper()}")
        if call.part:
            words.append(f"({call.part[0]} of {call.part[1]})")
        if call.op not in ("", "sum"):
            words.append(call.op.upper())
        if self.root is not None:
            words.append(f"root={self.root}")
        if call.splits:
            words.append(f"sends {list(call.splits[0])} receives {list(call.splits[1])}")
        if not self.is_collective:
            words += ["to" if call.kind == "send" else "from", "any rank" if self.peer is None else f"rank {self.peer}"]
        if self.tag:
            words.append(f"tag={self.tag}")
        return " ".join(words)

    def describe(self) -> str:
        name = self.name
        name = name if len(name) <= _MAX_NAME else name[: _MAX_NAME - 3] + "..."
        return f"{name} (collective {self.number})" if self.is_collective else name


class OpLog(Protocol):
    """One member's view of one group. Diagnosis calls it on the mesh's thread."""

    id: int  # the same on all members, and never used for another group
    job: int  # the same for all groups of one world
    name: str
    members: Sequence[Peer]  # by rank in the group
    ranks: Sequence[int]  # their global ranks
    rank: int  # this process's rank in the group
    timeout_s: float
    foreign: bool  # another backend moves the data: that times the ops out, and `fail` only reports
    fault: Fault | None  # why the group has failed

    def pending(self) -> list[OpRecord]:
        """The unfinished ops, oldest first."""

    def recent(self, limit: int) -> list[OpRecord]:
        """At least those of its ops that are among the last `limit` of this process, oldest first."""

    def parted(self) -> list[OpRecord]:
        """The first collective that the members called from different lines, and a few after it. Often none."""

    def counts(self) -> tuple[int, int]:
        """How many collectives have started, and how many have succeeded."""

    def fail(self, fault: Fault) -> None:
        """Sets `fault`, and fails the pending ops and all later ones with it."""

    def fail_op(self, op_id: int, fault: Fault) -> None:
        """Fails one send or recv, and leaves the group usable."""
