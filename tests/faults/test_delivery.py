"""What a rank has sent arrives, however abruptly that rank ends afterwards."""

import os
import signal
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import shoal
from tests.faults.trials import Trial, mark, marked, waits
from tests.support.ranks import wait_until

SLOW_BITS_PER_S = 20_000_000  # so that data is still in the sender's kernel when its last write returns


def ramp(count):
    return torch.arange(count, dtype=torch.int32)


def chatter(to):
    """Keeps data on its way to a rank, whose kernel therefore resets the connection when it ends."""
    return [dist.isend(torch.ones(4000), to, tag=99) for _ in range(60)]


@waits(2)
@pytest.mark.parametrize("links", ["shared", "tcp", "hosts"])
def test_small_sends_can_be_received_after_the_death_of_their_sender_has_failed_the_group(links):
    counts = [0, 10, 16_000, 1500, *[16_000] * 10]

    def work(rank):
        marked("go")
        if rank == 0:
            marked("chatter")
            for count in counts:
                dist.send(ramp(count), 1, tag=count % 7)
            os._exit(0)
        if rank == 1:
            chatter(0)
            mark("chatter")
        with pytest.raises(shoal.PeerLost, match="killed or crashed"):
            dist.barrier()
        for count in counts if rank == 1 else []:
            received = torch.zeros(count, dtype=torch.int32)
            assert dist.recv(received, 0 if count % 2 else None, tag=count % 7) == 0
            assert torch.equal(received, ramp(count))
        with pytest.raises(shoal.PeerLost):
            dist.recv(ramp(1), 0)

    with Trial(work, links, 3) as trial:
        if trial.network:
            trial.network.shape(SLOW_BITS_PER_S)
        trial.mark("go")
        trial.results([1, 2])


@waits(2)
@pytest.mark.parametrize("links", ["shared", "tcp", "hosts"])
def test_a_large_send_arrives_although_its_sender_exits_at_once(links):
    def work(rank):
        marked("go")
        if rank == 0:
            dist.send(ramp(400_000), 1)
            os._exit(0)
        if rank == 2:
            return marked("received")
        receiving = dist.irecv(received := torch.zeros(400_000, dtype=torch.int32), 0)
        chatter(0)
        receiving.wait()
        mark("received")
        return torch.equal(received, ramp(400_000))

    with Trial(work, links, 3) as trial:
        if trial.network:
            trial.network.shape(SLOW_BITS_PER_S)
        trial.mark("go")
        assert trial.results([1]) == [True]


@waits(2)
@pytest.mark.parametrize("links", ["shared", "tcp"])
def test_news_of_a_death_does_not_overtake_what_the_dead_rank_had_sent(links):
    def work(rank):
        dist.barrier()
        if rank == 0:
            marked("stopped")
            dist.send(ramp(5000), 1)
            os._exit(0)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(shoal.PeerLost):
            dist.barrier()
        if rank == 2:
            mark("told")
            return marked("received")
        dist.recv(received := torch.zeros(5000, dtype=torch.int32), 0)
        mark("received")
        return torch.equal(received, ramp(5000))

    with Trial(work, links, 3) as trial:
        wait_until(lambda: psutil.Process(trial.processes[1].pid).status() == psutil.STATUS_STOPPED, 90)
        trial.mark("stopped")
        trial.marked("told")
        time.sleep(0.1)
        trial.signal(1, signal.SIGCONT)
        assert trial.results([1]) == [True]


@waits(3)
@pytest.mark.parametrize("links", ["shared", "tcp", "hosts"])
@pytest.mark.parametrize("count", [1, 300_000])
def test_a_collective_finishes_everywhere_although_each_rank_exits_as_it_returns(links, count):
    def work(rank):
        marked("go")
        dist.all_reduce(tensor := ramp(count))
        os._exit(0 if torch.equal(tensor, 5 * ramp(count)) else 2)

    with Trial(work, links, 5) as trial:
        if trial.network:
            trial.network.shape(SLOW_BITS_PER_S)
        trial.mark("go")
        assert [outcome.traceback for outcome in trial.outcomes()] == [""] * 5
        assert trial.exit_codes(range(5)) == [0] * 5
