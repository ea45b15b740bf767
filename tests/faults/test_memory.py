"""A rank that runs out of memory inside the engine, under a real limit on its address space."""

import contextlib
import ctypes
import resource

import psutil
import pytest
import torch
import torch.distributed as dist

import shoal
from tests.faults.trials import Trial, join, mark, marked

M_ARENA_MAX = -8


def join_with_one_heap(rank):
    """Otherwise each thread has a heap of its own, whose address space is reserved already."""
    ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
    join(rank, 2)
    dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()  # starts the link, and all threads


@contextlib.contextmanager
def no_large_allocations():
    """Fills the address space, but for holes of 16 KiB on which Python can go on."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    holes = [libc.malloc(16 << 10) for _ in range(1000)][::2]
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms, limits[1]))
    while libc.malloc(48 << 10):
        pass
    for hole in holes:
        libc.free(hole)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def blocking(rank, x):
    dist.all_reduce(x)


def asynchronous(rank, x):
    dist.all_reduce(x, async_op=True).wait()


def early_sends(rank, x):
    """Rank 1 must copy sends out of shared memory, because they arrive before their recvs."""
    if rank == 0:
        for tag in range(8):
            dist.send(x[:15_000], 1, tag=tag)
    for _ in range(10):  # the copy is made at a later poll, and rank 0 may finish the barrier in which it fails
        dist.barrier()


@pytest.mark.parametrize(("call", "links"), [(blocking, "tcp"), (asynchronous, "tcp"), (early_sends, "shared")])
def test_the_call_raises_memory_error_and_the_peer_is_told(call, links):
    def work(rank):
        join_with_one_heap(rank)
        x = torch.ones(1 << 20)
        if rank == 0:
            marked("full")
            with pytest.raises(shoal.PeerLost) as told:
                call(rank, x)
            mark("told")
            return told.value.ranks, str(told.value)
        with no_large_allocations():
            mark("full")
            with pytest.raises(MemoryError):
                call(rank, x)
            return marked("told")  # so the peer heard while this rank was alive, and still short of memory

    with Trial(work, links, 2, init=False) as trial:
        culprits, text = trial.results()[0]
    assert culprits == [1] and "memory" in text.lower()
