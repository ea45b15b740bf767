"""Loops on a bare `regroup`, under faults, against training in one process."""

import gc
import random
import threading

import pytest
import torch
import torch.distributed as dist

import shoal
from tests.regroup import loops
from tests.regroup.steps import die, until_lost, who_is_here
from tests.support.ranks import Job

STEPS = 40


def new_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).double()


def new_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def loss_of(model, step, rank, size):
    """The mean over the ranks is the same for any size up to 4."""
    batch = torch.randn(12, 8, generator=torch.Generator().manual_seed(step)).double()[rank::size]
    return (model(batch) - batch.sum(1, keepdim=True)).square().mean()


def flat(parameters):
    return torch.cat([parameter.detach().flatten() for parameter in parameters]).tolist()


@pytest.fixture(scope="module")
def undisturbed():
    model = new_model()
    optimizer = new_optimizer(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, step, 0, 1).backward()
        optimizer.step()
    return pytest.approx(flat(model.parameters()), abs=1e-9)


def train(on_step):
    def compute_loss(model, step):
        loss = loss_of(model, step, dist.get_rank(), dist.get_world_size())
        on_step(step, loss)
        return loss

    gc.disable()  # an old DDP must go with its last reference, or its hooks would fire beside the new one's
    model = new_model()
    loops.train(model, new_optimizer(model), compute_loss, STEPS)
    return flat(model.parameters())


@pytest.mark.parametrize("seed", range(6))
def test_training_ends_as_if_nothing_had_happened_wherever_in_a_step_ranks_die(seed, undisturbed):
    chance = random.Random(seed)
    deaths = {rank: (chance.choice([0, 1, 9]), chance.uniform(0, 0.01)) for rank in chance.sample(range(4), 2)}

    def work(rank):
        def on_step(step, _):
            if rank in deaths and step == deaths[rank][0]:
                threading.Timer(deaths[rank][1], die).start()
            if rank in deaths and step == STEPS - 1:
                die()

        return train(on_step)

    with Job(4, work, backend="shoal") as job:
        first, second = job.results(set(range(4)) - deaths.keys())
    assert first == second == undisturbed


@pytest.mark.parametrize("behind", [0, 2])
def test_a_survivor_that_is_one_step_behind_gets_the_state_of_one_ahead(behind, undisturbed):
    def work(rank):
        seen = []

        def on_step(step, _):
            seen.append(step)
            if step == 7 and rank == behind:  # the others get this step's gradients, and this rank does not
                torch.optim.Adam.step, update = fail_once, torch.optim.Adam.step
                fail_once.restore = lambda: setattr(torch.optim.Adam, "step", update)

        def fail_once(_):
            fail_once.restore()
            raise shoal.PeerLost("as if backward had failed")

        return train(on_step), seen

    with Job(3, work, backend="shoal") as job:
        assert job.results() == [(undisturbed, list(range(STEPS)))] * 3


def test_sharded_state_comes_back_from_the_manager_in_a_smaller_world(undisturbed, tmp_path):
    def work(rank):
        seen = []

        def compute_loss(model, step):
            seen.append(step)
            if (rank, step) in ((0, 14), (2, 25)):
                die()
            return loss_of(model, step, dist.get_rank(), dist.get_world_size())

        model = loops.train_sharded(new_model, compute_loss, STEPS, tmp_path)
        return (
            flat(parameter.full_tensor() for parameter in model.parameters()),
            seen.count(10),
            seen.count(9),
        )

    with Job(4, work, backend="shoal") as job:
        assert job.results([1, 3]) == [(undisturbed, 2, 1)] * 2


@pytest.mark.parametrize("save", ["save", "async_save"])
@pytest.mark.parametrize("delay_s", [0.005, 0.03])
def test_sharded_training_survives_a_death_around_a_save(save, delay_s, undisturbed, tmp_path):
    def work(rank):
        def compute_loss(model, step):
            if rank == 0 and step == 19 and dist.get_world_size() == 3:
                threading.Timer(delay_s, die).start()
            if rank == 0 and step == STEPS - 1:
                die()
            return loss_of(model, step, dist.get_rank(), dist.get_world_size())

        model = loops.train_sharded(new_model, compute_loss, STEPS, tmp_path, save)
        return flat(parameter.full_tensor() for parameter in model.parameters())

    with Job(3, work, backend="shoal") as job:
        assert job.results([1, 2]) == [undisturbed] * 2


def test_a_job_under_drop_in_regroups_and_is_still_called_gloo(tmp_path):
    def work(rank):
        shoal.drop_in()
        dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=rank, world_size=3)
        if rank == 0:
            die()
        until_lost()
        shoal.regroup()
        dist.monitored_barrier()
        return dist.get_backend(), who_is_here(rank)

    with Job(3, work) as job:
        assert job.results([1, 2]) == [("gloo", [1, 2])] * 2
