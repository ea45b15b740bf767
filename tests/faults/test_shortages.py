"""A rank that runs out of descriptors, memory or threads while it joins or links, under real limits."""

import contextlib
import ctypes
import os
import resource
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

import shoal
from shoal import rpc
from shoal._group.create import join_group
from shoal._mesh.join import fixed_size, follower
from tests.faults.trials import LARGE, Trial, mark, marked, waits
from tests.support.ranks import wait_until

M_ARENA_MAX = -8


def leave_descriptors(count):
    """Lowers the hard limit, and fills it but for `count`."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
    held = []
    with contextlib.suppress(OSError):
        while True:
            held.append(os.dup(2))
    for _ in range(count):
        os.close(held.pop())
    return held


def leave_memory(megabytes):
    limit = psutil.Process().memory_info().vms + int(megabytes * 2**20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))


def endings(short, restrict, links, size=4):
    """The error of each rank, or None, in a job whose rank `short` has called `restrict` before init."""

    def work(rank):
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
        store = dist.FileStore(f"{os.environ['TMPDIR']}/store", size)
        if rank == short:
            for other in set(range(size)) - {short}:
                marked(f"started-{other}")
            restrict()
        mark(f"started-{rank}") if rank != short else None
        try:
            dist.init_process_group("shoal", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=30))
            dist.barrier()
        finally:
            resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)

    with Trial(work, links, size, init=False) as trial:
        return [outcome.error for outcome in trial.outcomes()]


def assert_all_name(errors, short, words):
    for rank, error in enumerate(errors):
        assert isinstance(error, shoal.Error if rank == short else shoal.PeerLost), "\n".join(map(repr, errors))
        assert f"rank {short} (pid" in str(error) and words in str(error), "\n".join(map(repr, errors))
        assert getattr(error, "ranks", [short]) == [short], "\n".join(map(repr, errors))


@waits(4)
@pytest.mark.parametrize(("links", "short"), [("shared", 0), ("shared", 2), ("tcp", 0), ("tcp", 2)])
@pytest.mark.parametrize(
    "spare", [pytest.param(n, marks=[] if n in (2, 9, 11, 13) else [pytest.mark.long]) for n in range(1, 25)]
)
def test_init_works_or_says_who_ran_out_of_descriptors(links, short, spare):
    errors = endings(short, lambda: leave_descriptors(spare), links)
    if any(errors) or spare <= 12:
        assert_all_name(errors, short, "ran out of file descriptors (`ulimit -n` is 200)")


@waits(4)
@pytest.mark.parametrize("short", [0, 2])
@pytest.mark.parametrize(
    "megabytes", [pytest.param(n, marks=[] if n in (4, 20, 28) else [pytest.mark.long]) for n in range(2, 44, 2)]
)
def test_init_works_or_says_who_ran_out_of_memory(short, megabytes):
    errors = endings(short, lambda: leave_memory(megabytes), "shared")
    if any(errors) or megabytes <= 6:
        assert_all_name(errors, short, "ran out of memory")


@waits(4)
def test_a_rank_that_passes_on_a_loss_from_inside_init_is_not_blamed():
    def work(rank):
        if rank == 1:  # as if it had heard of rank 2's shortage, after rank 0 had finished its join
            link = fixed_size._link

            def link_and_fail(*arguments):
                link(*arguments)
                marked("joined")
                raise shoal.PeerLost("rank 2 ran out of luck\nTry again.", [2])

            fixed_size._link = link_and_fail
        store = dist.FileStore(f"{os.environ['TMPDIR']}/store", 3)
        dist.init_process_group("shoal", store=store, rank=rank, world_size=3)
        if rank == 2:
            return marked("over")
        mark("joined")
        with pytest.raises(shoal.PeerLost) as caught:
            dist.barrier()
        mark("over")
        return caught.value.ranks

    with Trial(work, size=3, init=False) as trial:
        assert trial.results([0]) == [[2]]


@waits(4)
def test_a_rank_that_answers_after_rank_0_has_left_still_hears_who_ran_out():
    def work(rank):
        async def settle_host(*_):
            if rank == 1:
                raise MemoryError
            marked("left")

        follower.Follower._settle_host = settle_host
        store = dist.FileStore(f"{os.environ['TMPDIR']}/store", 3)
        with pytest.raises(shoal.Error) as caught:
            dist.init_process_group("shoal", store=store, rank=rank, world_size=3)
        mark("left") if rank == 0 else None
        return caught.value

    with Trial(work, "tcp", 3, init=False) as trial:
        assert_all_name(trial.results(), 1, "ran out of memory")


@waits(4)
def test_a_rank_that_can_link_to_nobody_is_no_ghost_in_the_next_job_on_its_store():
    def work(rank):
        store = dist.FileStore(f"{os.environ['TMPDIR']}/store", 2)
        marked("waiting") if rank else mark("waiting")
        held = leave_descriptors(2) if rank else []
        with pytest.raises(shoal.Error, match="descriptors"):
            join_on(store, rank)
        for descriptor in held:
            os.close(descriptor)
        mark("over") if rank else marked("over")
        join_on(store, rank).shutdown()

    def join_on(store, rank):
        return join_group(store, rank, 2, 60, "test")

    with Trial(work, size=2, init=False) as trial:
        trial.results()


@waits(5)
@pytest.mark.parametrize(
    ("links", "lack"), [("shared", "memory"), ("shared", "file descriptors"), ("tcp", "file descriptors")]
)
def test_a_link_that_is_first_needed_later_names_the_rank_that_could_not_make_it(links, lack):
    def work(rank):
        pair = dist.new_group([6, 13])
        mark(f"joined-{rank}")
        if rank not in (6, 13):
            return marked("done")
        for other in range(LARGE):
            marked(f"joined-{other}")
        if rank == 6:
            leave_memory(2) if lack == "memory" else leave_descriptors(0)
            (Path(os.environ["TMPDIR"]) / "short").mkdir()  # a mark would need a descriptor
        wait_until((Path(os.environ["TMPDIR"]) / "short").exists, 90)
        dist.barrier(pair)

    with Trial(work, links, LARGE) as trial:
        for outcome in trial.outcomes([6, 13]):
            assert isinstance(outcome.error, shoal.PeerLost) and outcome.error.ranks == [6], outcome.traceback
            assert "rank 6 (pid" in str(outcome.error) and f"ran out of {lack}" in str(outcome.error)


def start_rpc(rank, size):
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{os.environ['TMPDIR']}/store")
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=size, rpc_backend_options=options)


@waits(4)
@pytest.mark.parametrize("spare", [4, 12])
def test_init_rpc_says_who_ran_out_of_descriptors(spare):
    def work(rank):
        if rank == 1:
            marked("started-0"), marked("started-2")
            leave_descriptors(spare)
        else:
            mark(f"started-{rank}")
        start_rpc(rank, 3)
        rpc.rpc_sync("worker1", int)

    with Trial(work, size=3, init=False) as trial:
        errors = [outcome.error for outcome in trial.outcomes()]
    assert all(isinstance(error, shoal.Error) and "ran out of file descriptors" in str(error) for error in errors), (
        errors
    )


@waits(4)
def test_a_full_rpc_worker_turns_a_newcomer_away_and_goes_on_serving():
    def work(rank):
        if rank == 2:
            marked("full")
            with pytest.raises(shoal.PeerLost, match=r'"worker0" \(rank 0\) ran out of file descriptors'):
                start_rpc(2, None)
            return mark("refused")
        if rank == 1:
            marked("started")
        start_rpc(rank, None)
        if rank == 0:
            mark("started")
            marked("done")
        else:
            rpc.rpc_sync("worker0", leave_descriptors, (1,))
            mark("full")
            marked("refused")
            assert rpc.rpc_sync("worker0", abs, (-3,)) == 3
            mark("done")
        rpc.shutdown()

    with Trial(work, size=3, init=False) as trial:
        trial.results()
