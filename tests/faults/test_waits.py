"""Every way of awaiting a recv is watched, and nothing that will end by itself is a deadlock."""

import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import tqdm

import shoal
from tests.faults.trials import Trial, marked, waits

LATE_S = 16  # past the last moment at which a deadlock would be raised


def poll(work):
    while not work.is_completed():
        time.sleep(0.05)
    work.wait()


def await_an_event(work):
    done = threading.Event()
    work.get_future().add_done_callback(lambda _: done.set())
    done.wait()
    work.wait()


def with_a_finished_one(work):
    finished = dist.isend(torch.ones(1), dist.get_rank(), tag=7)
    return [finished.get_future(), work.get_future()]


BLOCKING = {
    "then": lambda work: work.get_future().then(lambda done: done.value()).then(lambda done: done.value()).wait(),
    "wait_all": lambda work: torch.futures.wait_all(with_a_finished_one(work)),
    "collect_all": lambda work: torch.futures.collect_all([work.get_future()]).then(lambda both: both.value()).wait(),
}
WAYS = BLOCKING | {
    "polling": poll,
    "event": await_an_event,
    "mixed": lambda work: torch.futures.wait_all([work.get_future(), torch.futures.Future()]),
}


@waits(5)
@pytest.mark.parametrize("way", WAYS)
def test_a_recv_times_out_however_it_is_awaited(way):
    def work(rank):
        dist.barrier()
        if rank == 1:
            return marked("timed out")
        dist.group.WORLD.set_timeout(timedelta(seconds=2))
        recv = dist.irecv(torch.ones(1), 1)
        time.sleep(0.5)  # so that the engine has reported the stall before anybody awaited it
        WAYS[way](recv)

    with Trial(work, size=2) as trial:
        error = trial.outcomes([0], 60)[0].error
    assert "recv float32[1] from rank 1" in str(error) and "has waited 2 s for rank 1" in str(error)
    assert isinstance(error, shoal.Timeout) or way == "mixed"


@waits(8)
@pytest.mark.parametrize("way", BLOCKING)
def test_recvs_that_are_awaited_through_futures_can_be_a_deadlock(way):
    with Trial(lambda rank: BLOCKING[way](dist.irecv(torch.ones(1), 1 - rank)), size=2) as trial:
        trial.errors(shoal.Deadlock, [0, 1])


@waits(6)
def test_a_recv_that_is_polled_between_other_calls_does_not_time_out():
    def work(rank):
        dist.barrier()
        dist.group.WORLD.set_timeout(timedelta(seconds=4))
        stop = dist.irecv(torch.ones(1), 1) if rank == 0 else None
        for _ in range(60):
            assert rank == 1 or not stop.is_completed()
            dist.barrier()
            time.sleep(0.1)
        dist.send(torch.ones(1), 0) if rank else stop.wait()

    with Trial(work, size=2) as trial:
        trial.results()


def send():
    dist.send(torch.ones(1), 1)


def by_callback(backend):
    def arrange(rank):
        group = dist.new_group([0, 2], backend=backend)
        time.sleep(LATE_S * (rank == 2))
        if rank != 1:
            dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().then(lambda _: rank or send())

    return arrange


def by_a_recvs_callback(rank):
    if rank == 0:
        dist.irecv(torch.ones(1), 2).get_future().add_done_callback(lambda _: send())
    elif rank == 2:
        time.sleep(LATE_S)
        dist.send(torch.ones(1), 0)


def by_alarm(rank):
    if rank == 0:
        signal.signal(signal.SIGALRM, lambda *_: send())
        signal.alarm(LATE_S)


def by_a_timed_wait(rank):
    if rank == 0:
        recv = dist.irecv(torch.ones(1), 1, tag=1)
        with pytest.raises(shoal.Timeout):
            recv.wait(timedelta(seconds=LATE_S))
        send()


RESCUES = {
    "callback": by_callback("shoal"),
    "gloo's callback": by_callback("gloo"),
    "recv's callback": by_a_recvs_callback,
    "timer": lambda rank: rank or threading.Timer(LATE_S, dist.send, (torch.ones(1), 1)).start(),
    "thread": lambda rank: rank or threading.Thread(target=lambda: (time.sleep(LATE_S), send()), daemon=True).start(),
    "alarm": by_alarm,
    "timed wait": by_a_timed_wait,
}


@waits(LATE_S + 1)
@pytest.mark.parametrize("rescue", RESCUES)
def test_a_cycle_that_will_end_by_itself_is_no_deadlock(rescue):
    def work(rank):
        dist.barrier()
        RESCUES[rescue](rank)
        if rank < 2:
            dist.recv(torch.ones(1), 1 - rank)
        if rank == 1:
            dist.send(torch.ones(1), 0)

    with Trial(work, size=3, env={"GLOO_SOCKET_IFNAME": "lo"}) as trial:
        trial.results()
        assert all("could yet make the missing call" in warning for warning in trial.warnings())


@waits(13)
def test_idle_threads_and_callbacks_that_are_stuck_too_do_not_hide_a_deadlock():
    def work(rank):
        bar = tqdm.tqdm(disable=False, leave=False)
        threading.Thread(target=lambda: threading.Event().wait(), daemon=True).start()
        dist.irecv(torch.ones(1), 1 - rank, tag=1).get_future().then(lambda _: bar.close())
        dist.recv(torch.ones(1), 1 - rank)

    with Trial(work, size=2) as trial:
        trial.errors(shoal.Deadlock, [0, 1])
