"""Real ranks on one host are killed, frozen and late."""

import importlib
import os
import signal
import sys
import threading
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

import shoal
from tests.regroup.steps import die, outcome_of_regroup, until_lost, who_is_here
from tests.support.ranks import Job, free_port, run_ranks, wait_until

IMPATIENT = {"SHOAL_PEER_TIMEOUT": "1"}


@pytest.mark.parametrize(
    ("size", "victims", "transport"),
    [
        (4, [2], "auto"),
        (4, [0], "auto"),
        (4, [0, 1, 3], "auto"),
        (3, [0], "tcp"),
        (8, [0, 5], "auto"),
        (20, [7], "auto"),
    ],
)
def test_survivors_become_the_default_group_in_their_old_order(size, victims, transport):
    def work(rank):
        if rank in victims:
            die()
        until_lost()
        result = shoal.regroup()
        return result.lost, result.old_rank, result.new_rank, dist.get_rank(), who_is_here(rank)

    survivors = [rank for rank in range(size) if rank not in victims]
    with Job(size, work, backend="shoal", env={"SHOAL_TRANSPORT": transport}) as job:
        results = job.results(survivors)
    assert results == [(victims, old, new, new, survivors) for new, old in enumerate(survivors)]


@pytest.mark.parametrize("scheme", ["tcp", "shoal"])
def test_a_new_store_replaces_the_one_that_died_with_rank_0_each_time(scheme):
    url = f"{scheme}://127.0.0.1:{free_port()}"

    def work(rank):
        dist.init_process_group("shoal", init_method=url, rank=rank, world_size=4)
        for _ in range(2):
            who_is_here(rank)
            if dist.get_rank() == 0:
                die()
            until_lost()
            shoal.regroup()
        store = dist.group.WORLD.get_group_store()
        store.set(f"from {dist.get_rank()}", str(rank))
        total = torch.tensor([rank])
        dist.all_reduce(total, group=dist.new_group(backend="gloo"))  # which meets through the store
        return store.get(f"from {1 - dist.get_rank()}"), int(total)

    with Job(4, work, env={"GLOO_SOCKET_IFNAME": "lo"}) as job:
        assert job.results([2, 3]) == [(b"3", 5), (b"2", 5)]


@pytest.mark.parametrize("second", [0, 3])
@pytest.mark.parametrize("delay_s", [0, 0.001, 0.003, 0.01, 0.03])
def test_survivors_agree_when_another_rank_dies_during_the_regroup(second, delay_s):
    def work(rank):
        if rank == 1:
            die()
        until_lost()
        if rank == second:
            threading.Timer(delay_s, die).start()
        while True:
            shoal.regroup()
            if dist.get_world_size() == 3:
                return who_is_here(rank)
            until_lost()

    survivors = [rank for rank in (0, 2, 3, 4) if rank != second]
    with Job(5, work, backend="shoal") as job:
        assert job.results(survivors) == [survivors] * 3


@pytest.mark.parametrize(("second", "delay_s"), [(0, 0.001), (0, 0.01), (3, 0.003)])
def test_survivors_agree_when_another_rank_freezes_during_the_regroup(second, delay_s):
    def work(rank):
        if rank == 1:
            die()
        until_lost()
        if rank == second:
            threading.Timer(delay_s, os.kill, (os.getpid(), signal.SIGSTOP)).start()
        while True:
            shoal.regroup()
            if dist.get_world_size() == 2:
                return who_is_here(rank)
            until_lost()

    survivors = [rank for rank in (0, 2, 3) if rank != second]
    with Job(4, work, backend="shoal", env=IMPATIENT) as job:
        assert job.results(survivors) == [survivors] * 2


def test_one_call_is_enough_when_a_rank_dies_while_the_others_wait_for_it():
    def work(rank):
        if rank == 1:
            die()
        until_lost()
        if rank == 0:
            time.sleep(0.2)
            die()
        return shoal.regroup().lost, who_is_here(rank)

    with Job(4, work, backend="shoal") as job:
        assert job.results([2, 3]) == [([0, 1], [2, 3])] * 2


def test_ranks_in_a_healthy_subgroup_or_computing_are_brought_to_regroup():
    def work(rank):
        healthy = dist.new_group([0, 1, 2])
        if rank == 4:
            die()
        if rank == 2:
            time.sleep(0.4)
        error = until_lost(healthy if rank < 3 else None)
        shoal.regroup()
        return error.ranks, who_is_here(rank)

    with Job(5, work, backend="shoal") as job:
        assert job.results(range(4)) == [([4], [0, 1, 2, 3])] * 4


def test_a_rank_that_regroups_after_its_own_exception_brings_all_others_and_nobody_is_lost():
    def work(rank):
        apart = dist.new_group([2, 3])
        if rank == 0:
            try:
                raise ValueError("a bad batch")
            except ValueError:
                return shoal.regroup().lost, who_is_here(rank), [0]
        error = until_lost(apart if rank > 1 else None)
        return shoal.regroup().lost, who_is_here(rank), error.ranks

    assert run_ranks(4, work, backend="shoal") == [([], [0, 1, 2, 3], [0])] * 4


def test_regroup_mends_a_mismatch_and_can_be_called_again_at_once():
    def work(rank):
        with pytest.raises(shoal.Mismatch):
            dist.all_reduce(torch.ones(1 + rank))
        hook = sys.excepthook
        results = [shoal.regroup() for _ in range(5)]
        assert sys.excepthook.__closure__[1].cell_contents is hook.__closure__[1].cell_contents
        return [result.lost for result in results], who_is_here(rank), shoal.regroup(if_needed=True)

    assert run_ranks(3, work, backend="shoal") == [([[]] * 5, [0, 1, 2], None)] * 3


def test_regroups_leave_no_threads_or_descriptors_behind():
    def work(rank):
        counts = []
        for _ in range(2):
            for _ in range(15):
                shoal.regroup()
                dist.barrier(dist.new_group())
            counts.append(psutil.Process().num_fds() + psutil.Process().num_threads())
        dist.barrier()
        return counts[1] - counts[0]

    assert max(run_ranks(2, work, backend="shoal")) < 5


def test_a_rank_that_raised_or_returned_is_lost_like_a_dead_one():
    def work(rank):
        if rank == 0:
            raise ValueError("gone")
        if rank == 1:
            return None
        return shoal.regroup(if_needed=True).lost, who_is_here(rank)

    with Job(3, work, backend="shoal", env={"SHOAL_TRANSPORT": "tcp"}) as job:
        assert job.results([2]) == [([0, 1], [2])]


def test_the_variables_and_the_timeout_follow_the_new_world():
    def work(rank):
        if rank == 0:
            die()
        until_lost()
        shoal.regroup()
        return (
            os.environ["RANK"],
            os.environ["WORLD_SIZE"],
            os.environ["LOCAL_RANK"],
            dist.group.WORLD.timeout_s,
        )

    def variables(rank):
        return {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "3"}

    with Job(3, work, backend="shoal", group_timeout=77, env=variables) as job:
        assert job.results([1, 2]) == [("0", "2", "1", 77), ("1", "2", "2", 77)]


def test_later_errors_name_ranks_by_their_new_numbers():
    def work(rank):
        if rank == 0:
            die()
        until_lost()
        shoal.regroup()
        who_is_here(rank)
        if rank == 2:
            die()
        error = until_lost()
        return error.ranks, str(error).split()[:2], shoal.regroup().lost

    with Job(4, work, backend="shoal") as job:
        assert job.results([1, 3]) == [([1], ["rank", "1"], [1])] * 2


@pytest.mark.parametrize("in_handler", [False, True])
def test_a_rank_that_raises_right_after_a_regroup_is_blamed_and_the_old_fault_is_not(in_handler):
    def work(rank):
        if rank == 0:
            die()
        try:
            dist.barrier()
        except shoal.PeerLost:
            shoal.regroup()
            if rank == 2 and in_handler:
                raise ValueError("a bad batch")  # noqa: B904
        if rank == 2:
            raise ValueError("a bad batch")
        return until_lost()

    with Job(3, work, backend="shoal") as job:
        [error] = job.results([1])
    assert error.ranks == [1]
    assert "raised ValueError: a bad batch" in str(error)


def test_a_rank_that_is_late_right_after_a_regroup_is_blamed_and_the_old_fault_is_not(tmp_path):
    def work(rank):
        if rank == 0:
            die()
        until_lost()
        shoal.regroup()
        if rank == 2:
            return wait_until((tmp_path / "timed out").exists)
        dist.group.WORLD.set_timeout(timedelta(seconds=0.5))
        with pytest.raises(shoal.Timeout) as caught:
            dist.barrier()
        (tmp_path / "timed out").touch()
        return caught.value.ranks

    with Job(3, work, backend="shoal") as job:
        assert job.results([1, 2])[0] == [1]


def test_a_group_that_the_program_makes_after_a_regroup_starts_afresh(tmp_path):
    def work(rank):
        if rank == 0:
            die()
        until_lost()
        shoal.regroup(if_needed=rank == 1)
        dist.destroy_process_group()
        dist.init_process_group("shoal", init_method=f"file://{tmp_path}/store", rank=rank - 1, world_size=2)
        return shoal.regroup(if_needed=True), who_is_here(rank)

    with Job(3, work, backend="shoal") as job:
        assert job.results([1, 2]) == [(None, [1, 2])] * 2


@pytest.mark.parametrize("others_end_first", [False, True])
@pytest.mark.parametrize("link_is_full", [False, True])
def test_a_frozen_rank_that_wakes_up_is_told_that_it_is_out(others_end_first, link_is_full, tmp_path):
    def work(rank):
        dist.barrier()
        if rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        elif link_is_full:  # so that the news of its expulsion cannot reach the frozen rank that way
            world = dist.group.WORLD.impl
            for _ in range(200):
                world.node.send(world.log.members[0], "filler " * 2300)
        until_lost()
        outcome = outcome_of_regroup(rank)
        if rank == 0:
            with pytest.raises(shoal.PeerLost, match="out of the job"):
                shoal.regroup()
        else:
            (tmp_path / f"regrouped{rank}").touch()
            wait_until(lambda: others_end_first or (tmp_path / "end").exists())
            dist.barrier()
        return outcome

    with Job(3, work, backend="shoal", env=IMPATIENT) as job:
        wait_until(lambda: len(list(tmp_path.glob("regrouped*"))) == 2)
        if others_end_first:
            job.results([1, 2])
        job.signal(0, signal.SIGCONT)
        [error] = job.results([0])
        (tmp_path / "end").touch()
        assert job.results([1, 2]) == [[1, 2]] * 2
    assert isinstance(error, shoal.PeerLost)
    assert error.ranks == [0]
    assert "this rank is out of the job" in str(error)


def test_the_first_stores_host_can_exit_while_a_lost_rank_stays_frozen():
    url = f"shoal://127.0.0.1:{free_port()}"

    def work(rank):
        importlib.import_module("shoal._membership.stores").LINGER_S = 0.2
        dist.init_process_group("shoal", init_method=url, rank=rank, world_size=3)
        if rank == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        until_lost()
        return outcome_of_regroup(rank)

    with Job(3, work, env=IMPATIENT) as job:
        assert job.results([0, 1]) == [[0, 1]] * 2


def test_a_stuck_rank_is_left_out_after_the_timeout_and_told_so(tmp_path):
    def work(rank):
        if rank == 1:
            wait_until((tmp_path / "regrouped").exists)
            return outcome_of_regroup(rank)
        result = shoal.regroup(timeout=timedelta(seconds=1))
        (tmp_path / "regrouped").touch()
        return result.lost, who_is_here(rank)

    first, stuck, last = run_ranks(3, work, backend="shoal")
    assert first == last == ([1], [0, 2])
    assert "did not call shoal.regroup() within 1 s" in str(stuck)


def test_an_impatient_minority_times_out_and_the_majority_goes_on(tmp_path):
    def work(rank):
        if rank == 0:
            with pytest.raises(shoal.Timeout, match="ranks 1-2 did not call") as caught:
                shoal.regroup(timeout=0.2)
            (tmp_path / "gave up").touch()
            return caught.value.ranks
        wait_until((tmp_path / "gave up").exists)
        return outcome_of_regroup(rank)

    assert run_ranks(3, work, backend="shoal") == [[1, 2]] * 3


def test_ctrl_c_ends_the_wait_and_the_others_go_on(tmp_path):
    def work(rank):
        if rank == 0:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                shoal.regroup()
            return (tmp_path / "interrupted").touch()
        wait_until((tmp_path / "interrupted").exists)
        return outcome_of_regroup(rank)

    assert run_ranks(2, work, backend="shoal") == [None, [1]]


def test_a_new_device_mesh_of_the_old_shape_knows_the_new_ranks():
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    def work(rank):
        def doubled():
            mesh = DeviceMesh("cpu", [0, 1])
            if dist.get_rank() < 2:
                whole = distribute_tensor(torch.arange(5.0), mesh, [Replicate()]) * 2
                part = whole.redistribute(mesh, [Shard(0)]) + 0
                return part.to_local().tolist(), part.full_tensor().tolist()

        doubled()
        who_is_here(rank)
        if rank == 0:
            die()
        until_lost()
        shoal.regroup()
        return doubled()

    with Job(3, work, backend="shoal") as job:
        assert job.results([1, 2]) == [([0, 2, 4], [0, 2, 4, 6, 8]), ([6, 8], [0, 2, 4, 6, 8])]


def test_regroup_says_what_it_needs():
    def work(rank):
        with pytest.raises(shoal.Error, match="no default group"):
            shoal.regroup()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with pytest.raises(shoal.Error, match=r"not ready to regroup.*if_needed=True"):
            shoal.regroup()
        dist.destroy_process_group()
        dist.init_process_group("shoal", store=dist.HashStore(), rank=0, world_size=1)
        for timeout in (0, -1, "soon", float("nan")):
            with pytest.raises(ValueError, match="number of seconds"):
                shoal.regroup(timeout=timeout)
        return shoal.regroup().new_rank

    assert run_ranks(1, work, env={"GLOO_SOCKET_IFNAME": "lo"}) == [0]
