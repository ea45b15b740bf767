"""Connects the reference counter to RRef objects, threads and the control port."""

import functools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from shoal._errors import Error
from shoal.rpc._control import Control
from shoal.rpc._future import Slot
from shoal.rpc._messages import RefUpdates
from shoal.rpc._pool import Pool
from shoal.rpc._refcount import Id, RefCounter
from shoal.rpc._workers import Directory, Worker


class RRefSpec(Struct, tag=True, array_like=True, gc=False):  # an RRef in a message
    rref: Id
    owner: int
    fork: Id


class NewRRef(Struct, array_like=True, gc=False):  # the RRef that a `remote` call creates
    rref: Id
    fork: Id | None  # None if the caller is the owner


class Reference:
    """The part of an `RRef` that is counted and sent. `RRef` adds the methods that make calls."""

    _table: "References"
    _id: Id
    _owner: Worker
    _slot: Slot | None = None  # only on the owner
    _fork: Id | None = None  # only elsewhere
    _creation: Slot | None = None  # only where `remote` was called: filled when the owner has run the call

    def __del__(self) -> None:
        """It can run on any thread at any moment, so it takes no lock."""
        if self._fork and self._table.is_current:
            self._table.dropped.append(self._fork)
            self._table.control.flush_soon()


class References:
    """`on_gone` is called when the counter learns, from another worker, that a worker is gone."""

    def __init__(
        self,
        me: Worker,
        directory: Directory,
        control: Control,
        callbacks: Pool,
        rref_class: type[Reference],
        on_gone: Callable[[Worker, str], None],
    ) -> None:
        self.me, self.workers, self.control, self.callbacks = me, directory.by_serial, control, callbacks
        self._rref_class, self._on_gone = rref_class, on_gone
        self._lock = threading.RLock()
        self._counter: RefCounter[Slot] = RefCounter(me.serial, (), Slot)
        self.new_id, self.reported_gone = self._counter.new_id, self._counter.reported_gone
        self.dropped: deque[Id] = deque()  # forks that the next flush gives up
        self.is_current = True  # False after shutdown, and in a forked child
        self.paused = False  # while True, no updates are sent
        control.on(RefUpdates, self._receive)
        control.flushers.append(self._flush)

    def new_remote(self, owner: Worker) -> tuple[Any, NewRRef]:
        """The RRef that `remote` returns, and what its request carries."""
        with self._lock:
            if owner is self.me:
                name, fork = self._counter.new_id(), None
                slot = self._counter.expect(name)
            else:
                (name, fork), slot = self._counter.new_remote(owner.serial), None
        return self._make(name, owner, slot, fork), NewRRef(name, fork)

    def create(self, sender: Worker, new: NewRRef) -> Slot:
        with self._lock:
            self._refuse_if_gone(sender)
            slot = self._counter.create(new.rref, new.fork)
        if self._counter.released:
            self.control.flush_soon()
        return slot

    def share(self, rref: Reference, receiver: Worker) -> RRefSpec:
        with self._lock:
            fork = self._counter.share(rref._id, rref._owner.serial, rref._slot, receiver.serial)
        if rref._slot is None:
            self.control.flush_soon()
        return RRefSpec(rref._id, rref._owner.serial, fork)

    def adopt(self, sender: Worker, spec: RRefSpec) -> Reference:
        with self._lock:
            self._refuse_if_gone(sender)
            slot = self._counter.adopt(spec.rref, spec.owner, spec.fork)
        if self._counter.released:
            self.control.flush_soon()
        return self._make(spec.rref, self.workers[spec.owner], slot, None if slot else spec.fork)

    def add_worker(self, worker: Worker) -> None:
        with self._lock:
            self._counter.add_worker(worker.serial)
            cause = self._counter.gone.get(worker.serial)
        if cause:
            self._on_gone(worker, cause)
        self.control.flush_soon()

    def lose(self, worker: Worker, cause: str) -> None:
        with self._lock:
            self._counter.lose(worker.serial, cause)
        self.control.flush_soon()

    def close(self) -> None:
        with self._lock:
            slots = [entry.slot for entry in self._counter.entries.values()] + self._counter.released
            self._counter.entries.clear()
            self._counter.released.clear()
        for slot in slots:
            slot.fill(None, functools.partial(Error, "RPC was shut down before this RRef had a value."))

    def debug_info(self) -> dict[str, int]:
        with self._lock:
            entries = list(self._counter.entries.values())
        return {"num_owner_rrefs": len(entries), "num_forks": sum(len(entry.holders) for entry in entries)}

    def _make(self, name: Id, owner: Worker, slot: Slot | None, fork: Id | None) -> Reference:
        rref = object.__new__(self._rref_class)
        rref._table, rref._id, rref._owner, rref._slot, rref._fork = self, name, owner, slot, fork
        return rref

    def _refuse_if_gone(self, sender: Worker) -> None:
        if sender.serial in self._counter.gone:
            raise sender.lost("the RRefs that it sent last are not valid")

    def _receive(self, sender: Worker, message: RefUpdates) -> None:
        with self._lock:
            self._counter.receive(sender.serial, message.updates)
        self._flush()

    def _flush(self) -> None:
        """Only the control thread sends updates, which keeps them in order."""
        counter, workers = self._counter, self.workers
        with self._lock:
            while self.dropped:
                counter.drop(self.dropped.popleft())
            outbox = [] if self.paused else [counter.outbox.popitem() for _ in range(len(counter.outbox))]
            released, orphans, newly_gone = counter.released, counter.orphans, counter.newly_gone
            counter.released, counter.orphans, counter.newly_gone = [], [], []
        for serial, updates in outbox:
            self.control.send_batches(workers[serial], RefUpdates, updates)
        for serial in newly_gone:
            if serial in workers:
                self._on_gone(workers[serial], counter.gone[serial])
        for slot, creator in orphans:
            error = functools.partial(workers[creator].lost, "the call that was to make this value never came")
            self.callbacks.submit(functools.partial(slot.fill, None, error))
        if released:  # a value's `__del__` is the user's code, and may block
            self.callbacks.submit(released.clear)
