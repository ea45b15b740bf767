"""Collectives that compete for the engine's memory budget. Each claims more than all of it for every pass."""

import random
import time

import numpy as np
import pytest

from shoal._collectives.all_reduce import open_with_barrier
from shoal._collectives.plan import buffer, peer
from shoal._collectives.topology import Topology
from shoal._core import engine
from tests.core.engines import addresses, all_reduce_plan, compile_plan, linked_engines

OVER_BUDGET = 64 << 20
PRIORITY_TIMEOUT_S = 0.05
COUNT = 100_000


def start_all_reduce(core, size, rank, channel, count=COUNT):
    x = np.arange(count) + rank
    return core.start(channel, all_reduce_plan(size, rank, count, OVER_BUDGET), addresses(x)), x


@pytest.mark.parametrize("transport", ["shared", "tcp"])
@pytest.mark.parametrize("seed", range(3))
def test_ranks_that_start_their_groups_in_different_orders_finish_them_all(transport, seed):
    chance, channels = random.Random(seed), range(1, 9)
    starts = [(rank, channel) for rank in range(3) for channel in channels] * 2
    chance.shuffle(starts)
    with linked_engines(3, transport, channels) as engines:
        started = [(rank, *start_all_reduce(engines[rank], 3, rank, channel)) for rank, channel in starts]
        for rank, op, x in started:
            assert engines[rank].wait(op, 30) == 0
            assert np.array_equal(x, 3 * np.arange(COUNT) + 3)


@pytest.mark.parametrize("lone", [1, 5])
def test_busy_groups_do_not_starve_another_whatever_its_id(lone):
    busy, queued = [2, 3, 4], 30
    with linked_engines(2, "shared", [lone, *busy]) as engines:
        started = [[start_all_reduce(engines[0], 2, 0, channel) for channel in busy for _ in range(queued)]]
        started[0].append(start_all_reduce(engines[0], 2, 0, lone, 40 * COUNT))
        started.append([start_all_reduce(engines[1], 2, 1, lone, 40 * COUNT)])
        started[1] += [start_all_reduce(engines[1], 2, 1, channel) for _ in range(queued) for channel in busy]
        assert all(core.wait(op, 30) == 0 for core, ops in zip(engines, started, strict=True) for op, _ in ops)
        (record,) = engines[0].history(1000, lone)
        overtakers = [r for r in engines[0].history(1000) if r.end_ns < record.end_ns]
        assert len(overtakers) < queued


def test_stuck_groups_are_let_over_the_budget_one_by_one_and_block_no_other():
    """Rank 1 joins each opening, and never sends the data. Rank 0 marks a buffer as its pass begins."""
    builders = [open_with_barrier(Topology.of([0, 0]), rank) for rank in range(2)]
    builders[0].step(buffer(0), [buffer(1)], 8, 8)
    builders[0].next_stage()
    builders[0].step(buffer(2), [peer(1)], 8, 8)
    waiting, absent = compile_plan(builders[0].plan(8), OVER_BUDGET), compile_plan(builders[1].plan(8))
    stuck, healthy = range(8, 0, -1), 9
    marks, one, unused = np.zeros(len(stuck), np.int64), np.ones(1, np.int64), np.zeros(1, np.int64)
    with linked_engines(2, "shared", [*stuck, healthy]) as engines:
        began, ops = time.monotonic(), []
        for at, channel in enumerate(stuck):
            ops.append(engines[0].start(channel, waiting, addresses(marks[at:], one, unused)))
            assert engines[1].run(channel, absent, ()) == 0
            engines[0].poll()
            assert marks.sum() <= 1 + (time.monotonic() - began) / PRIORITY_TIMEOUT_S
        started = [start_all_reduce(core, 2, rank, healthy) for rank, core in enumerate(engines)]
        assert [core.wait(op, 30) for core, (op, _) in zip(engines, started, strict=True)] == [0, 0]
        assert marks.all() and time.monotonic() - began >= len(stuck) * PRIORITY_TIMEOUT_S
        assert {op.outcome for op in ops} == {engine.PENDING}
        assert [record.id for record in engines[0].pending(stuck[0])] == [ops[0].id]
