"""What the ranks of these tests do."""

import itertools
import time

import torch
import torch.distributed as dist

from shoal._diagnosis.jobs import Job
from shoal._diagnosis.oplog import OpRecord
from shoal._diagnosis.reports import GroupReport, Member, Report
from shoal._diagnosis.totals import LineTotals, Totals
from shoal._mesh.peer import PeerInfo
from shoal._signature import Signature

MARKUP = '<img src=x onerror="document.title=1">\\"\n{a="b"}'


def train(rank, slow=None):
    gradients = torch.ones(1 << 18)
    for _ in itertools.count():
        time.sleep(0.25 if rank == slow else 0.05)
        dist.all_reduce(gradients, dist.ReduceOp.MAX)
        dist.broadcast(torch.ones(4), 0)


def deadlock(rank):
    pair = dist.new_group([0, 1])
    dist.all_reduce(torch.ones(4))
    if rank == 0:
        dist.barrier(pair)
    dist.broadcast(torch.ones(4), 0)


def call_from_an_odd_file(rank):
    group = dist.new_group(group_desc=MARKUP)
    exec(
        compile("for _ in range(7): dist.barrier(group)", f"{MARKUP}\udcff.py", "exec"), {"dist": dist, "group": group}
    )


def simulated(size, absent, late, lines=3):
    """A job on hosts of 8 ranks, in which `late` has been slow, and all now wait for `absent`, which is silent."""
    peers = [PeerInfo(f"{rank:07x}".ljust(32, "0"), f"node{rank // 8:03}", 4000 + rank) for rank in range(size)]
    job = Job({peer.id: Member(rank, peer) for rank, peer in enumerate(peers)})
    group = GroupReport(33, members={peer.id: rank for rank, peer in enumerate(peers)})
    call, second = Signature("all_reduce", "float32", 4, (1 << 20,), "sum"), 10**9
    for rank in set(range(size)) - {absent}:
        ops = [
            OpRecord(n, call, 1, "world", "train.py:41", n * second + (rank == late) * second // 2, n)
            for n in range(1, 34)
        ]
        for op in ops[:-1]:
            op.end_ns = op.id * second + second * 6 // 10
        ops[-1].waiters, ops[-1].idle_s = [1], 15
        totals = [
            LineTotals(f"train.py:{41 + n}", "all_reduce", 32, 32 << 22, 16 / (n + 1) ** 3, 3.2) for n in range(lines)
        ]
        report = Report(peers[rank], rank, 48 * second, "5c1e09a7" * 2, ["train.py"], groups={1: group})
        report.pending, report.history, report.totals = ops[-1:], ops, Totals(48, totals)
        report.silent = {peers[absent].id: 15.0}
        job.add(report)
    return job
