"""A remote embedding table under a DDP model: w0 and w1 train, and w2 keeps the table."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from shoal import autograd, rpc
from shoal.nn import RemoteModule
from shoal.optim import DistributedOptimizer
from tests.autograd.tools import gradient_of, same, seeded
from tests.rpc.workers import meeting_point, run_workers

TRAINERS = 2


class Dense(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.variant = variant
        self.first, self.heads = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 1) for _ in range(TRAINERS))

    def forward(self, x, trainer):
        x = checkpoint(self.first, x, use_reentrant=True) if self.variant == "checkpoint" else self.first(x)
        heads = [self.heads[trainer]] if self.variant == "unused" else self.heads
        return sum(head(x.tanh()) for head in heads).square().sum()


@functools.cache
def table_rref():
    return rpc.RRef(seeded(0, nn.EmbeddingBag, 10, 4, sparse=True))


def batch(trainer, step):
    return torch.randint(10, (3, 2), generator=torch.Generator().manual_seed(10 * step + trainer))


@pytest.mark.parametrize(
    ("backend", "variant", "options"),
    [
        ("shoal", "plain", {}),
        ("gloo", "plain", {}),
        ("shoal", "plain", {"gradient_as_bucket_view": True}),
        ("shoal", "plain", {"static_graph": True}),
        ("shoal", "unused", {"find_unused_parameters": True}),
        ("shoal", "checkpoint", {}),
    ],
)
def test_dense_gradients_are_averaged_and_the_table_gets_each_trainers_own(backend, variant, options):
    def train(rank):
        dist.init_process_group(backend, init_method=url, rank=rank, world_size=TRAINERS)
        table = RemoteModule.init_from_module_rref("w2", rpc.rpc_sync("w2", table_rref))
        model = DistributedDataParallel(seeded(1, Dense, variant), **options)
        optimizer = DistributedOptimizer(torch.optim.SGD, map(rpc.RRef, model.parameters()), lr=0.1)
        local_table, local = table.get_module_rref().to_here(), seeded(1, Dense, variant)
        local_optimizer = torch.optim.SGD(local.parameters(), lr=0.1)
        for step in range(3):
            local.zero_grad()
            for trainer in 1 - rank, rank:
                local_table.zero_grad()
                (local(local_table(batch(trainer, step)), trainer) / TRAINERS).backward()
            with autograd.context() as context_id:
                autograd.backward(context_id, [model(table(batch(rank, step)), rank)])
                found = autograd.get_gradients(context_id)
                same([found[p] for p in model.parameters()], [p.grad for p in local.parameters()])
                sparse = gradient_of(context_id, table.remote_parameters()[0])
                same(sparse.to_dense(), local_table.weight.grad.to_dense() * TRAINERS)
                optimizer.step(context_id)
            local_optimizer.step()
            assert all(parameter.grad is None for parameter in model.parameters())
        same(list(model.parameters()), list(local.parameters()))
        dist.destroy_process_group()

    with meeting_point() as url:
        run_workers(3, lambda rank: rank < TRAINERS and train(rank), env={"GLOO_SOCKET_IFNAME": "lo"})
