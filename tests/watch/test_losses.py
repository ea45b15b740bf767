"""Ranks that die, raise, leave early or freeze."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from tests.faults.trials import line_of, mark, waits
from tests.support.ranks import wait_until
from tests.watch.jobs import GLOO, Watched, crash, finish, on_each_backend, stay


def fail():
    raise ValueError("a bad batch")


def fail_and_destroy():
    try:
        fail()
    finally:
        dist.destroy_process_group()


ENDS = {
    "kill": (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed or crashed"),
    "crash": (crash, "was killed or crashed"),
    "raise": (fail, "raised ValueError: a bad batch (at "),
    "finally": (fail_and_destroy, "raised ValueError: a bad batch (at "),
}


@waits(3)
@on_each_backend
@pytest.mark.parametrize("others", ["wait", "compute"])
@pytest.mark.parametrize("end", ENDS)
def test_the_first_cause_is_named_once(on, end, others):
    def main(rank):
        groups = [dist.new_group() for _ in range(3)]
        dist.barrier(groups[0])
        if rank == on.odd:
            time.sleep(0.3)
            ENDS[end][0]()
        if others == "wait":
            dist.all_reduce(tensor := on.ones(), group=groups[0])
            finish(tensor)
        stay()

    with Watched(on, main) as job:
        text = job.message()
        assert text.startswith(f"PeerLost: rank {on.odd} (pid {job.processes[on.odd].pid} on ")
        assert ENDS[end][1] in text
        assert len(wait_until(lambda: list(job.folder.glob("shoal-trace-*.json")))) == 1


@waits(3)
@pytest.mark.parametrize("end", ["kill", "raise"])
def test_every_host_names_it(end):
    def main(rank):
        ENDS[end][0]() if rank == 0 else dist.barrier()

    with Watched(GLOO, main, links="hosts") as job:
        job.exit_codes(range(3))
        said = job.said()
    assert len(said) == (3 if end == "raise" else 2)
    assert all(text.startswith("PeerLost: rank 0 ") for text in said)


@waits(3)
@on_each_backend
@pytest.mark.parametrize(
    "end", [lambda: None, dist.destroy_process_group, lambda: os._exit(0)], ids=["exit", "destroy", "_exit"]
)
def test_a_rank_that_finishes_early_is_named(on, end):
    def main(rank):
        if rank == on.odd:
            return end()
        dist.all_reduce(tensor := on.ones())
        finish(tensor)

    with Watched(on, main) as job:
        text = job.message()
    assert text.startswith(f"PeerLost: rank {on.odd} ")
    assert "the others need it" in text


@waits(3)
def test_a_recv_from_a_rank_that_has_finished():
    def main(rank):
        if rank == 0:
            dist.recv(GLOO.ones(), 2)
        elif rank == 1:
            stay()

    with Watched(GLOO, main) as job:
        text = job.message()
    assert text.startswith("PeerLost: rank 2 ")
    assert line_of(main, "dist.recv") in text


@waits(16)
@on_each_backend
def test_a_frozen_rank_is_named_and_may_come_back_after_any_time(on):
    def main(rank):
        if rank == on.odd:
            mark("freezing")
            os.kill(os.getpid(), signal.SIGSTOP)
        dist.all_reduce(tensor := on.ones(1))
        return finish(tensor)

    with Watched(on, main, env={"SHOAL_PEER_TIMEOUT": "4"}) as job:
        assert f"s from rank {on.odd} " in job.message()
        time.sleep(max(0, job.marked("freezing") + 6 - time.monotonic()))
        job.signal(on.odd, signal.SIGCONT)
        assert job.results() == [on.size] * on.size
        assert len(job.said()) == 1


@waits(7)
@on_each_backend
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_stop_ends_a_job_that_has_lost_a_rank(on, number):
    def main(rank):
        os.kill(os.getpid(), number) if rank == on.odd else stay()

    with Watched(on, main, "stop", env={"SHOAL_PEER_TIMEOUT": "4"}) as job:
        assert set(job.exit_codes(on.others)) == {1}
        assert len(job.warnings(f"PeerLost: rank {on.odd} ")) == 1


@waits(6)
def test_the_backends_own_timeout_is_blamed_on_the_rank_that_never_came():
    def main(rank):
        group = dist.new_group(timeout=timedelta(seconds=4))
        stay() if rank == 2 else dist.barrier(group)

    with Watched(GLOO, main) as job:
        text = job.message()
    assert text.startswith("Timeout: barrier (collective 1) of group")
    assert "for rank 2\n" in text
