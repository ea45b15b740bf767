"""What samplers and Accelerate remember of the old world."""

import logging.handlers
import math

import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import shoal
from tests.regroup.steps import die, until_lost
from tests.support.hosts import loopback_only
from tests.support.ranks import Job

SAMPLES = list(range(24))


def lose_rank_0(rank):
    """Returns a function that gives the warnings since its last call."""
    dist.barrier()
    if rank == 0:
        die()
    until_lost()
    shoal.regroup()
    logging.getLogger("shoal").addHandler(kept := logging.handlers.BufferingHandler(math.inf))

    def take():
        records, kept.buffer = kept.buffer, []
        return [record.getMessage().partition(". ")[0] for record in records if "share" in record.getMessage()]

    return take


def stale(kind, rank):
    now = f"since shoal.regroup() this is rank {rank - 1} of 2"
    return [f"shoal: a {kind} still takes the share of rank {rank} of 3, but {now}"]


def test_a_sampler_of_the_old_world_is_warned_of_once_and_only_if_it_is_used():
    def work(rank):
        bare, unused = DistributedSampler(SAMPLES), DistributedSampler(SAMPLES)
        under_way = iter(DataLoader(SAMPLES, 2, sampler=DistributedSampler(SAMPLES)))
        next(under_way)
        warnings = lose_rank_0(rank)
        fresh = [int(sample) for sample in DataLoader(SAMPLES, sampler=DistributedSampler(SAMPLES))]
        assert unused.rank == rank and not warnings()
        list(under_way)
        assert warnings() == stale("DistributedSampler", rank)
        list(bare), list(bare)
        assert warnings() == stale("DistributedSampler", rank)
        return fresh

    with Job(3, work, backend="shoal") as job:
        first, second = job.results([1, 2])
    assert sorted(first + second) == SAMPLES


def test_accelerators_get_the_new_world_and_a_loader_that_one_prepared_before_is_warned_of():
    def work(rank):
        from accelerate import Accelerator

        shoal.regroup(if_needed=True)
        old = Accelerator(cpu=True)
        loader = old.prepare(DataLoader(SAMPLES))
        warnings = lose_rank_0(rank)
        new = Accelerator(cpu=True)
        assert [(each.num_processes, each.process_index) for each in (old, new)] == [(2, rank - 1)] * 2
        fresh = [int(sample) for sample in new.prepare(DataLoader(SAMPLES))]
        assert not warnings()
        assert len(list(loader)) == 8 and warnings() == stale("BatchSamplerShard", rank)
        return fresh

    def variables(rank):
        place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3"}
        return place | {"GLOO_SOCKET_IFNAME": "lo"}

    with loopback_only() as net, Job(3, work, backend="gloo", env=variables, hosts=net.names * 3) as job:
        first, second = job.results([1, 2])
    assert sorted(first + second) == SAMPLES
