"""Jobs that cannot start."""

import pytest
import torch.distributed as dist

import shoal
from shoal._mesh.join import attempt
from tests.faults.trials import Trial, join, mark, marked, waits

any_links = pytest.mark.parametrize("links", ["shared", "hosts"])


@waits(9)
@any_links
@pytest.mark.parametrize("missing", [[0], [2, 4]])
def test_init_names_the_ranks_that_never_join(links, missing):
    present = [rank for rank in range(5) if rank not in missing]

    def work(index):
        mark(f"started-{index}")
        for other in range(len(present)):
            marked(f"started-{other}")
        join(present[index], 5, timeout_s=8)

    with Trial(work, links, len(present), init=False) as trial:
        assert all("did not join" in message for message in trial.errors(shoal.Timeout, missing))


@waits(1)
@any_links
@pytest.mark.parametrize("claims", [[0, 1, 1, 3], [0, 0, 2, 3]])
def test_init_names_the_processes_that_claim_one_rank(links, claims):
    with Trial(lambda index: join(claims[index], 4), links, init=False) as trial:
        rivals = [trial.processes[index].pid for index in range(4) if claims[index] == claims[1]]
        for message in trial.errors(shoal.Mismatch, [claims[1]]):
            assert all(f"pid {pid} " in message for pid in rivals)


@waits(2)
def test_a_process_that_claims_a_rank_of_a_running_job_is_turned_away_and_the_job_goes_on():
    def work(index):
        if index == 3:
            marked("running")
            return join(1, 3)
        join(index, 3)
        mark("running")
        marked("refused")
        dist.barrier()

    with Trial(work, init=False) as trial:
        trial.errors(shoal.Mismatch, [1], [3])
        trial.mark("refused")
        trial.results([0, 1, 2])


@waits(4)
@any_links
def test_init_names_the_rank_with_another_world_size(links):
    with Trial(lambda rank: join(rank, 5 if rank == 2 else 4), links, init=False) as trial:
        assert all("world size 5" in message for message in trial.errors(shoal.Mismatch, [2]))


@waits(1)
@any_links
def test_init_names_the_rank_with_another_version(links):
    def work(rank):
        if rank == 3:
            attempt.__version__ = "0.0.1"
        join(rank, 4)

    with Trial(work, links, init=False) as trial:
        assert all("shoal version 0.0.1" in message for message in trial.errors(shoal.Mismatch, [3]))


@waits(1)
def test_a_rank_with_another_secret_is_told_so():
    secret = lambda rank: {"SHOAL_SECRET": "other"} if rank == 3 else {}  # noqa: E731
    with Trial(lambda rank: join(rank, 4), "hosts", env=secret, init=False) as trial:
        assert "SHOAL_SECRET" in trial.errors(shoal.Mismatch, [0, 3], [3])[0]


@waits(1)
def test_a_job_over_several_hosts_without_a_secret_works_and_warns_once():
    with Trial(lambda rank: dist.barrier(), "hosts", env={"SHOAL_SECRET": ""}) as trial:
        trial.results()
        assert len(trial.warnings("SHOAL_SECRET is not set")) == 1
