"""Ranks that disagree. test_matrix.py has collective, dtype, size, operator and root."""

import pytest
import torch
import torch.distributed as dist

import shoal
from tests.faults.trials import Trial, line_of, mark, marked, waits
from tests.faults.workloads import WORKLOADS

both_links = pytest.mark.parametrize("links", ["shared", "tcp"])


@waits(1)
@both_links
def test_a_mismatch_in_a_subgroup_gives_global_ranks_and_each_sides_line_and_spares_the_world(links):
    def work(rank):
        group, tensor = dist.new_group([1, 2, 4], group_desc="odd"), torch.ones(4)
        message = None
        if rank in (1, 2, 4):
            with pytest.raises(shoal.Mismatch) as caught:
                if rank == 4:
                    dist.reduce(tensor, 1, group=group)
                else:
                    dist.all_reduce(tensor, group=group)
            assert caught.value.ranks == [4]
            assert tensor.tolist() == [1] * 4
            message = str(caught.value)
        dist.barrier()
        return message

    with Trial(work, links, 5) as trial:
        for message in filter(None, trial.results()):
            head, majority, minority, _ = message.splitlines()
            assert head == 'the ranks of group "odd" disagree at collective 1'
            assert majority.split()[:-1] == ["ranks", "1-2", "all_reduce", "float32[4]"]
            assert majority.endswith(line_of(work, "dist.all_reduce"))
            assert minority.split()[:-1] == ["rank", "4", "reduce", "float32[4]", "root=1"]
            assert minority.endswith(line_of(work, "dist.reduce"))


@waits(1)
@both_links
def test_splits_that_do_not_fit_name_the_rank_that_is_in_every_bad_pair(links):
    def work(rank):
        sent = [3, 1, 2, 2] if rank == 2 else [2] * 4
        dist.all_to_all_single(torch.empty(8), torch.ones(8), [2] * 4, sent)

    with Trial(work, links) as trial:
        assert all("sends [3, 1, 2, 2]" in message for message in trial.errors(shoal.Mismatch, [2]))


@waits(1)
@both_links
@pytest.mark.parametrize("count", [8, 1 << 20])
def test_a_recv_that_is_smaller_than_its_send_fails_everybody_and_is_left_untouched(links, count):
    def work(rank):
        room = torch.zeros(count)
        try:
            if rank == 1:
                dist.send(torch.ones(count), 3)
            if rank == 3:
                dist.recv(room[:4], 1)
            dist.barrier()
        finally:
            assert not room.any()

    with Trial(work, links) as trial:
        for message in trial.errors(shoal.Mismatch, [1, 3]):
            assert f"send float32[{count}] to rank 3" in message
            assert line_of(work, "dist.send") in message
            assert line_of(work, "dist.recv") in message


@waits(1)
def test_a_send_that_does_not_fit_is_shown_although_its_rank_has_exited():
    def work(rank):
        if rank == 0:
            return dist.send(torch.ones(8), 1)
        marked("gone")
        dist.recv(torch.empty(4), 0)

    with Trial(work, size=2) as trial:
        trial.results([0])
        trial.mark("gone")
        assert line_of(work, "dist.send") in trial.errors(shoal.Mismatch, [0, 1], [1])[0]


@waits(2)
def test_a_mismatch_does_not_wait_for_a_rank_that_is_elsewhere():
    def work(rank):
        dist.barrier()
        if rank == 3:
            marked("raised")
        try:
            dist.all_reduce(torch.ones(2 if rank == 1 else 1))
        finally:
            mark("raised")

    with Trial(work) as trial:
        outcomes = trial.outcomes()
    assert all(isinstance(o.error, shoal.Mismatch) and 1 in o.error.ranks for o in outcomes)
    assert "not there yet" in str(outcomes[3].error)


@waits(2)
@pytest.mark.parametrize("workload", ["ddp", "fsdp"])
def test_a_stray_collective_in_a_training_step_is_a_mismatch(workload):
    def work(rank):
        run = WORKLOADS[workload](rank, 4, [])
        for step in range(5):
            if (rank, step) == (2, 3):
                dist.all_reduce(torch.ones(1))
            run(step)

    with Trial(work) as trial:
        assert all("workloads.py:" in message for message in trial.errors(shoal.Mismatch, [2]))
