"""Accelerate, through which Hugging Face's Trainer starts its group, takes the backend's name on CPUs."""

import torch
import torch.distributed as dist

from tests.support.hosts import loopback_only
from tests.support.ranks import Job, launched


def test_accelerate_starts_the_backend_that_the_program_names():
    def work(rank):
        from accelerate import Accelerator, InitProcessGroupKwargs, PartialState

        assert [PartialState._prepare_backend(None, True, False, name)[0] for name in (None, "gloo")] == ["gloo"] * 2
        accelerator = Accelerator(cpu=True, kwargs_handlers=[InitProcessGroupKwargs(backend="shoal")])
        return dist.group.WORLD.name(), accelerator.gather(torch.tensor(rank)).tolist()

    place = launched(2)

    def variables(rank):
        return place(rank) | {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}

    with loopback_only() as net, Job(2, work, env=variables, hosts=net.names * 2) as job:
        assert job.results([0, 1]) == [("shoal", [0, 1])] * 2
