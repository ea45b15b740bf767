"""Distributed reference counting, which decides how long an RRef's value lives. A state machine with no I/O.

As in torch, each reference away from the owner is a *fork*. Its id names the worker that issued it. The owner keeps
a value until it has been created and no fork is left. Workers tell owners about forks in *updates*, which may be late
but stay in order between two workers. The messages that carry references may arrive in any order.

The sender of a reference, not its receiver, announces the new fork. Its own fork can be dropped only by a later
update, so the owner always counts some ancestor of every live fork, and nobody waits for an acknowledgement. A drop
that overtakes its announcement is remembered until that arrives.

A death can lose an announcement, or the reference that was announced. So each survivor accepts nothing more from the
dead worker, claims the forks that it did get from it, and reports that it has done so. Once all have reported, owners
*settle*: they drop the forks that dead workers held, and those that dead workers issued and nobody claimed.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from msgspec import Struct

Id = tuple[int, int]  # the serial of the worker that made it, and a number
S = TypeVar("S")


class _ForkUpdate(Struct, tag=True, array_like=True, gc=False):
    rref: Id
    fork: Id


class _Announce(_ForkUpdate):
    holder: int


class _Drop(_ForkUpdate): ...


class _Claim(_ForkUpdate): ...


class _Lost(Struct, tag=True, array_like=True):
    worker: int
    cause: str


class _Reported(Struct, tag=True, array_like=True):  # follows the last claim after that worker's death
    worker: int


Update = _Announce | _Drop | _Claim | _Lost | _Reported


class _Entry(Struct, Generic[S]):
    slot: S
    created: bool
    holders: dict[Id, int] = {}  # by fork
    dropped_early: set[Id] = set()


class RefCounter(Generic[S]):
    """One worker's counts. A *slot* is where a value is, or will be, kept. The caller provides the locking.

    The caller empties `outbox`, `released` (slots that are no longer referred to), `orphans` (slots whose creator died
    before its request for the value arrived) and `newly_gone`.
    """

    def __init__(self, me: int, others: Iterable[int], new_slot: Callable[[], S]) -> None:
        self.me = me
        self.entries: dict[Id, _Entry[S]] = {}
        self.held: dict[Id, tuple[Id, int]] = {}  # this worker's forks, each with its RRef and owner
        self.gone: dict[int, str] = {}  # and why
        self.reported_gone: set[int] = set()  # those that another worker has said are gone
        self.outbox: defaultdict[int, list[Update]] = defaultdict(list)
        self.released: list[S] = []
        self.orphans: list[tuple[S, int]] = []
        self.newly_gone: list[int] = []
        self._others = set(others)
        self._new_slot = new_slot
        self._numbers = itertools.count()
        self._reporters: dict[int, set[int]] = {}  # for each unsettled death
        self._unclaimed: set[tuple[Id, Id]] = set()

    def new_id(self) -> Id:
        return self.me, next(self._numbers)

    def new_remote(self, owner: int) -> tuple[Id, Id]:
        """The ids of an RRef that `remote` is about to create on another worker, and of its first fork."""
        rref, fork = self.new_id(), self.new_id()
        self.held[fork] = rref, owner
        return rref, fork

    def expect(self, rref: Id) -> S:
        """The slot of an RRef that `remote` is about to create on this worker."""
        return self._entry(rref).slot

    def create(self, rref: Id, fork: Id | None) -> S:
        """The request for a value has reached its owner, from a worker that is not gone."""
        entry = self._entry(rref)
        entry.created = True
        if fork:
            self._announce(rref, fork, fork[0])
        else:
            self._release_if_unused(rref, entry)
        return entry.slot

    def share(self, rref: Id, owner: int, slot: S | None, receiver: int) -> Id:
        """A new fork, for a message to `receiver`. Only the owner has the slot."""
        fork = self.new_id()
        if receiver in self.gone or owner in self.gone:
            return fork
        if slot is None:
            self.outbox[owner].append(_Announce(rref, fork, receiver))
        else:
            if rref not in self.entries:
                self.entries[rref] = _Entry(slot, created=True)
            self.entries[rref].holders[fork] = receiver
        return fork

    def adopt(self, rref: Id, owner: int, fork: Id) -> S | None:
        """A reference has arrived, from a worker that is not gone. The owner trades the fork for the slot."""
        if owner != self.me:
            self.held[fork] = rref, owner
            return None
        slot = self._entry(rref).slot
        self._drop(rref, fork)
        return slot

    def drop(self, fork: Id) -> None:
        """This worker has deleted a reference."""
        rref, owner = self.held.pop(fork)
        if owner not in self.gone:
            self.outbox[owner].append(_Drop(rref, fork))

    def add_worker(self, worker: int) -> None:
        """A worker has joined. It may be sent references only once all the others have added it."""
        if worker not in self.gone:
            for dead, cause in self.gone.items():
                self.outbox[worker] += _Lost(dead, cause), _Reported(dead)
                # It may send references to the dead until it hears, so a settled death waits for it again.
                self._reporters.setdefault(dead, set(self._others))
            self._others.add(worker)

    def lose(self, dead: int, cause: str) -> None:
        """A worker has died or left."""
        if dead in self.gone:
            return
        self.gone[dead] = cause
        self.newly_gone.append(dead)
        self._others.discard(dead)
        self.outbox.pop(dead, None)
        self._reporters[dead] = set()
        for rref, entry in self.entries.items():
            self._unclaimed.update((rref, fork) for fork in entry.holders if fork[0] == dead)
        for worker in self._others:
            self.outbox[worker].append(_Lost(dead, cause))
        for fork, (rref, owner) in self.held.items():
            if fork[0] == dead and owner not in self.gone:
                self.outbox[owner].append(_Claim(rref, fork))
        for worker in self._others:
            self.outbox[worker].append(_Reported(dead))
        self._settle()

    def receive(self, sender: int, updates: Iterable[Update]) -> None:
        if sender in self.gone:
            return
        for update in updates:
            if isinstance(update, _Drop):
                self._drop(update.rref, update.fork)
            elif isinstance(update, _Announce):
                self._announce(update.rref, update.fork, update.holder)
            elif isinstance(update, _Lost):
                self.reported_gone.add(update.worker)
                self.lose(update.worker, update.cause)
            elif isinstance(update, _Claim):
                self._unclaimed.discard((update.rref, update.fork))
                self._announce(update.rref, update.fork, sender)
            elif update.worker in self._reporters:
                self._reporters[update.worker].add(sender)
                self._settle()

    def _entry(self, rref: Id) -> _Entry[S]:
        entry = self.entries.get(rref)
        if entry is None:
            entry = self.entries[rref] = _Entry(self._new_slot(), created=False)
        return entry

    def _announce(self, rref: Id, fork: Id, holder: int) -> None:
        entry = self._entry(rref)
        if fork in entry.dropped_early:
            entry.dropped_early.remove(fork)
            self._release_if_unused(rref, entry)
        else:
            entry.holders[fork] = holder

    def _drop(self, rref: Id, fork: Id) -> None:
        entry = self._entry(rref)
        if entry.holders.pop(fork, None) is None:
            entry.dropped_early.add(fork)
        else:
            self._release_if_unused(rref, entry)

    def _release_if_unused(self, rref: Id, entry: _Entry[S]) -> None:
        if entry.created and not entry.holders:
            self.released.append(self.entries.pop(rref).slot)

    def _settle(self) -> None:
        # All deaths settle together: one worker may have passed on, and then died, what it got from another.
        if not all(self._others <= reporters for reporters in self._reporters.values()):
            return
        for rref, entry in list(self.entries.items()):
            entry.holders = {
                fork: holder
                for fork, holder in entry.holders.items()
                if holder not in self.gone and (rref, fork) not in self._unclaimed
            }
            entry.dropped_early = {fork for fork in entry.dropped_early if fork[0] not in self.gone}
            if not entry.created and rref[0] in self.gone:
                entry.created = True
                self.orphans.append((entry.slot, rref[0]))
            self._release_if_unused(rref, entry)
        self._reporters.clear()
        self._unclaimed.clear()
