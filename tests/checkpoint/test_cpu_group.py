"""`cpu_group`, and checkpoints under a default group that refuses CPU tensors."""

import contextlib

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

import shoal
from shoal import checkpoint
from tests.checkpoint.support import both_backends, error_of, join_without_cpu
from tests.support.ranks import run_ranks


def total(value, group):
    tensor = torch.tensor(value)
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def registered():
    tables = _world.pg_map, _world.pg_names, _world.pg_group_ranks, _world.pg_to_tag, _world.tags_to_pg
    return [len(table) for table in tables], _world.group_count


def test_without_distributed_there_is_no_group():
    with shoal.cpu_group() as group:
        assert group is None


@both_backends
def test_a_group_that_carries_cpu_tensors_is_lent_itself_and_survives(backend):
    def rank_main(rank):
        with shoal.cpu_group() as group:
            assert group is dist.group.WORLD
        return total(1, group)

    assert run_ranks(2, rank_main, backend=backend) == [2, 2]


def test_another_gets_a_new_group_that_ends_with_the_block_even_on_an_exception(tmp_path):
    def rank_main(rank):
        join_without_cpu(tmp_path, rank, 2)
        before = registered()
        for _ in range(3):
            with pytest.raises(KeyError), shoal.cpu_group() as group:
                assert dist.get_backend(group) == "shoal" and total(rank + 1, group) == 3
                raise KeyError
            assert registered() == before
            with pytest.raises((ValueError, RuntimeError)):
                total(1, group)

    run_ranks(2, rank_main)


def test_only_members_enter_and_later_groups_are_not_disturbed(tmp_path):
    def rank_main(rank):
        join_without_cpu(tmp_path, rank, 3)
        pair = dist.new_group([1, 2])
        dist.new_group([0])  # torch's local synchronization needs all ranks to be in equally many groups
        sums = []
        with shoal.cpu_group(pair) if rank else contextlib.nullcontext() as group:
            if rank:
                assert dist.get_process_group_ranks(group) == [1, 2]
                sums.append(total(rank, group))
            sums.append(total(1, dist.new_group(backend="gloo", use_local_synchronization=True)))
        if rank == 0:
            assert "not in this group" in str(error_of(shoal.cpu_group(pair).__enter__))
        return [*sums, total(1, dist.new_group(backend="gloo"))]

    assert run_ranks(3, rank_main) == [[3, 3], [3, 3, 3], [3, 3, 3]]


def test_members_that_are_in_unequally_many_groups_still_meet(tmp_path):
    def rank_main(rank):
        join_without_cpu(tmp_path, rank, 2)
        dist.new_group([1])
        with shoal.cpu_group() as group:
            return total(1, group)

    assert run_ranks(2, rank_main) == [2, 2]


def test_save_and_restore_work_without_cpu_in_the_default_group_and_leave_nothing_behind(tmp_path):
    def rank_main(rank):
        join_without_cpu(tmp_path, rank, 2)
        manager, before, resources = checkpoint.Manager(tmp_path / "run", per_rank="own"), registered(), []
        for step in range(0, 6, 2):
            manager.save(step, {"own": rank})
            manager.async_save(step + 1, {"own": rank + step}).result()
            state = {"own": None}
            assert manager.restore(state) == step + 1 and state["own"] == rank + step
            error_of(manager.restore, {"other": 1})
            assert registered() == before
            resources.append(psutil.Process().num_fds())
        assert resources[-1] <= resources[0]

    run_ranks(2, rank_main)


def test_a_manager_outlives_its_default_group(tmp_path):
    def rank_main(rank):
        manager, state = checkpoint.Manager(tmp_path / "run"), {"w": torch.zeros(2)}
        manager.async_save(1, {"w": torch.ones(2)}).result()
        dist.destroy_process_group()
        if rank:
            dist.init_process_group("shoal", init_method=f"file://{tmp_path}/s", rank=rank - 1, world_size=2)
            manager.async_save(manager.restore(state) + 1, state).result()
            return manager.restore(state), state["w"].tolist()

    assert run_ranks(3, rank_main, backend="shoal")[1:] == [(2, [1, 1])] * 2
