"""Ranks that wait for each other, for one that is elsewhere, or for the backend."""

import subprocess
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from tests.faults.trials import join, line_of, marked, waits
from tests.support.programs import program
from tests.watch.jobs import GLOO, NCCL, Watched, finish, on_each_backend


def cross(on, rank, first, second):
    """The odd rank uses two groups in the other order."""
    for group in (second, first) if rank == on.odd else (first, second):
        dist.all_reduce(tensor := on.ones(), group=group)
        finish(tensor)


@waits(9)
@on_each_backend
@pytest.mark.parametrize("env", [{}, {"TORCH_FR_BUFFER_SIZE": "0"}], ids=["", "recorder off"])
def test_a_cycle_across_groups_is_named_and_left_alone(on, env):
    def main(rank):
        cross(on, rank, dist.new_group(group_desc="data"), dist.new_group(group_desc="model"))

    with Watched(on, main, env=env) as job:
        text = job.message()
        assert all(process.is_alive() for process in job.processes)
    assert text.startswith(f"Deadlock: ranks 0-{on.odd} wait for each other\n")
    assert all(part in text for part in ('group "data"', 'group "model"', line_of(cross, "all_reduce"), " at:\n"))


@waits(9)
@on_each_backend
def test_stop_ends_a_cycle_of_recvs(on):
    with Watched(on, lambda rank: dist.recv(on.ones(), (rank + 1) % on.size), "stop") as job:
        assert set(job.exit_codes(range(on.size))) == {1}
        assert "recv float32[4] from rank 1" in job.message()


@waits(9)
def test_a_send_that_has_been_received_hides_no_cycle():
    def main(rank):
        send = dist.isend(GLOO.ones(), (rank + 1) % 3)
        for _ in range(2):
            dist.recv(GLOO.ones(), (rank - 1) % 3)
        send.wait()

    with Watched(GLOO, main) as job:
        assert job.message().startswith("Deadlock: ranks 0-2")


@waits(10)
@pytest.mark.parametrize("hook", [None, allreduce_hook], ids=["plain", "hook"])
def test_a_cycle_through_ddps_backward_is_proved(hook):
    def main(rank):
        model, other = DistributedDataParallel(torch.nn.Linear(4, 4)), dist.new_group()
        if hook:
            model.register_comm_hook(None, hook)
        if rank == 2:
            dist.barrier(other)
        model(GLOO.ones()).sum().backward()

    with Watched(GLOO, main, "stop") as job:
        assert set(job.exit_codes(range(3))) == {1}
        text = job.message()
    assert text.startswith("Deadlock: ranks 0-2")
    assert line_of(main, "backward") in text


@waits(9)
@pytest.mark.parametrize("world", ["gloo", "shoal"])
def test_a_cycle_through_one_of_shoals_groups_raises_nothing(world):
    def main(rank):
        cross(GLOO, rank, dist.new_group(backend="shoal"), dist.new_group(backend="gloo"))

    with Watched(GLOO._replace(backend=world), main, hasty=True) as job:
        assert job.message().startswith("Deadlock: ranks 0-2")
        assert all(process.is_alive() for process in job.processes)


@waits(10)
@pytest.mark.gpu
def test_a_cycle_between_the_gpus_queues():
    def main(rank):
        groups = [dist.new_group(), dist.new_group()]
        for group in groups:
            dist.barrier(group)
        for group in reversed(groups) if rank else groups:
            dist.all_reduce(tensor := NCCL.ones(), group=group)
        finish(tensor)

    with Watched(NCCL, main) as job:
        assert "ranks 0-1 wait for each other" in job.message()


@waits(34)
@on_each_backend
def test_a_rank_that_is_elsewhere_is_shown_and_never_stopped(on):
    def load_a_batch():
        marked("shown")

    def main(rank):
        model = DistributedDataParallel(torch.nn.Linear(4, 4).to(on.device))
        if rank == on.odd:
            load_a_batch()
        model(on.ones()).sum().backward()
        finish(model.module.weight.grad)

    with Watched(on, main, "stop") as job:
        text = job.message(60)
        job.mark("shown")
        job.results()
    assert f"has waited 30 s for rank {on.odd}\n" in text
    assert "in load_a_batch" in text


@waits(15)
@on_each_backend
def test_a_slow_rank_with_a_call_in_flight_is_no_cycle(on):
    def main(rank):
        first, second = dist.new_group(), dist.new_group()
        for group in (first, second):
            dist.barrier(group)
        if rank == on.odd:
            work = dist.all_reduce(on.ones(), group=second, async_op=True)
            time.sleep(13)
            dist.all_reduce(on.ones(), group=first, async_op=True).wait()
            work.wait()
        else:
            cross(on, rank, first, second)
        finish(on.ones())

    with Watched(on, main, "stop") as job:
        job.results()
        assert job.said() == []


@waits(34)
def test_a_collective_that_all_have_issued_is_blamed_on_what_lies_below():
    """gloo's connections are cut, while the mesh's shared memory still works."""

    def main(rank):
        marked("cut")
        dist.all_reduce(GLOO.ones())

    with Watched(GLOO, main, links="apart") as job:
        job.marked("watched-0"), job.marked("watched-1"), job.marked("watched-2")
        drop = "add table inet t; add chain inet t c { type filter hook input priority 0; policy drop; }"
        subprocess.run([program("ip"), "netns", "exec", job.network.names[0], program("nft"), drop], check=True)
        job.mark("cut")
        text = job.message(60)
    assert "although all ranks have entered it\n  ranks 0-2  all_reduce float32[4]" in text
    assert "The cause lies below Python" in text


@waits(34)
@pytest.mark.gpu
def test_the_rank_whose_gpu_has_not_begun_is_named():
    def main(rank):
        if rank == 1:
            torch.cuda._sleep(10**12)  # clock cycles
        dist.all_reduce(tensor := NCCL.ones())
        finish(tensor)

    with Watched(NCCL, main) as job:
        assert "below Python: the GPU has not begun it on rank 1." in job.message(60)


@waits(14)
def test_a_cycle_is_proved_where_a_thread_runs_the_job_as_under_ray():
    def main(rank):
        def train():
            join(rank, 3, backend="gloo")
            cross(GLOO, rank, dist.new_group(), dist.new_group())

        (thread := threading.Thread(target=train)).start()
        thread.join()

    with Watched(GLOO, main, "stop", init=False, hasty=True) as job:
        assert set(job.exit_codes(range(3))) == {1}
        assert job.message().startswith("Deadlock: ranks 0-2")


@waits(16)
def test_a_thread_that_will_make_the_missing_call_is_waited_for():
    def main(rank):
        first, second = dist.new_group(), dist.new_group()
        if rank == 2:
            threading.Timer(14, dist.barrier, [first]).start()
        else:
            dist.barrier(first)
        dist.barrier(second)

    with Watched(GLOO, main, "stop") as job:
        job.results()
        assert all(text.startswith("this looks like a deadlock") for text in job.said())
