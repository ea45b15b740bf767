"""Ctrl-C in every wait."""

import itertools
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.faults.trials import Trial, join, mark, marked, waits
from tests.faults.workloads import WORKLOADS


def pending():
    return dist.all_reduce(torch.ones(1), async_op=True)


WAITS = {
    "collective": lambda: dist.all_reduce(torch.ones(1 << 20)),
    "work": lambda: pending().wait(),
    "work with a timeout": lambda: pending().wait(timedelta(seconds=80)),
    "future": lambda: pending().get_future().wait(),
    "send": lambda: dist.send(torch.ones(1 << 20), 1),
    "recv": lambda: dist.recv(torch.empty(1), 1),
    "recv from any rank": lambda: dist.recv(torch.empty(1)),
    "monitored_barrier": lambda: dist.group.WORLD.monitored_barrier(timedelta(seconds=80)),
    "destroy": lambda: (pending(), dist.destroy_process_group()),
}


def interrupt(trial):
    """The other ranks never come, so only the signal can end the wait."""
    trial.marked("waiting")
    time.sleep(0.7)
    trial.signal(0, signal.SIGINT)
    (outcome,) = trial.outcomes([0], timeout=20)
    assert isinstance(outcome.error, KeyboardInterrupt), outcome.traceback
    assert trial.exit_codes([0]) == [1]


def begin_waiting():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    mark("waiting")


@waits(1)
@pytest.mark.parametrize(("name", "links"), list(zip(WAITS, itertools.cycle(["shared", "tcp"]))))
def test_ctrl_c_ends_a_wait(name, links):
    with Trial(lambda rank: marked("never") if rank else (begin_waiting(), WAITS[name]()), links, 2) as trial:
        interrupt(trial)


@waits(1)
@pytest.mark.parametrize("workload", ["ddp", "fsdp"])
def test_ctrl_c_ends_a_training_step(workload):
    def work(rank):
        run = WORKLOADS[workload](rank, 2, [])
        run(0)
        run(1)
        marked("never") if rank else begin_waiting()
        run(2)

    with Trial(work, size=2) as trial:
        interrupt(trial)


@waits(1)
@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_ends_init(rank):
    with Trial(lambda _: (begin_waiting(), join(rank, 2)), size=1, init=False) as trial:
        interrupt(trial)
