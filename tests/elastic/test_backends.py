"""The same training when the default group is gloo, NCCL or mixed."""

import pytest

import shoal
from shoal.checkpoint import Manager
from tests.elastic.training import LARGE, Script, Training
from tests.support.devices import sharing_one_gpu
from tests.support.ranks import Job

ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
ON_A_GPU = [
    pytest.param(backend, Training(kind, device="cuda"), marks=pytest.mark.gpu)
    for backend in ("nccl", "cpu:gloo,cuda:nccl")
    for kind in ("ddp", "fsdp")
]


@pytest.mark.parametrize(
    ("backend", "training"),
    [("gloo", Training("ddp", LARGE)), ("gloo", Training("hsdp")), ("cpu:gloo,cuda:gloo", Training()), *ON_A_GPU],
    ids=lambda value: getattr(value, "kind", value),
)
def test_two_deaths_one_of_them_during_a_save_cost_a_step_at_most(backend, training, tmp_path):
    def work(rank):
        script = Script({0: (3, "forward"), 3: (8, "start")}.get(rank))
        return training.run(script, manager=Manager(tmp_path), save_every=4), script.steps_lost

    def variables(rank):
        return ON_LOOPBACK | sharing_one_gpu(rank) | {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}

    with Job(4, work, backend=backend, group_timeout=600, env=variables) as job:
        assert all(result == training.undisturbed() and lost <= 1 for result, lost in job.results([1, 2]))


def test_an_error_of_one_rank_frees_the_others_from_gloo_and_ends_them():
    def work(rank):
        Training().run(lambda *at: (rank, *at) == (1, 3, "forward") and 1 / 0)

    with Job(2, work, backend="gloo", group_timeout=600, env=ON_LOOPBACK) as job:
        other, culprit = (outcome.error for outcome in job.outcomes())
    assert type(culprit) is ZeroDivisionError
    assert type(other) is shoal.PeerLost and "rank 1 raised ZeroDivisionError" in str(other)
