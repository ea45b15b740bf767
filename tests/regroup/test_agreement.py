"""Drives the protocol through any order of messages, deaths, suspicions and splits."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal._membership.agreement import Agreement, CutOff, Send, World


class Simulation:
    """Members on hosts, and all that is on its way between them. Any of it may arrive next."""

    def __init__(self, hosts, seed=0, kind=Agreement):
        self.random = random.Random(seed)
        self.kind = kind
        self.hosts = {f"m{number}": host for number, host in enumerate(hosts)}
        first = World(0, tuple(self.hosts))
        self.members = {name: kind(name, first) for name in self.hosts}
        self.living = list(self.members)
        self.formed = {0: first}
        self.newcomers = []
        self.pending = []  # (receiver, sender, a message, or "loss", "word", "death" or "goodbye")

    def call(self, name, event, *arguments):
        if name not in self.living:
            return
        member = self.members[name]
        getattr(member, event)(*arguments)
        while member.actions:
            match member.actions.pop(0):
                case Send(to, message):
                    self.pending += [(other, name, message) for other in to]
                case CutOff(other):
                    self.pending.append((other, name, "word" if self.are_near(name, other) else "loss"))
        if not member.regrouping:
            self.check(member.world)

    def check(self, world):
        """The worlds that form are one line of descent."""
        assert self.formed.setdefault(world.epoch, world) == world
        line = [self.formed[epoch].members for epoch in sorted(self.formed)]
        for before, after in itertools.pairwise(line):
            stayed = [name for name in before if name in after]
            assert list(after[: len(stayed)]) == stayed
            assert set(after) - set(before) <= set(self.newcomers)
        for name in self.members:
            assert [here for here, _ in itertools.groupby(name in members for members in line)].count(True) < 2

    def are_near(self, one, other):
        return self.hosts[one] == self.hosts[other]

    def regroup(self, name):
        if not self.members[name].regrouping:
            waiting = [new for new in self.newcomers if not self.members[new].world.members]
            waiting = [new for new in waiting if new not in self.members[name].gone]
            self.call(name, "open", self.random.choice(waiting) if waiting else None)

    def kill(self, name, orderly=False):
        self.living.remove(name)
        for other in self.living:
            self.pending.append((other, name, "loss"))
            if self.are_near(name, other):
                self.pending.append((other, name, "death"))
            if orderly and other not in self.members[name].gone:
                self.pending.append((other, name, "goodbye"))

    def split(self, side):
        for one, other in itertools.product(side, set(self.members) - set(side)):
            self.pending += [(one, other, "loss"), (other, one, "loss")]
        self.pending.sort(key=lambda item: item[:2])  # sets have no order, and a seed must replay

    def add_newcomer(self):
        name = f"n{self.random.randrange(1000):03}-{len(self.members)}"
        self.hosts[name] = self.random.choice(sorted(self.hosts.values()))
        self.members[name] = self.kind(name, None)
        for other in self.members.keys() - {name, *self.living}:
            self.pending.append((name, other, "loss"))
        self.living.append(name)
        self.newcomers.append(name)

    def deliver(self, asleep=()):
        ready = [at for at, (receiver, _, _) in enumerate(self.pending) if receiver not in asleep]
        if not ready:
            return False
        receiver, sender, what = self.pending.pop(self.random.choice(ready))
        if what == "death" and (receiver, sender, "word") in self.pending:
            self.call(receiver, "fenced_by", sender)
        events = {"loss": "lose", "word": "fenced_by", "death": "confirm_death", "goodbye": "confirm_death"}
        self.call(receiver, *((events[what], sender) if isinstance(what, str) else ("receive", sender, what)))
        return True

    def settle(self, asleep=()):
        """Delivers all, while each member calls regroup when its world fails."""
        while True:
            while self.deliver(asleep):
                pass
            troubled = [
                name
                for name in self.living
                if name not in asleep
                and not (member := self.members[name]).regrouping
                and (member.votes or len(member.kept) < len(member.world.members))
            ]
            if not troubled:
                return
            self.regroup(self.random.choice(troubled))

    def going_on(self):
        return {name: self.members[name].world.members for name in self.living if not self.members[name].regrouping}

    def run(self, faults):
        asleep = set()
        for fault in faults:
            if not self.living:
                break
            name = self.random.choice(self.living)
            match fault:
                case "kill" | "exit":
                    self.kill(name, orderly=fault == "exit")
                case "kill most":  # which is how a side that was left out could come to a majority
                    self.settle(asleep)
                    for other in [other for other in self.living if other not in asleep]:
                        if self.random.random() < 0.8:
                            self.kill(other)
                case "suspect":
                    self.pending += [
                        (name, other, "loss") for other in [self.random.choice(self.living)] if other != name
                    ]
                case "split":
                    self.split(self.random.sample(self.living, self.random.randint(1, len(self.living))))
                case "freeze":
                    asleep.add(name)
                    self.pending += [(other, name, "loss") for other in self.living if other != name]
                case "join":
                    self.add_newcomer()
            for _ in range(self.random.choice([0, 3, 10, 30, 150])):
                if self.living and self.random.random() < 0.2:
                    if (caller := self.random.choice(self.living)) not in asleep:
                        self.regroup(caller)
                else:
                    self.deliver(asleep)
        self.settle()


FAULTS = ["kill", "kill most", "exit", "suspect", "split", "freeze", "join"]
SEEDS = st.integers(0, 2**32)


@settings(max_examples=400)
@given(st.lists(st.integers(0, 2), min_size=2, max_size=6), st.lists(st.sampled_from(FAULTS), max_size=8), SEEDS)
def test_at_most_one_side_goes_on_and_every_other_member_learns_that_it_cannot(hosts, faults, seed):
    for variant in range(4):
        job = Simulation(hosts, seed + variant)
        job.run(faults)
        going_on = job.going_on()
        assert all(set(members) == going_on.keys() for members in going_on.values())
        for name in set(job.living) - going_on.keys():
            assert job.members[name].is_stuck or not job.members[name].world.members


@settings(max_examples=200)
@given(st.integers(2, 8), st.lists(st.sampled_from(["kill", "exit", "none"]), max_size=7), SEEDS)
def test_on_one_host_all_who_live_go_on_however_many_die_and_whenever(size, faults, seed):
    job = Simulation([0] * size, seed)
    job.run(faults)
    assert job.going_on() == dict.fromkeys(job.living, tuple(job.living))


@given(st.integers(2, 8), st.data(), SEEDS)
def test_after_a_clean_split_the_majority_goes_on(size, data, seed):
    job = Simulation(range(size), seed)
    side = data.draw(st.lists(st.sampled_from(job.living), min_size=1, max_size=size - 1, unique=True))
    for one, other in itertools.permutations(job.living, 2):
        if (one in side) != (other in side):
            job.call(one, "lose", other)
    job.settle()
    sides = [tuple(name for name in job.living if (name in side) == inside) for inside in (True, False)]
    assert job.going_on() == {name: names for names in sides if 2 * len(names) > size for name in names}


@given(st.integers(1, 5), st.integers(1, 3), SEEDS)
def test_each_regroup_lets_one_newcomer_in_behind_the_others(size, newcomers, seed):
    job = Simulation([0] * size, seed)
    for _ in range(newcomers):
        job.add_newcomer()
    for joined in range(1, newcomers + 1):
        job.regroup("m0")
        job.settle()
        assert [len(members) for members in job.going_on().values()] == [size + joined] * (size + joined)


class IgnoresFencing(Agreement):
    def fenced_by(self, member):
        self.lose(member)


def wake_after_the_others_went_on_and_died(kind):
    job = Simulation([0, 0, 0], kind=kind)
    job.call("m1", "lose", "m0")
    job.settle(asleep={"m0"})
    job.kill("m1")
    job.kill("m2")
    job.settle()
    return job


def test_a_member_that_wakes_to_find_the_others_dead_does_not_go_on_alone():
    assert wake_after_the_others_went_on_and_died(Agreement).members["m0"].is_stuck
    with pytest.raises(AssertionError):  # so the simulation can tell
        wake_after_the_others_went_on_and_died(IgnoresFencing)
