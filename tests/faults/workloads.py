"""Steps of work that check their own results, and that soon need every rank."""

import torch
import torch.distributed as dist

from tests.backend.calls import all_gather_single


class WrongResult(Exception):
    pass


def blocking(rank, size, groups):
    return lambda step: _all_reduce(rank, range(size), step, (1, 3000, 70_000)[step % 3])


def transfer(rank, size, groups):
    """Spends nearly all its time in the middle of a transfer."""
    return lambda step: _all_reduce(rank, range(size), step, 1 << 20)


def overlapped(rank, size, groups):
    def run(step):
        sums = [torch.full((count,), float(rank + step)) for count in (5, 50_000)]
        gathered = torch.empty(size)
        works = [dist.all_reduce(tensor, async_op=True) for tensor in sums]
        works.append(all_gather_single(gathered, torch.tensor([float(rank)]), async_op=True))
        for work in reversed(works):
            work.wait()
        _check(torch.cat(sums), sum(range(size)) + size * step)
        _check(gathered, torch.arange(size))

    return run


def subgroups(rank, size, groups):
    """Pairs in a ring, so that most ranks share no group with a given one."""
    pairs = [sorted((first, (first + 1) % size)) for first in (*range(0, size, 2), *range(1, size, 2))]
    made = [(pair, dist.new_group(pair)) for pair in pairs]
    own = [(pair, group) for pair, group in made if rank in pair]
    groups += [group for _, group in own]

    def run(step):
        for pair, group in own:
            _all_reduce(rank, pair, step, 100, group)

    return run


def ring(rank, size, groups):
    def run(step):
        received = torch.empty((10, 40_000)[step % 2])
        send = dist.isend(torch.full_like(received, rank + step), (rank + 1) % size)
        dist.recv(received, (rank - 1) % size)
        send.wait()
        _check(received, (rank - 1) % size + step)

    return run


def ddp(rank, size, groups):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, size, bias=False))
    return lambda step: _check(_gradient(model, rank + step), (size - 1) / 2 + step)


def fsdp(rank, size, groups):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(torch.nn.Linear(16, size, bias=False))
    return lambda step: _check(_gradient(model, rank + step).to_local(), (size - 1) / 2 + step)


WORKLOADS = {make.__name__: make for make in (blocking, transfer, overlapped, subgroups, ring, ddp, fsdp)}


def _all_reduce(rank, members, step, count, group=None):
    tensor = torch.full((count,), float(rank + step))
    dist.all_reduce(tensor, group=group)
    _check(tensor, sum(members) + len(members) * step)


def _gradient(model, value):
    model.zero_grad()
    model(torch.full((1, 16), float(value))).sum().backward()
    return next(model.parameters()).grad


def _check(tensor, expected):
    if not (tensor - expected).abs().max() < 0.01:
        raise WrongResult(f"expected {expected}, and got {tensor}")
