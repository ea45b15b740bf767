"""Hooks and the flight recorder must give each collective the same number and, where both can, the same signature."""

import random

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from shoal._bench.watching import simulate_traffic
from shoal._watch import watcher
from tests.backend.calls import all_gather_single
from tests.faults.trials import waits
from tests.watch.jobs import GLOO, Watched, finish, on_each_backend


@waits(4)
@on_each_backend
def test_hooks_and_recorder_agree_on_any_sequence_of_calls(on):
    def main(rank):
        chance, size = random.Random(1), on.size
        calls = [
            dist.all_reduce,
            lambda x: dist.all_reduce(x, async_op=True).wait(),
            lambda x: dist.broadcast(x, 1),
            lambda x: dist.reduce(x, 0),
            lambda x: dist.all_gather([x.clone() for _ in range(size)], x),
            lambda x: all_gather_single(x.repeat(size), x),
            lambda x: dist.gather(x, [x.clone() for _ in range(size)] if rank == 0 else None),
            lambda x: dist.scatter(x, [x.clone() for _ in range(size)] if rank == 0 else None),
            lambda x: dist.all_to_all_single(x.repeat(size), x.repeat(size)),
            lambda x: dist.barrier(),
            lambda x: rank < 2 and (dist.recv if rank else dist.send)(x, 1 - rank),
            lambda x: functional.all_reduce(x, "sum", dist.group.WORLD).wait(),
            lambda x: on is GLOO and dist.monitored_barrier(),
        ]
        for _ in range(150):
            dtype = chance.choice([torch.float32, torch.float64, torch.float16, torch.int64, torch.int8, torch.uint8])
            chance.choice(calls)(on.ones(chance.randint(1, 9), dtype))
        finish(on.ones())
        (log,) = watcher._watcher._logs

        def both_views():
            ops = filter(None, map(log.collective, range(1, log.counts()[0] + 1)))
            return [(op.number, op.hooked, op.signature, op.recorded) for op in ops if op.recorded]

        return watcher._watcher._node.loop.call(both_views)

    with Watched(on, main) as job:
        results = job.results()
        assert job.warnings() == []
    assert len({tuple((number, hooked, seen.common()) for number, hooked, seen, _ in ops) for ops in results}) == 1
    assert sum(hooked for _, hooked, _, _ in results[0]) > 90
    assert sum(not hooked for _, hooked, _, _ in results[0]) > 5
    for _, _, seen, recorded in (op for ops in results for op in ops):
        assert (seen.kind, seen.dtype, seen.common().counts) == (
            recorded.kind,
            recorded.dtype,
            recorded.common().counts,
        )


def test_the_hashes_that_a_rank_sends_do_not_grow_with_the_job():
    assert simulate_traffic(16384)[0] == simulate_traffic(64)[0] > 0
