"""Drives the RRef state machine through random orders of delayed messages, joins and deaths."""

import random
from collections import Counter, defaultdict, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.rpc._refcount import RefCounter


class Value:
    """A slot. The simulation checks that all references to one RRef meet the same one."""


class World:
    """Updates keep their order between two workers, other messages keep none, and a death loses any of both."""

    def __init__(self, rng, size, counter=RefCounter):
        self.rng, self.kind = rng, counter
        self.counters = {me: counter(me, set(range(size)) - {me}, Value) for me in range(size)}
        self.size = size
        self.dead = set()
        self.references = []  # (holder, rref, owner, fork, slot)
        self.messages = []  # (sender, receiver, rref, owner, fork, is_remote)
        self.updates = defaultdict(deque)
        self.values = {}
        self.seen = Counter()

    def live(self):
        return [me for me in self.counters if me not in self.dead]

    def take(self, items):
        return items.pop(self.rng.randrange(len(items)))

    def same_value(self, rref, slot):
        assert self.values.setdefault(rref, slot) is slot, "the value was freed while a reference lived"

    def make(self):
        me, owner = self.rng.choice(self.live()), self.rng.choice(list(self.counters))
        counter, fork, slot = self.counters[me], None, None
        if me != owner:
            rref, fork = counter.new_remote(owner)
        elif self.rng.random() < 0.5:
            rref = counter.new_id()
            self.same_value(rref, slot := counter.expect(rref))
        else:
            rref = counter.new_id()
            self.same_value(rref, slot := Value())
            self.references.append((me, rref, owner, None, slot))
            return
        self.references.append((me, rref, owner, fork, slot))
        self.messages.append((me, owner, rref, owner, fork, True))

    def share(self):
        if self.references:
            me, rref, owner, _, slot = self.rng.choice(self.references)
            receiver = self.rng.choice(list(self.counters))
            fork = self.counters[me].share(rref, owner, slot, receiver)
            self.messages.append((me, receiver, rref, owner, fork, False))

    def drop(self):
        if self.references:
            me, _, _, fork, _ = self.take(self.references)
            if fork:
                self.counters[me].drop(fork)

    def deliver(self):
        if not self.messages:
            return
        sender, me, rref, owner, fork, is_remote = self.take(self.messages)
        counter = self.counters[me]
        if me in self.dead or sender in counter.gone:
            return
        self.seen["from the dead"] += sender in self.dead
        if is_remote:
            self.same_value(rref, counter.create(rref, fork))
            return
        if slot := counter.adopt(rref, owner, fork):
            self.same_value(rref, slot)
        self.references.append((me, rref, owner, None if slot else fork, slot))

    def update(self):
        for me in self.live():
            for receiver, updates in self.counters[me].outbox.items():
                self.updates[me, receiver] += updates
            self.counters[me].outbox.clear()
        if links := [link for link, updates in self.updates.items() if updates and link[1] not in self.dead]:
            sender, me = self.rng.choice(links)
            queue = self.updates[sender, me]
            self.counters[me].receive(sender, [queue.popleft() for _ in range(min(2, len(queue)))])
        return bool(links)

    def kill(self):
        if len(self.live()) > 2:
            self.dead.add(victim := self.rng.choice(self.live()))
            self.references = [reference for reference in self.references if reference[0] != victim]
            self.messages = [m for m in self.messages if m[0] != victim or self.rng.random() < 0.8]
            for (sender, _), queue in self.updates.items():
                while sender == victim and queue and self.rng.random() < 0.7:
                    queue.pop()

    def notice(self):
        if self.dead:
            self.counters[self.rng.choice(self.live())].lose(self.rng.choice(sorted(self.dead)), "died")

    def join(self):
        newcomer = len(self.counters)
        for me in self.live():
            self.counters[me].add_worker(newcomer)
        self.counters[newcomer] = self.kind(newcomer, list(self.counters), Value)

    def check_nothing_is_freed_early(self):
        """A reference away from the owner needs the owner's books to have, or to be yet to get, its value."""
        for _, rref, owner, fork, _ in self.references:
            if fork and owner not in self.dead and rref in self.values:
                entry = self.counters[owner].entries.get(rref)
                assert entry, "the value was freed while a reference lived"
                self.same_value(rref, entry.slot)
        for me in self.live():
            self.seen["drops that came first"] += any(e.dropped_early for e in self.counters[me].entries.values())
            self.seen["orphans"] += len(self.counters[me].orphans)

    def quiesce(self):
        while self.messages:
            self.deliver()
        for me in self.live():
            for dead in self.dead:
                self.counters[me].lose(dead, "died")
        while self.update():
            self.check_nothing_is_freed_early()

    def run(self, steps):
        moves = [self.make, self.share, self.drop, self.deliver, self.update, self.kill, self.notice, self.join]
        weights = [self.rng.uniform(0.2, 1) * weight for weight in (2, 8, 6, 10, 10, 0.6, 1.5, 0.15)]
        for move in self.rng.choices(moves, weights, k=steps):
            move()
            self.check_nothing_is_freed_early()
        self.quiesce()
        for me in self.live():  # exactly the values that others refer to are pinned, and none is awaited
            wanted = {rref for _, rref, owner, fork, _ in self.references if fork and owner == me}
            assert set(self.counters[me].entries) == wanted, "a value leaked"
            assert all(entry.created for entry in self.counters[me].entries.values())
        while self.references:
            self.drop()
        self.quiesce()
        for me in self.live():
            assert not self.counters[me].entries and not self.counters[me].held, "a value leaked"


@settings(max_examples=600)
@given(seed=st.integers(0, 2**32), size=st.integers(2, 6), steps=st.integers(20, 250))
def test_no_order_of_messages_and_deaths_frees_early_or_leaks(seed, size, steps):
    World(random.Random(seed), size).run(steps)


@pytest.mark.long
def test_fifty_thousand_more_orders():
    for seed in range(50_000):
        World(random.Random(seed), 2 + seed % 5).run(120)


def test_what_a_newcomer_sends_to_a_worker_that_had_died_before_it_came_is_freed():
    owner = RefCounter(0, [1], Value)
    owner.lose(1, "died")
    owner.add_worker(2)
    newcomer = RefCounter(2, [0, 1], Value)
    rref, fork = newcomer.new_remote(0)
    owner.create(rref, fork)
    newcomer.share(rref, 0, None, 1)
    newcomer.drop(fork)
    newcomer.receive(0, owner.outbox[2])
    owner.receive(2, newcomer.outbox[0])
    assert not owner.entries


def test_the_simulation_reaches_the_hard_cases():
    seen = Counter()
    for seed in range(60):
        world = World(random.Random(seed), 5)
        world.run(150)
        seen += world.seen
    assert set(seen) == {"from the dead", "drops that came first", "orphans"}


class Hasty(RefCounter):
    def _settle(self):
        self._reporters.clear()
        super()._settle()


class Forgetful(RefCounter):
    def _settle(self):
        self._unclaimed.clear()
        super()._settle()


@pytest.mark.parametrize(("counter", "fault"), [(Hasty, "freed while|leaked"), (Forgetful, "leaked")])
def test_the_simulation_catches_a_faulty_protocol(counter, fault):
    with pytest.raises(AssertionError, match=fault):
        for seed in range(300):
            World(random.Random(seed), 5, counter).run(150)
