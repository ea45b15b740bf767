"""Whenever ranks die, training ends as it does in one undisturbed process."""

import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shoal
from shoal.elastic import _copies, _recall, _run
from tests.elastic.training import LARGE, Script, Training, die_in, die_together
from tests.regroup.steps import die
from tests.support.hosts import network
from tests.support.ranks import Job, run_ranks


def survivors_of(training, size, deaths, *, also=lambda step, moment: None, together=False, job=None, **options):
    """Checks the result of each survivor, and returns the most steps that a fault undid."""

    def work(rank):
        script = Script(deaths.get(rank), also, lambda: die_together(Path(folder), len(deaths)) if together else die())
        return training.run(script, **options), script.begun, script.steps_lost

    with tempfile.TemporaryDirectory() as folder, Job(size, work, **{"backend": "shoal", **(job or {})}) as running:
        outcomes = running.results(set(range(size)) - deaths.keys())
        assert not any(outcome.returned or outcome.error for outcome in running.outcomes(deaths))
    assert all(result == training.undisturbed() for result, _, _ in outcomes)
    return max(lost for _, _, lost in outcomes)


@pytest.mark.parametrize(("kind", "size"), [("ddp", 1), ("fsdp", 3)])
def test_an_undisturbed_run_does_each_step_once(kind, size):
    training = Training(kind)
    results = run_ranks(size, lambda _: (training.run(script := Script()), script.begun), backend="shoal")
    assert all(result == training.undisturbed() and begun == list(range(training.steps)) for result, begun in results)


@pytest.mark.parametrize("training", [Training("ddp", LARGE), Training("fsdp"), Training("hsdp")], ids=lambda t: t.kind)
def test_each_death_costs_one_step_at_most_wherever_in_a_step_it_comes(training):
    deaths = {0: (1, "start"), 3: (4, "forward"), 1: (7, "backward"), 4: (training.steps - 1, "end")}
    assert survivors_of(training, 5, deaths) <= 1


def test_a_replicated_state_loses_no_finished_step_and_outlives_all_ranks_but_one():
    assert survivors_of(Training("ddp", LARGE), 4, {0: (5, "update"), 1: (5, "update"), 2: (8, "start")}) == 0


def test_hsdp_outlives_a_whole_replica():
    assert survivors_of(Training("hsdp"), 4, {0: (5, "start"), 1: (5, "start")}, together=True) <= 1


@pytest.mark.parametrize("every_step", [True, False])
def test_a_step_that_is_cut_after_its_update_is_not_kept(every_step):
    def average_the_loss(step, moment):
        if moment == "update" and (every_step or step == 6):
            dist.all_reduce(torch.zeros(1))

    lost = survivors_of(Training("ddp", LARGE), 3, {1: (6, "update")}, also=average_the_loss)
    assert lost == 0 if every_step else 0 < lost < _copies.FINISH_EVERY


@pytest.mark.parametrize("through", [torch.Tensor.detach, lambda parameter: parameter.data], ids=["detach", "data"])
def test_weights_that_a_step_moves_before_its_update_are_not_kept(through):
    class Perturbed(Training):
        def step(self, state, inputs, weight, at):
            through(next(state["model"].parameters())).mul_(0.9)
            super().step(state, inputs, weight, at)

    survivors_of(Perturbed("ddp", LARGE), 2, {0: (6, "forward")})


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_deaths_before_and_after_the_loop(kind):
    deaths = {0: (None, "setup"), 1: (None, "restored"), 3: (None, "finished")}
    assert survivors_of(Training(kind), 4, deaths) == 0


@pytest.mark.parametrize(
    ("owner", "name", "call", "after"),
    [
        pytest.param(_copies.Copier, "survey", 1, False, marks=pytest.mark.long),
        (_copies.Copier, "take", 1, True),
        pytest.param(_copies.Copier, "survey", 2, True, marks=pytest.mark.long),
        pytest.param(_copies.Copier, "take", 4, False, marks=pytest.mark.long),
        (_copies.Copier, "take", 4, True),
        (_copies.Copier, "confirm", 2, False),
    ],
)
def test_a_death_during_a_copy(owner, name, call, after):
    training = Training("fsdp")

    def work(rank):
        if rank == 1:
            die_in(owner, name, call, after)
        return training.run(script := Script()), script.steps_lost

    with Job(3, work, backend="shoal") as job:
        assert all(result == training.undisturbed() and lost <= 1 for result, lost in job.results([0, 2]))


@pytest.mark.parametrize(
    ("owner", "name", "after"),
    [
        pytest.param(_run._Run, "_call_the_roll", False, marks=pytest.mark.long),
        pytest.param(_recall, "_offer", False, marks=pytest.mark.long),
        (_recall._Memory, "_read", True),
        pytest.param(_copies.Copier, "take", False, marks=pytest.mark.long),
        (_copies.Copier, "take", True),
    ],
)
def test_a_second_death_during_the_recovery(owner, name, after):
    training = Training("fsdp")

    def work(rank):
        def at(step, moment):
            if (rank, step, moment) == (0, 4, "start"):
                die()
            if (rank, step, moment) == (1, 4, "start"):  # ranks 0 and 2 hold each other's copies, as do 1 and 3
                die_in(owner, name, after=after)

        return training.run(at)

    with Job(4, work, backend="shoal") as job:
        assert all(result == training.undisturbed() for result in job.results([2, 3]))


def test_rarer_copies_cost_the_steps_since_the_last():
    assert survivors_of(Training("fsdp"), 3, {2: (7, "backward")}, copy_every=4) == 3


def test_loader_workers_that_read_ahead_skip_and_repeat_nothing():
    survivors_of(Training("ddp", workers=2), 3, {0: (3, "forward")})


def test_a_shard_and_its_copy_both_lost_is_an_error_that_says_what_to_do(tmp_path):
    def work(rank):
        Training("fsdp", 8).run(lambda step, _: step == 4 and rank in (1, 3) and die_together(tmp_path, 2))

    with Job(4, work, backend="shoal") as job:
        errors = [outcome.error for outcome in job.outcomes([0, 2])]
    assert all(type(error) is shoal.Error for error in errors)
    for text in map(str, errors):
        assert "on ranks 1, 3 is lost, and so is its copy" in text and "manager=" in text


def test_the_copies_of_a_lost_host_are_on_other_hosts():
    with network(3) as net:
        hosts = [net.names[rank % 3] for rank in range(6)]  # by rank alone, 0 and 3 would hold each other's
        deaths = {0: (4, "start"), 3: (4, "start")}
        assert survivors_of(Training("fsdp"), 6, deaths, together=True, job={"hosts": hosts}) <= 1
