"""Diagnosis on op logs made of plain data: no group exists, and no op ever reaches the engine."""

import contextlib
import os
import time
from dataclasses import dataclass, field

import msgspec
import pytest

from shoal._diagnosis import overview, stacks
from shoal._diagnosis.jobs import find_jobs
from shoal._diagnosis.monitor import Monitor
from shoal._diagnosis.oplog import OpRecord
from shoal._diagnosis.reports import Query
from shoal._mesh.node import Node
from shoal._signature import Signature
from tests.support.ranks import wait_until

SUM = Signature("all_reduce", "float32", 4, (8,), "sum")
BARRIER = Signature("barrier")
SPEED = 10  # an op's idle time runs this much faster than the clock, so that probes come soon


@dataclass
class PlainLog:
    id: int
    name: str
    members: list
    ranks: list
    rank: int
    job: int = 7
    timeout_s: float = 1e6
    foreign: bool = False
    fault: object = None
    ops: list = field(default_factory=list)
    failed_ops: dict = field(default_factory=dict)

    def pending(self):
        waiting = [op for op in self.ops if op.end_ns is None and not self.fault and op.id not in self.failed_ops]
        return [msgspec.structs.replace(op, idle_s=1 + SPEED * (time.time_ns() - op.start_ns) / 1e9) for op in waiting]

    def recent(self, limit):
        return self.ops[-limit:]

    def parted(self):
        return []

    def counts(self):
        collectives = [op for op in self.ops if op.number]
        return len(collectives), sum(op.end_ns is not None for op in collectives)

    def fail(self, fault):
        self.fault = fault

    def fail_op(self, op_id, fault):
        self.failed_ops[op_id] = fault


class Job:
    """Three linked nodes in this process."""

    def __init__(self, closer):
        self.nodes = [Node() for _ in range(3)]
        self.monitors = [Monitor.of(node) for node in self.nodes]
        for node in self.nodes:
            closer.callback(node.close)
            for rank, other in enumerate(self.nodes):
                peer = node.peers.add(other.me.info, None)
                peer.rank = rank
                node.connect(peer)
        wait_until(lambda: all(peer.link == "up" for node in self.nodes for peer in node.peers))
        self._ops = 0

    def group(self, group_id, name, ranks):
        """Each member's log, by global rank."""
        logs = {}
        for index, rank in enumerate(ranks):
            members = [self.nodes[rank].peers.find(self.nodes[other].me.id) for other in ranks]
            logs[rank] = PlainLog(group_id, name, members, ranks, index)
            self.call(rank, "open", logs[rank])
        return logs

    def call(self, rank, method, *arguments):
        self.nodes[rank].loop.call(getattr(self.monitors[rank], method), *arguments)

    def start(self, log, signature, site, **fields):
        self._ops += 1
        number = None if signature.kind in ("send", "recv") else log.counts()[0] + 1
        fields = {"number": number, "waiters": [1], **fields}
        log.ops.append(OpRecord(self._ops, signature, log.id, log.name, site, time.time_ns(), **fields))
        self.call(log.ranks[log.rank], "on_stall")
        return self._ops


@pytest.fixture
def job(monkeypatch):
    monkeypatch.setattr(stacks, "find_free_agents", lambda known: [])  # the threads of this process are not the job's
    with contextlib.ExitStack() as closer:
        yield Job(closer)


def fault_of(logs):
    wait_until(lambda: all(log.fault for log in logs))
    assert all(log.fault == logs[0].fault for log in logs)
    return logs[0].fault


def test_a_mismatch_names_the_odd_rank_and_each_side(job):
    world = job.group(1, "world", [0, 1, 2])
    first = job.start(world[0], SUM, "train.py:4")
    job.start(world[1], SUM, "train.py:4")
    job.start(world[2], Signature("broadcast", "int64", 8, (1,), root=0), "train.py:2", root=0)
    job.call(0, "on_mismatch", world[0], first, world[0].members[2])
    fault = fault_of(list(world.values()))
    assert (fault.kind, fault.ranks) == ("Mismatch", [2])
    assert fault.text.splitlines()[:3] == [
        'the ranks of group "world" disagree at collective 1',
        "  ranks 0-1  all_reduce float32[8]      train.py:4",
        "  rank 2     broadcast int64[1] root=0  train.py:2",
    ]


def test_splits_that_do_not_fit_are_found_from_the_signatures(job):
    world = job.group(1, "world", [0, 1, 2])
    splits = [(1, 1, 1, 1, 1, 1), (5, 1, 7, 1, 1, 1), (1, 1, 1, 1, 1, 1)]
    ops = [job.start(world[rank], Signature("all_to_all", "int8", 1, splits[rank]), "moe.py:9") for rank in world]
    job.call(0, "on_mismatch", world[0], ops[0], world[0].members[1])
    fault = fault_of(list(world.values()))
    assert fault.ranks == [1]
    assert "all_to_all int8 sends [5, 1, 7] receives [1, 1, 1]" in fault.text


def test_a_cycle_across_groups_is_a_deadlock(job):
    left, right = job.group(1, "left", [0, 1]), job.group(2, "right", [0, 1])
    job.start(left[0], SUM, "train.py:10")
    job.start(right[1], BARRIER, "train.py:20")
    fault = fault_of([*left.values(), *right.values()])
    assert (fault.kind, fault.ranks) == ("Deadlock", [0, 1])
    assert fault.text.splitlines()[1:3] == [
        '  rank 0  all_reduce float32[8] (collective 1) of group "left"  train.py:10  waits for rank 1',
        '  rank 1  barrier (collective 1) of group "right"               train.py:20  waits for rank 0',
    ]


def test_a_late_rank_is_a_timeout_and_no_deadlock(job):
    pair = job.group(1, "pair", [0, 2])
    pair[0].timeout_s = 15  # past the probes that would have confirmed a cycle
    job.start(pair[0], BARRIER, "train.py:7")
    fault = fault_of(list(pair.values()))
    assert (fault.kind, fault.ranks) == ("Timeout", [2])


def test_a_recv_posted_ahead_fails_alone_when_its_sender_leaves(job):
    pair = job.group(1, "pair", [1, 2])
    recv = job.start(pair[1], Signature("recv", "int8", 1, (4,)), "train.py:3", peer=2, waiters=[])
    job.call(2, "leave", pair[2], None)
    assert wait_until(lambda: pair[1].failed_ops)[recv].ranks == [2]
    assert pair[1].fault is None


def test_status_says_who_waits_for_whom(job):
    world = job.group(1, "world", [0, 1, 2])
    for rank in world:
        job.start(world[rank], SUM, "train.py:27", end_ns=time.time_ns() + (3 - rank) * 10**9, waiters=[])
    for rank in (0, 1):
        job.start(world[rank], BARRIER, "caf\udce9.py:31")  # as Python reads a file name that is not UTF-8
    (found,) = [each for each in find_jobs(str(os.getpid()), 10, Query(history=16)) if each.id == "00000000"]
    summary = overview.summarize(found)
    assert [(rank["state"], rank["call"], rank["line"], rank["waits_for"]) for rank in summary["ranks"]] == [
        ("waiting", "barrier (collective 2)", "caf\udce9.py:31", [2]),
        ("waiting", "barrier (collective 2)", "caf\udce9.py:31", [2]),
        ("running", "after all_reduce float32[8] (collective 1)", "train.py:27", []),
    ]
    assert summary["slowest"] is None  # one late call is no evidence
    assert "The job now waits for rank 2." in overview.render(summary)
