"""A group that is destroyed inside `except` or `finally`: the exception may have been handled, or may be fatal."""

import time

import pytest
import torch
import torch.distributed as dist

import shoal
from tests.faults.trials import Trial, mark, marked, waits

LARGE = 1 << 20  # elements: such a send waits for its recv


def leave_handling(kind, group=None):
    try:
        raise kind
    except kind:
        mark("leaving")
        dist.destroy_process_group(group)


def crash():
    try:
        raise ValueError("a bad batch")
    finally:
        dist.destroy_process_group()


@waits(2)
@pytest.mark.parametrize("links", ["shared", "tcp"])
@pytest.mark.parametrize("kind", [StopIteration, KeyboardInterrupt, GeneratorExit])
def test_a_handled_exception_drops_no_send_or_collective_and_fails_nobody(links, kind):
    def work(rank):
        x, total = torch.full((LARGE,), float(rank)), torch.ones(LARGE)
        if rank == 1:
            marked("leaving")
            time.sleep(0.7)
        dist.all_reduce(total, async_op=True)
        if rank == 0:
            dist.isend(x + 5, 1)
            leave_handling(kind)
        elif rank == 1:
            dist.recv(x, 0)
            assert x.eq(5).all()
            time.sleep(0.5)
            dist.send(x, 2)
        else:
            assert dist.recv(x) == 1  # from any rank, while rank 0 leaves
        if rank:
            dist.destroy_process_group()
        assert total.eq(3).all()

    with Trial(work, links, 3) as trial:
        trial.results()
        assert (trial.warnings(), list(trial.folder.glob("shoal-trace-*"))) == ([], [])


@waits(2)
def test_a_rank_that_is_needed_after_a_handled_exception_is_named_with_both_readings():
    with Trial(
        lambda rank: dist.barrier() if rank else (leave_handling(StopIteration), marked("seen")), size=2
    ) as trial:
        (message,) = trial.errors(shoal.PeerLost, [0], [1])
    assert 'destroyed group "world" before the first collective, while handling that' in message


@waits(3)
@pytest.mark.parametrize("blocked_in", ["this group", "another group"])
def test_a_crash_through_finally_is_not_held_up_by_a_send_that_nobody_will_receive(blocked_in):
    def work(rank):
        other = dist.new_group()
        if rank == 1:
            return dist.barrier(other if blocked_in == "this group" else None)
        dist.isend(torch.ones(LARGE), 1, group=other)
        crash()

    with Trial(work, size=2) as trial:
        assert "raised ValueError: a bad batch" in trial.errors(shoal.PeerLost, [0], [1])[0]
        assert isinstance(trial.outcomes([0])[0].error, ValueError)


@waits(2)
def test_a_crash_through_finally_fails_a_recv_from_any_rank_and_leaves_a_trace():
    with Trial(
        lambda rank: (crash, lambda: dist.recv(torch.ones(1)), lambda: marked("never"))[rank](), size=3
    ) as trial:
        assert "raised ValueError: a bad batch" in trial.errors(shoal.PeerLost, [0], [1])[0]
        trial.exit_codes([0])
        (trace,) = trial.folder.glob("shoal-trace-*")
        assert "rank 0 (pid" in trace.read_text()
