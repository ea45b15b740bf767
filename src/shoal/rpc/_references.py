"""Connects the ledger to RRef objects, threads and the control port."""

import functools
import threading
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from shoal._errors import Error
from shoal.rpc import _state
from shoal.rpc._future import Slot
from shoal.rpc._ledger import Id, Ledger, Note
from shoal.rpc._rref import RRef
from shoal.rpc._workers import Worker

if TYPE_CHECKING:
    from shoal.rpc._agent import Agent

Token = tuple[Id, int, Id]  # a reference on its way: the RRef, its owner and the fork
Order = tuple[Id, Id | None]  # what `remote` asks for: the RRef, and the first fork unless the owner asks


class References:
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self._lock = threading.RLock()
        self._ledger: Ledger[Slot] = Ledger(agent.me.serial, (), Slot)
        self._let_go: deque[Id] = deque()
        self.new_id = self._ledger.new_id
        self.reported_gone = self._ledger.reported_gone
        self.hushed = False  # while true, notes wait
        agent.control.on("notes", self._receive)
        agent.control.on_flush(self._flush)

    def order(self, owner: Worker) -> tuple[RRef[Any], Order]:
        """The reference that `remote` returns, and what its request carries."""
        with self._lock:
            if owner is self._agent.me:
                name, fork = self._ledger.new_id(), None
                slot = self._ledger.expect(name)
            else:
                (name, fork), slot = self._ledger.order(owner.serial), None
        return RRef._make(self._agent, name, owner, slot, fork), (name, fork)

    def create(self, sender: Worker, order: Order) -> Slot:
        with self._lock:
            self._admit(sender)
            slot = self._ledger.create(*order)
        if self._ledger.released:
            self._agent.control.flush_soon()
        return slot

    def share(self, rref: RRef[Any], receiver: Worker) -> Token:
        owner = rref._owner.serial
        with self._lock:
            fork = self._ledger.share(rref._id, owner, rref._slot, receiver.serial)
        if rref._slot is None:
            self._agent.control.flush_soon()
        return rref._id, owner, fork

    def adopt(self, sender: Worker, token: Token) -> RRef[Any]:
        name, owner, fork = token
        with self._lock:
            self._admit(sender)
            slot = self._ledger.adopt(name, owner, fork)
        if self._ledger.released:
            self._agent.control.flush_soon()
        worker = self._agent.directory.by_serial[owner]
        return RRef._make(self._agent, name, worker, slot, None if slot else fork)

    def let_go(self, fork: Id) -> None:
        """For `__del__`, which can run on any thread at any moment: it takes no lock."""
        if self._agent is _state.agent:
            self._let_go.append(fork)
            self._agent.control.flush_soon()

    def meet(self, worker: Worker) -> None:
        with self._lock:
            self._ledger.meet(worker.serial)
            cause = self._ledger.gone.get(worker.serial)
        if cause:
            self._agent.lose(worker, cause)
        self._agent.control.flush_soon()

    def lose(self, worker: Worker, cause: str) -> None:
        with self._lock:
            self._ledger.lose(worker.serial, cause)
        self._agent.control.flush_soon()

    def close(self) -> None:
        with self._lock:
            slots = [entry.slot for entry in self._ledger.entries.values()]
            slots += self._ledger.released
            self._ledger.entries.clear()
            self._ledger.released.clear()
        for slot in slots:
            slot.fill(None, functools.partial(Error, "RPC was shut down before this RRef had a value."))

    def debug_info(self) -> dict[str, int]:
        with self._lock:
            entries = list(self._ledger.entries.values())
        return {"num_owner_rrefs": len(entries), "num_forks": sum(len(entry.holders) for entry in entries)}

    def _admit(self, sender: Worker) -> None:
        if sender.serial in self._ledger.gone:
            raise sender.lost("the RRefs that it sent last are not valid")

    def _receive(self, sender: Worker, notes: Iterable[Note]) -> None:
        with self._lock:
            self._ledger.receive(sender.serial, notes)
        self._flush()

    def _flush(self) -> None:
        """Only the control thread sends notes, which keeps them in order."""
        agent, workers = self._agent, self._agent.directory.by_serial
        with self._lock:
            ledger = self._ledger
            while self._let_go:
                ledger.drop(self._let_go.popleft())
            outbox = [] if self.hushed else [ledger.outbox.popitem() for _ in range(len(ledger.outbox))]
            released, orphans, news = ledger.released, ledger.orphans, ledger.news
            ledger.released, ledger.orphans, ledger.news = [], [], []
        for serial, notes in outbox:
            agent.control.send_list(workers[serial], "notes", notes)
        for serial in news:
            if serial in workers:
                agent.lose(workers[serial], ledger.gone[serial])
        for slot, creator in orphans:
            error = functools.partial(workers[creator].lost, "the call that was to make this value never came")
            agent.callbacks.submit(functools.partial(slot.fill, None, error))
        if released:  # a value's `__del__` is the user's code, and may block
            agent.callbacks.submit(released.clear)
