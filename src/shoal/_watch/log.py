"""The op log of one backend of a watched group.

A collective is known from the hook that it passed, from its entry in the flight recorder, or from both. The two agree
on its number. Hooks see every call from Python and each wait for one, at once. The recorder is read only now and then.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from shoal._core import hooks
from shoal._diagnosis import stacks
from shoal._diagnosis.oplog import OpRecord
from shoal._errors import Fault
from shoal._mesh.peer import Peer
from shoal._signature import Signature
from shoal._watch import threads
from shoal._watch.recorder import Entry, Recorder, describe
from shoal._watch.threads import Threads

_PARTED_OPS = 8
_PENDING_OPS = 256  # a CPU may be far ahead of its GPU
_STALLED_S = 0.1
_TRANSFERS = ("send", "recv")
_FAILED_OP_STAYS_S = 3.0
_SEEN_WITHIN_S = 2.0  # an op that is first seen pending has stood still for at most so long
_HISTORY_AGE_S = 1.0
_LONGEST_TICK_S = 1.0


class Clock:
    """Leaves out the time in which this process does not run."""

    def __init__(self) -> None:
        self._seconds, self._ticked_at = 0.0, time.monotonic()

    def now(self) -> float:
        return self._seconds + min(time.monotonic() - self._ticked_at, _LONGEST_TICK_S)

    def tick(self) -> None:
        self._seconds, self._ticked_at = self.now(), time.monotonic()


@dataclass(eq=False)
class Source:
    """What is known of a backend from the moment that torch has made it, before the ranks have met."""

    name: str  # torch's, by which the recorder knows the group
    calls: hooks.Backend
    recorder: Recorder | None
    timeout_s: float
    times_starts: bool  # the recorder knows whether the GPU has begun an op
    is_coalescing: Callable[[], bool]
    made_ns: int = field(default_factory=time.time_ns)
    ended_ns: float = math.inf  # a later group may have the same name

    @property
    def on_gpu(self) -> bool:
        return self.recorder is not None and self.recorder.library == "nccl"

    def entries(self) -> list[Entry]:
        entries = self.recorder.entries.get(self.name, []) if self.recorder else []
        return [entry for entry in entries if self.made_ns <= entry.start_ns < self.ended_ns]

    def unfinished(self) -> list[Entry]:
        entries = self.recorder.pending(self.name) if self.recorder else []
        return [entry for entry in entries if self.made_ns <= entry.start_ns][:_PENDING_OPS]


@dataclass(eq=False)
class WatchedLog:
    """Implements `OpLog`. Failing it changes nothing in torch's group: the fault only goes to `on_fault`."""

    id: int
    job: int
    name: str
    members: Sequence[Peer]
    ranks: Sequence[int]
    rank: int
    source: Source
    clock: Clock
    threads: Threads
    on_fault: Callable[["WatchedLog", Fault], None]

    def __post_init__(self) -> None:
        self.foreign = True
        self.timeout_s = self.source.timeout_s
        self.fault: Fault | None = None
        self.parted_at = 0  # the first collective whose lines differed
        self.is_failing = False  # the rank leaves with an error, which its last collective may have raised
        self._calls = self.source.calls
        self._parted: dict[int, OpRecord] = {}
        self._idle_since: dict[int, float] = {}  # by op
        self.unhooked_read = 0
        self._misnumbered = False

    @property
    def unhooked(self) -> int:
        """How many collectives only the recorder has seen."""
        return self._calls.started() - self._calls.hooked

    @property
    def has_unread(self) -> bool:
        return self.source.recorder is not None and self.unhooked > self.unhooked_read

    @property
    def has_stalled(self) -> bool:
        """A cheap test of whether diagnosis may find anything in `pending`."""
        now_ns, failed = time.time_ns(), self._failed()
        is_waiting = any(now_ns - call.start_ns > _STALLED_S * 1e9 for call, _, _ in self._calls.waits())
        return is_waiting or bool(failed or self.source.unfinished())

    def read(self, max_age_s: float = 0, *, in_trouble: bool = False) -> None:
        """Brings the recorder's entries up to date."""
        if (recorder := self.source.recorder) and (in_trouble or not recorder.has_captured):
            self.unhooked_read = self.unhooked
            if time.monotonic() - recorder.read_at >= max_age_s:
                recorder.read()
            if not self.source.on_gpu and not self._calls.in_flight and len(self.members) > 1:
                # gloo's sequence counts transfers. If C++ has made some, the hooks' numbers are too high.
                entries = self.source.entries()[-1:]
                self._misnumbered |= any(entry.sequence - entry.number > self._calls.transfers for entry in entries)

    def pending(self) -> list[OpRecord]:
        ops = self._unfinished()
        for call, thread, is_timed in self._calls.waits():
            # NCCL's transfers block only to connect. A batch connects the whole group, and so waits for no one peer.
            is_gpu_transfer = self.source.on_gpu and call.kind in _TRANSFERS
            if is_gpu_transfer and (self.source.is_coalescing() or not self._calls.in_flight):
                continue
            if op := self._of_call(call, in_flight=True):
                _add_waiter(ops.setdefault(op.number or op.id, op), threads.native_ids().get(thread, 0), not is_timed)
        for op in self._failed():
            _add_waiter(ops.setdefault(op.number or op.id, op), 0, False)
        if not self.source.on_gpu:
            for call in self._calls.unwaited_transfers():
                if op := self._of_call(call):
                    ops.setdefault(op.id, op)
        return self._with_idle_times(sorted(ops.values(), key=lambda op: op.id))

    def recent(self, limit: int) -> list[OpRecord]:
        recorder = self.source.recorder
        if recorder and limit > 1 and time.monotonic() - recorder.read_at > _HISTORY_AGE_S and self.has_unread:
            self.read()
        ops = {op.number or op.id: op for op in map(self._of_entry, self.source.entries()[-limit:])}
        for call in self._calls.recent(limit):
            if (call.number or not self.source.on_gpu) and (op := self._of_call(call)):
                ops[op.number or op.id] = op
                op.end_ns = None if self.source.on_gpu else call.end_ns  # there `wait` returns at once
        pending = {op.number or op.id for op in self.pending() if not op.failed}
        for key, op in ops.items():
            op.end_ns = None if key in pending else op.end_ns or op.start_ns
        return sorted(ops.values(), key=lambda op: op.id)

    def parted(self) -> list[OpRecord]:
        self.keep_parted()
        return [op for number, op in sorted(self._parted.items()) if number < self.parted_at + _PARTED_OPS]

    def keep_parted(self) -> None:
        """Call it often: the hooks and the recorder forget old ops."""
        last = min(self.parted_at + _PARTED_OPS - 1, self._calls.started()) if self.parted_at else -1
        for number in range(self.parted_at, last + 1):
            if number not in self._parted and (op := self._find(number)):
                self._parted[number] = op

    def counts(self) -> tuple[int, int]:
        """A collective counts as succeeded once this rank has done its part by starting it."""
        started = max([self._calls.started(), *(self._number_in_flight(call) for call, _, _ in self._calls.waits())])
        return started, started

    def collective(self, number: int) -> OpRecord | None:
        """With its stack, to compare with the other ranks'."""
        self.read(in_trouble=True)
        if self.unhooked and not self.source.on_gpu and not self.source.entries():
            return None  # with the recorder off, nothing shows whether the numbers are right
        return self._find(number, with_stack=True)

    def fail(self, fault: Fault) -> None:
        if fault.kind == "PeerLost":  # after any other fault the job may go on, and may yet lose a rank
            self.fault = fault
        self.on_fault(self, fault)

    def fail_op(self, op_id: int, fault: Fault) -> None:
        """Nobody is known to wait for this op, so there is nothing to report."""

    def _find(self, number: int, with_stack: bool = False) -> OpRecord | None:
        entry = next((entry for entry in self.source.entries() if entry.number == number), None)
        call = self._calls.find(number)
        op = self._of_entry(entry, call) if entry else self._of_call(call) if call else None
        if op and entry and with_stack:
            op.stack = stacks.format_frames(entry.stack)
        return op

    def _unfinished(self) -> dict[int, OpRecord]:
        """The recorder's, by number, or by id for a transfer."""
        ops: dict[int, OpRecord] = {}
        for entry in self.source.unfinished():
            op = self._of_entry(entry, self._calls.find(entry.number) if entry.number else None)
            op.has_future = True  # for all that is known
            op.begun = entry.begun if self.source.times_starts else None
            # On gloo the hook sees a thread that is in `wait`, but not one that waits for the call's future.
            is_unseen = self.source.on_gpu or not op.hooked or not self._calls.waits()
            if not ops and is_unseen and (waiter := self.threads.waiter_of(entry, self.source.on_gpu)):
                _add_waiter(op, *waiter)
            if op.is_collective or op.peer is not None:
                ops[op.number or op.id] = op
        return ops

    def _failed(self) -> list[OpRecord]:
        """gloo fails a call as soon as a peer has gone. It stays pending for a while, so that diagnosis explains it."""
        call = hooks.last_failed()
        if call and call.backend is self._calls and time.time_ns() - call.end_ns < _FAILED_OP_STAYS_S * 1e9:
            return [op] if (op := self._of_call(call)) else []
        return [op] if self.is_failing and (op := self._find(self._calls.started())) else []

    def _with_idle_times(self, ops: list[OpRecord]) -> list[OpRecord]:
        """The group's collectives are idle for as long as the oldest has been the oldest."""
        now, now_ns, since = self.clock.now(), time.time_ns(), {}
        oldest = next((op for op in ops if op.is_collective), None)
        for op in ops:
            if op.is_awaited:
                timed = oldest if oldest and op.is_collective else op
                age_s = min((now_ns - timed.start_ns) / 1e9, _SEEN_WITHIN_S if timed.is_collective else 0.5)
                since[timed.id] = self._idle_since.get(timed.id, now - age_s)
                op.idle_s = now - since[timed.id]
        self._idle_since = since
        return ops

    def _number_in_flight(self, call: hooks.Call) -> int:
        """NCCL numbers a collective, and then blocks in a group's first one until all ranks have come."""
        if call.number or call.kind in _TRANSFERS or not self.source.on_gpu:
            return call.number
        return self._calls.started() if self._calls.started() == 1 else 0

    def _of_call(self, call: hooks.Call, in_flight: bool = False) -> OpRecord | None:
        is_transfer = call.kind in _TRANSFERS
        number = self._number_in_flight(call) if in_flight else call.number
        if not is_transfer and (not number or self._misnumbered or not call.is_readable):
            return None
        peer = self.ranks[call.peer] if 0 <= call.peer < len(self.ranks) else None
        op = self._record(call.start_ns, _signature_of(call), call.site, call.thread_name, number)
        op.hooked, op.ordinal = True, call.ordinal
        op.root, op.peer = (None, peer) if is_transfer else (peer, None)
        op.tag, op.failed = 0 if self.source.on_gpu else call.tag, call.failed  # NCCL ignores tags
        return op

    def _of_entry(self, entry: Entry, call: hooks.Call | None = None) -> OpRecord:
        op = self._of_call(call) if call and call.thread == entry.thread else None
        if op is None:
            op = self._record(entry.start_ns, entry.signature, entry.site, threads.name_of(entry.thread), entry.number)
            if entry.peer is not None and entry.peer < len(self.ranks):
                op.peer = self.ranks[entry.peer]
        op.recorded = entry.signature
        return op

    def _record(self, start_ns: int, signature: Signature, site: str, thread: str, number: int) -> OpRecord:
        return OpRecord(
            start_ns, signature, self.id, self.name, site, start_ns, number or None, thread=thread, foreign=True
        )


def _signature_of(call: hooks.Call) -> Signature:
    root = -1 if call.kind in _TRANSFERS else call.peer
    shape = None if call.shape is None else tuple(call.shape)
    return describe(call.kind, call.dtype, call.count, call.even, root, shape)


def _add_waiter(op: OpRecord, thread: int, is_certain: bool) -> None:
    """A wait that may not be one counts as a timed wait, which never proves a deadlock."""
    op.waiters = [*op.waiters, thread]
    if not is_certain:
        op.timed_waiters = [*op.timed_waiters, thread]
