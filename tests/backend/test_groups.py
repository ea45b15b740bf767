"""Subgroups, threads, and what a group leaves behind."""

import gc
import itertools
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist

import shoal
from tests.backend.calls import MOVING, REDUCING, Case
from tests.backend.memory import heap_bytes
from tests.support.ranks import run_ranks


def total(group=None):
    dist.all_reduce(x := torch.tensor([1 << dist.get_rank()]), group=group)
    return x.item()


def holdings():
    gc.collect()
    process = psutil.Process()
    with open("/proc/self/maps") as maps:
        return process.num_fds(), process.num_threads(), maps.read().count("memfd:shoal")


def test_any_subset_of_ranks_is_a_group(every_link):
    def run(rank):
        size = dist.get_world_size()
        for count in range(1, size + 1):
            for members in itertools.combinations(range(size), count):
                group = dist.new_group(members)
                if rank in members:
                    assert total(group) == sum(1 << member for member in members)
                    for kind in REDUCING + MOVING:
                        Case(kind, root=1).check(group)
                dist.destroy_process_group(group)

    every_link.run(run)


def test_members_alone_may_make_a_group_and_make_it_again():
    """In ranks of its own: on torch 2.14 this puts their counts of groups out of step."""

    def run(rank):
        for _ in range(3) if rank else ():
            group = dist.new_group([1, 2], use_local_synchronization=True)
            assert total(group) == 6
            dist.destroy_process_group(group)
        dist.barrier()

    run_ranks(3, run, backend="shoal")


def test_several_threads_use_a_group_each_at_once(every_link):
    def run(rank):
        def use(number):
            for turn, kind in enumerate(REDUCING + MOVING):
                Case(kind, ((3, 40_000)[(turn + number) % 2],), asynchronous=turn % 3 == 0).check(groups[number])

        groups = [dist.new_group() for _ in range(4)]
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(use, range(4)))
        for group in groups:
            dist.destroy_process_group(group)

    every_link.run(run)


def test_ranks_may_start_the_large_calls_of_many_groups_in_different_orders(every_link):
    def run(rank):
        groups = [dist.new_group() for _ in range(12)]
        order = groups[4 * rank :] + groups[: 4 * rank]
        for work in [dist.all_reduce(torch.ones(1 << 20), group=group, async_op=True) for group in order]:
            assert work.result()[0].eq(dist.get_world_size()).all()
        for group in groups:
            dist.destroy_process_group(group)

    every_link.run(run)


def test_a_thousand_groups_leak_no_descriptor_thread_or_memory():
    def cycle(count):
        for _ in range(count):
            group = dist.new_group()
            dist.all_reduce(torch.ones(40_000), group=group, async_op=True).get_future().wait()
            assert total(group) == 3
            dist.destroy_process_group(group)
        tags = dist.distributed_c10d._world.tags_to_pg
        for tag in [tag for tag, groups in tags.items() if not groups]:
            del tags[tag]  # torch keeps an empty list for each group that it has destroyed, of any backend
        dist.barrier()
        return weakref.ref(group)

    def run(rank):
        cycle(1100)  # which fills the history of calls
        before = holdings(), len(gc.get_objects()), heap_bytes()
        last = cycle(1000)
        after = holdings(), len(gc.get_objects()), heap_bytes()
        dist.barrier()
        assert (after[0], last()) == (before[0], None)
        assert after[1] - before[1] < 900  # under one a group; remembered groups may or may not hold a notice
        assert after[2] - before[2] < 256 << 10

    run_ranks(2, run, backend="shoal")


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_init_destroy_and_init_again_works_and_leaves_nothing(transport, tmp_path):
    def run(rank):
        store, left = dist.FileStore(str(tmp_path / "store"), 2), []
        for turn in range(6):
            dist.init_process_group("shoal", store=store, rank=(rank + turn) % 2, world_size=2)
            assert total() == total(dist.new_group()) == 3
            dist.destroy_process_group()
            left.append(holdings())
        assert left[1:] == left[1:2] * 5
        assert left[-1][1:] == (1, 0)

    run_ranks(2, run, env={"SHOAL_TRANSPORT": transport})


def test_a_destroyed_group_refuses_calls(pair):
    def run(rank):
        group = dist.new_group()
        total(group)
        dist.destroy_process_group(group)
        for call in (
            lambda: group.allreduce([torch.ones(1)]),
            group.barrier,
            lambda: group.send([torch.ones(1)], 1 - rank),
        ):
            with pytest.raises(shoal.Error, match="has been destroyed"):
                call()

    pair.run(run)


def test_forked_data_loader_workers_come_and_go_beside_a_live_group():
    def run(rank):
        loader = torch.utils.data.DataLoader(range(8), batch_size=2, num_workers=2, multiprocessing_context="fork")
        pending = dist.irecv(greeting := torch.zeros(1), 1 - rank)
        sums = []
        for batch in itertools.chain(loader, loader):
            dist.all_reduce(batch)
            sums += batch.tolist()
        dist.send(torch.ones(1), 1 - rank)
        pending.wait()
        return sums, greeting.item()

    assert run_ranks(2, run, backend="shoal") == [(list(range(0, 16, 2)) * 2, 1)] * 2


def test_a_forked_child_is_told_that_the_group_is_its_parents():
    def run(rank):
        total()
        if (child := os.fork()) == 0:
            try:
                total()
            except RuntimeError as error:
                dist.destroy_process_group()
                os._exit(7 if "is a fork" in str(error) else 1)
            os._exit(2)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), total()

    assert run_ranks(2, run, backend="shoal") == [(7, 3)] * 2


def test_a_group_answers_torchs_questions_about_it(pair):
    def run(rank):
        group = dist.new_group([0, 1], group_desc="pipeline")
        assert (dist.get_backend(group), group.name(), group.group_desc) == ("shoal", "shoal", "pipeline")
        assert (group.rank(), group.size(), dist.get_process_group_ranks(group)) == (rank, 2, [0, 1])
        group.get_group_store().set(f"from {rank}", "hello")
        assert group.get_group_store().get(f"from {1 - rank}") == b"hello"
        dist.destroy_process_group(group)

    pair.run(run)
