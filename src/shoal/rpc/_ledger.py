"""Decides how long the value behind an RRef lives. A state machine with no I/O.

Every reference away from the owner is a *fork*, named by the worker that issued it. The owner pins a value
until it has been created and no fork is left. Workers tell owners about forks in *notes*, which may take any
time but keep their order between two workers. The messages that carry references keep no order at all.

The sender of a reference, not its receiver, announces the new fork. Its own fork can be dropped only in a
later note, so some ancestor of every live fork is always on the owner's books, and nobody waits for an
acknowledgement. A drop that overtakes its announcement is remembered until that arrives.

A death can lose an announcement, or the reference that was announced. So each survivor accepts nothing more
from the dead worker, claims the forks that it did get from it, and reports that it has done so. Once all
have reported, owners *settle*: they drop what the dead held, and what they issued and nobody claimed.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

Id = tuple[int, int]  # the worker that made it, and a number
Note = tuple[Any, ...]
S = TypeVar("S")

_ANNOUNCE, _DROP, _LOST, _CLAIM, _REPORTED = range(5)


class _Entry(Generic[S]):
    __slots__ = ("created", "dropped_early", "holders", "slot")

    def __init__(self, slot: S, created: bool) -> None:
        self.slot = slot
        self.created = created
        self.holders: dict[Id, int] = {}
        self.dropped_early: set[Id] = set()


class Ledger(Generic[S]):
    """One worker's books. A *slot* is where a value is, or will be, kept. The caller provides the locking.

    The caller empties `outbox`, `released` (slots no longer pinned), `orphans` (slots whose creator died
    before it asked for the value) and `news` (workers newly known to be gone).
    """

    def __init__(self, me: int, others: Iterable[int], new_slot: Callable[[], S]) -> None:
        self.me = me
        self.entries: dict[Id, _Entry[S]] = {}
        self.held: dict[Id, tuple[Id, int]] = {}  # this worker's forks, each with its RRef and owner
        self.gone: dict[int, str] = {}  # and why
        self.reported_gone: set[int] = set()  # those that another worker has said are gone
        self.outbox: defaultdict[int, list[Note]] = defaultdict(list)
        self.released: list[S] = []
        self.orphans: list[tuple[S, int]] = []
        self.news: list[int] = []
        self._others = set(others)
        self._new_slot = new_slot
        self._numbers = itertools.count()
        self._reporters: dict[int, set[int]] = {}  # for each unsettled death
        self._unclaimed: set[tuple[Id, Id]] = set()

    def new_id(self) -> Id:
        return self.me, next(self._numbers)

    def order(self, owner: int) -> tuple[Id, Id]:
        """The names of a value that another worker is about to be asked for, and of the first fork."""
        rref, fork = self.new_id(), self.new_id()
        self.held[fork] = rref, owner
        return rref, fork

    def expect(self, rref: Id) -> S:
        """The slot of a value that this worker is about to ask itself for."""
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
            self.outbox[owner].append((_ANNOUNCE, rref, fork, receiver))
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
        """This worker has let go of a reference."""
        rref, owner = self.held.pop(fork)
        if owner not in self.gone:
            self.outbox[owner].append((_DROP, rref, fork))

    def meet(self, worker: int) -> None:
        """A worker has joined. It may be sent references only once all the others have met it."""
        if worker not in self.gone:
            for dead, cause in self.gone.items():
                self.outbox[worker] += (_LOST, dead, cause), (_REPORTED, dead)
                # It may send references to the dead until it hears, so a settled death waits for it again.
                self._reporters.setdefault(dead, set(self._others))
            self._others.add(worker)

    def lose(self, dead: int, cause: str) -> None:
        """A worker has died or left."""
        if dead in self.gone:
            return
        self.gone[dead] = cause
        self.news.append(dead)
        self._others.discard(dead)
        self.outbox.pop(dead, None)
        self._reporters[dead] = set()
        for rref, entry in self.entries.items():
            self._unclaimed.update((rref, fork) for fork in entry.holders if fork[0] == dead)
        for worker in self._others:
            self.outbox[worker].append((_LOST, dead, cause))
        for fork, (rref, owner) in self.held.items():
            if fork[0] == dead and owner not in self.gone:
                self.outbox[owner].append((_CLAIM, rref, fork))
        for worker in self._others:
            self.outbox[worker].append((_REPORTED, dead))
        self._settle()

    def receive(self, sender: int, notes: Iterable[Note]) -> None:
        if sender in self.gone:
            return
        for kind, *fields in notes:
            if kind == _DROP:
                self._drop(*fields)
            elif kind == _ANNOUNCE:
                self._announce(*fields)
            elif kind == _LOST:
                self.reported_gone.add(fields[0])
                self.lose(*fields)
            elif kind == _CLAIM:
                rref, fork = fields
                self._unclaimed.discard((rref, fork))
                self._announce(rref, fork, sender)
            elif fields[0] in self._reporters:
                self._reporters[fields[0]].add(sender)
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
