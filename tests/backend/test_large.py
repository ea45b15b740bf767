"""Large tensors: they work, need little memory, and hold up nothing else."""

import time

import psutil
import pytest
import torch
import torch.distributed as dist

from shoal._core import engine
from tests.backend.calls import all_gather_single, reduce_scatter_single
from tests.backend.memory import start_peak
from tests.support.ranks import run_ranks

TRANSPORTS = ["auto", "tcp"]


@pytest.mark.parametrize(
    ("transport", "gib"),
    [
        ("auto", 2),
        pytest.param("tcp", 2, marks=pytest.mark.long),
        pytest.param("auto", 4, marks=pytest.mark.long),
    ],
)
def test_tensors_over_2_gib_work(transport, gib):
    def run(rank):
        x = torch.empty((gib << 30) + 4096, dtype=torch.uint8)
        pages = x.view(torch.int64).view(-1, 512)  # each page holds its number, so none can stand in for another
        numbers = torch.arange(len(pages))

        def holds(expected):
            return torch.equal(pages[:, 0], expected) and torch.equal(pages[:, -1], expected)

        pages.copy_((numbers * (rank + 1))[:, None])
        dist.all_reduce(x, dist.ReduceOp.BXOR)
        assert holds(numbers ^ 2 * numbers)
        if rank == 0:
            pages[:, 0] = pages[:, -1] = numbers
        dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
        assert holds(numbers)
        if rank == 1:
            pages[:, 0] = pages[:, -1] = -numbers
        dist.broadcast(x, 1)
        assert holds(-numbers)

    run_ranks(2, run, backend="shoal", env={"SHOAL_TRANSPORT": transport, "THP_MEM_ALLOC_ENABLE": "1"})


def test_eight_ranks_need_under_64_mib_of_buffers_each_whatever_the_tensors_and_groups():
    def run(rank):
        x, y = torch.ones(24 << 20, dtype=torch.uint8), torch.ones(24 << 20, dtype=torch.uint8)
        large = torch.ones(96 << 20, dtype=torch.uint8)
        rise = start_peak()
        groups = [dist.new_group() for _ in range(24)]
        time.sleep(0.2 * (rank == 0))  # the others must not run ahead into its memory
        dist.all_reduce(large)
        dist.broadcast(large, 1)
        dist.reduce(large, 0)
        all_gather_single(large, large.chunk(8)[rank])
        reduce_scatter_single(large.chunk(8)[rank], large)
        dist.all_to_all_single(y, x)
        calls = list(zip(large.chunk(24), groups, strict=True))
        for work in [dist.all_reduce(part, group=g, async_op=True) for part, g in calls[:: 1 if rank % 2 else -1]]:
            work.wait()
        return rise()

    assert max(run_ranks(8, run, backend="shoal")) < 64 << 20


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_large_send_without_a_recv_waits_at_the_sender(transport):
    def run(rank):
        x = torch.full((64 << 20,), rank, dtype=torch.uint8)
        rise = start_peak()
        work = dist.isend(x, 1) if rank == 0 else None
        for _ in range(20):
            dist.barrier()
            time.sleep(0.005)
        assert rise() < 8 << 20
        assert not (work and work.is_completed())
        dist.barrier()
        work.wait() if work else dist.recv(x, 0)
        assert not x.any()

    run_ranks(2, run, backend="shoal", env={"SHOAL_TRANSPORT": transport})


@pytest.mark.parametrize("kind", ["all_reduce", "send"])
def test_small_calls_overtake_large_ones(every_pair, kind):
    def run(rank):
        x, other = torch.zeros(32 << 20, dtype=torch.uint8), dist.new_group()
        large = {
            "all_reduce": lambda: dist.all_reduce(x, async_op=True),
            "send": lambda: dist.isend(x, 1) if rank == 0 else dist.irecv(x, 0),
        }[kind]
        dist.barrier(other)
        works = [large() for _ in range(32)]
        dist.barrier(other)  # by which all have been started
        dist.all_reduce(torch.ones(1), group=other)
        dist.send(torch.ones(1), 1, tag=1) if rank == 0 else dist.recv(torch.ones(1), 0, tag=1)
        overtaken = not works[-1].is_completed()
        for work in works:
            work.wait()
        dist.destroy_process_group(other)
        return overtaken

    assert every_pair.run(run) == [True, True]


@pytest.mark.parametrize(
    ("layout", "memory_links", "tcp_links"), [("3 local", 2, 0), ("3 tcp", 0, 2), ("2 hosts x 2", 1, 2)]
)
def test_ranks_share_memory_within_a_host_and_use_tcp_between_hosts(pool_of, layout, memory_links, tcp_links):
    ring_bytes = engine.link_bytes(2)

    def run(rank):
        dist.all_to_all_single(*torch.ones(2, dist.get_world_size()))
        process = psutil.Process()
        rings = [m for m in process.memory_maps(grouped=False) if "memfd:shoal" in m.path and m.size == ring_bytes]
        return len(rings), len({c.raddr + c.laddr for c in process.net_connections("tcp") if c.status == "ESTABLISHED"})

    assert set(pool_of(layout).run(run)) == {(memory_links, tcp_links)}
