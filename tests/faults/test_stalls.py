"""Deadlocks, ranks that are elsewhere, and waits that only look like either."""

import os
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import shoal
from shoal import rpc
from tests.faults.trials import Trial, hold_the_gil, line_of, mark, marked, waits
from tests.faults.workloads import WORKLOADS
from tests.support.ranks import wait_until

both_links = pytest.mark.parametrize("links", ["shared", "tcp"])


def recv_against_recv(rank):
    if rank < 2:
        dist.recv(torch.empty(1), 1 - rank)
    dist.barrier()


@waits(7)
@both_links
def test_recv_against_recv_blames_the_two_and_shows_those_that_wait_for_them(links):
    with Trial(recv_against_recv, links) as trial:
        for message in trial.errors(shoal.Deadlock, [0, 1]):
            assert message.count(line_of(recv_against_recv, "dist.recv")) == 2
            assert line_of(recv_against_recv, "dist.barrier") in message


@waits(7)
@both_links
def test_two_groups_that_are_entered_in_different_orders_are_a_deadlock(links):
    def work(rank):
        groups = [dist.new_group(group_desc=name) for name in ("first", "second")]
        for group in reversed(groups) if rank == 3 else groups:
            dist.all_reduce(torch.ones(1), group=group)

    with Trial(work, links) as trial:
        for message in trial.errors(shoal.Deadlock, [0, 1, 2, 3]):
            assert 'group "first"' in message
            assert 'group "second"' in message


@waits(7)
def test_a_rank_raises_the_deadlock_even_if_it_first_hears_that_another_has_left_over_it():
    def work(rank):
        from shoal._diagnosis.notices import Notices

        flood = Notices._flood
        if rank == 0:  # as if it were descheduled between its notices for the two groups
            Notices._flood = lambda self, group, fault: (
                self._groups.find(group).log.name == "second" or flood(self, group, fault)
            )
        groups = [dist.new_group(group_desc=name) for name in ("first", "second")]
        dist.all_reduce(torch.ones(1), group=groups[rank])

    with Trial(work, size=2, env=lambda rank: {"SHOAL_DEADLOCK": "warn" if rank else "raise"}) as trial:
        trial.errors(shoal.Deadlock, [0, 1], [0, 1])


@waits(7)
def test_two_separate_deadlocks_each_name_their_own_ranks():
    def work(rank):
        pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
        dist.recv(torch.empty(1), rank ^ 1, pairs[rank // 2])

    with Trial(work) as trial:
        trial.errors(shoal.Deadlock, [0, 1], [0, 1])
        trial.errors(shoal.Deadlock, [2, 3], [2, 3])


@waits(7)
def test_a_recv_from_any_rank_is_stuck_when_its_senders_are_stuck_or_gone():
    with Trial(lambda rank: rank == 3 or dist.recv(torch.empty(1), 0 if rank else None)) as trial:
        trial.errors(shoal.Deadlock, [0, 1, 2], [0, 1, 2])


@waits(13)
def test_a_recv_from_any_rank_is_not_stuck_while_one_sender_is_free():
    def work(rank):
        if rank == 0:
            dist.recv(torch.empty(1))
        if rank == 3:
            time.sleep(12)
            dist.send(torch.ones(1), 0)
        dist.barrier()

    with Trial(work) as trial:
        trial.results()
        assert not trial.warnings()


@waits(13)
@both_links
def test_a_cycle_that_a_second_thread_is_about_to_break_is_only_a_warning(links):
    def helper():
        dist.send(torch.ones(1), 2)
        mark("helping")
        marked("warned")
        dist.send(torch.ones(1), 1)

    def work(rank):
        if rank == 0:
            threading.Thread(target=helper).start()
            marked("helping")
        if rank < 2:
            dist.recv(torch.empty(1), 1 - rank)
        if rank == 1:
            dist.send(torch.ones(1), 0)
        dist.barrier()

    with Trial(work, links) as trial:
        wait_until(trial.warnings, 60)
        time.sleep(5)
        trial.mark("warned")
        trial.results()
        (warning,) = trial.warnings()
    assert "ranks 0-1 wait for each other" in warning
    assert "(helper)' could yet make the missing call" in warning


@waits(9)
def test_a_thread_that_has_never_used_a_group_gets_some_time_to_break_a_cycle():
    def work(rank):
        dist.barrier()
        if rank == 0:
            threading.Timer(8, dist.send, (torch.ones(1), 1)).start()
        dist.recv(torch.empty(1), 1 - rank)
        if rank == 1:
            dist.send(torch.ones(1), 0)

    with Trial(work, size=2) as trial:
        trial.results()


@waits(16)
@pytest.mark.parametrize("reason", ["SHOAL_DEADLOCK is warn", "an RPC agent"])
def test_where_raising_is_forbidden_a_deadlock_is_one_warning_and_then_a_timeout(reason):
    def work(rank):
        if "RPC" in reason:
            options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{os.environ['TMPDIR']}/rpc")
            rpc.init_rpc(f"worker{rank}", rank=rank, world_size=4, rpc_backend_options=options)
        dist.barrier()
        dist.group.WORLD.set_timeout(timedelta(seconds=16))
        recv_against_recv(rank)

    with Trial(work, env={} if "RPC" in reason else {"SHOAL_DEADLOCK": "warn"}) as trial:
        trial.errors(shoal.Timeout, [0, 1])
        (warning,) = trial.warnings("looks like a deadlock")
    assert reason in warning
    assert line_of(recv_against_recv, "dist.recv") in warning


@waits(36)
@pytest.mark.parametrize(("links", "size"), [("shared", 4), ("hosts", 10)])
def test_a_rank_that_is_elsewhere_gets_one_warning_with_its_stack_and_then_a_timeout(links, size):
    def load_a_batch():
        threading.Event().wait()

    def work(rank):
        dist.barrier()
        dist.group.WORLD.set_timeout(timedelta(seconds=35))
        if rank == 2:
            load_a_batch()
        mark("waiting")
        dist.all_reduce(torch.ones(1))

    with Trial(work, links, size) as trial:
        began = trial.marked("waiting")
        wait_until(trial.warnings, 60)
        assert time.monotonic() - began > 28
        messages = trial.errors(shoal.Timeout, [2], [rank for rank in range(size) if rank != 2])
        assert time.monotonic() - began > 33
        (warning,) = trial.warnings("has waited")
    for text in (warning, *messages):
        assert "for rank 2" in text
        assert "in load_a_batch" in text
        assert line_of(work, "all_reduce") in text


@waits(5)
def test_a_rank_that_timed_out_in_another_group_is_not_blamed_for_being_late():
    def work(rank):
        first = dist.new_group([1, 2], timeout=timedelta(seconds=1))
        second = dist.new_group([0, 1], timeout=timedelta(seconds=2))
        if rank == 1:
            with pytest.raises(shoal.Timeout):
                dist.barrier(first)
            mark("gave up")
        if rank == 0:
            marked("gave up")
            dist.barrier(second)
        marked("never")

    with Trial(work, size=3) as trial:
        assert "that kept rank 1 from barrier" in trial.errors(shoal.Timeout, [2], [0])[0]


@waits(5)
def test_a_timeout_says_so_when_the_late_rank_holds_the_gil():
    def work(rank):
        dist.barrier()
        dist.group.WORLD.set_timeout(timedelta(seconds=2))
        hold_the_gil(80) if rank == 1 else dist.barrier()

    with Trial(work) as trial:
        assert "holds the GIL" in trial.errors(shoal.Timeout, [1], [0, 2, 3])[0]


@waits(3)
@both_links
def test_monitored_barrier_names_every_rank_that_did_not_come(links):
    def work(rank):
        dist.group.WORLD.monitored_barrier(timedelta(seconds=60))
        if rank in (1, 3):
            marked("never")
        dist.group.WORLD.monitored_barrier(timedelta(seconds=2))

    with Trial(work, links) as trial:
        trial.errors(shoal.Timeout, [1, 3], [0, 2])


def test_sixteen_ranks_on_two_loaded_cores_raise_no_alarm():
    cores = sorted(os.sched_getaffinity(0))[:2]

    def work(rank):
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), cores)
        steps = [WORKLOADS[name](rank, 16, []) for name in ("blocking", "overlapped", "subgroups", "ring")]
        going, until = torch.ones(1), time.monotonic() + 5
        while going:
            for run in steps:
                run(1)
            going.fill_(time.monotonic() < until)
            dist.broadcast(going, 0)

    spin = f"import os\nos.sched_setaffinity(0, {cores})\nwhile True: pass"
    loads = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(4)]
    try:
        with Trial(work, size=16, env={"SHOAL_PEER_TIMEOUT": "4"}) as trial:
            trial.results()
            assert not trial.warnings()
    finally:
        for load in loads:
            load.kill()
            load.wait()
