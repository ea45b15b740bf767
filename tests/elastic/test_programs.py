"""Training loops as people write them. Each is right through a fault, or is told at once what to change."""

import logging.handlers
import multiprocessing

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import shoal
from tests.regroup.steps import die
from tests.support.ranks import Job, run_ranks

INPUTS = torch.randn(96, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
BATCH, STEPS = 8, 12


class CountsInPython(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["calls"] = self.state[parameter].get("calls", 0) + 1
        super().step()


class Wrapper(torch.optim.Optimizer):
    """Its own `step` is never called."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.inner = torch.optim.SGD(self.param_groups)


def new_model():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 1).double()


def backward(model, inputs, weight=1):
    ((model(inputs) - inputs.sum(1, keepdim=True)).square().mean() * weight).backward()


def update(optimizer):
    getattr(optimizer, "inner", optimizer).step()
    optimizer.zero_grad()


def in_one_process(kind, every):
    optimizer = kind((model := new_model()).parameters(), lr=0.02)
    for step, inputs in enumerate(INPUTS.split(BATCH), 1):
        backward(model, inputs)
        if step % every == 0:
            update(optimizer)
    update(optimizer)
    return pytest.approx(model.weight[0].tolist(), abs=1e-10)


@pytest.mark.parametrize(
    ("kind", "nest", "every", "death", "steps_again"),
    [
        (CountsInPython, lambda optimizer: optimizer, 3, 7, [6, 7]),
        (torch.optim.AdamW, lambda optimizer: [optimizer], 3, 7, [6, 7]),
        (Wrapper, lambda optimizer: optimizer, 1, 7, [6, 7]),
        (torch.optim.AdamW, lambda optimizer: optimizer, 5, STEPS, [10, 11]),
    ],
    ids=["Python state", "nested", "wrapper", "an update after the loop"],
)
def test_a_fault_goes_back_to_the_last_update_of_any_optimizer(kind, nest, every, death, steps_again):
    def run(rank):
        begun = []

        def train(job):
            model = DistributedDataParallel(new_model())
            optimizer = kind(model.parameters(), lr=0.02)
            job.restore({"model": model, "optim": nest(optimizer)})
            list(job.batches(50, 25))  # as an evaluation before the training does
            for inputs in job.steps(DataLoader(INPUTS, batch_sampler=job.batches(len(INPUTS), BATCH, shuffle=False))):
                begun.append(job.step)
                if (rank, job.step) == (1, death):
                    die()
                backward(model, inputs, job.weight)
                if (job.step + 1) % every == 0:
                    update(optimizer)
            update(optimizer)
            if rank == 1:
                die()
            dist.barrier()
            return model.module.weight[0].tolist()

        return shoal.elastic.run(train), {step for step in begun if begun.count(step) > 1}

    with Job(3, run, backend="shoal") as job:
        for weights, repeated in job.results([0, 2]):
            assert weights == in_one_process(kind, every)
            assert repeated <= set(steps_again)


def train_with(change_state=lambda state: None, in_step=lambda state, step: None):
    def train(job):
        model = DistributedDataParallel(new_model())
        state = {"model": model, "optim": (optimizer := torch.optim.AdamW(model.parameters()))}
        change_state(state)
        job.restore(state)
        for step in job.steps(range(STEPS)):
            backward(model, INPUTS)
            update(optimizer)
            in_step(state, step)

    return train


def at_step_3_on_rank_0(action):
    return lambda state, step: (step, dist.get_rank()) == (3, 0) and action(state)


@pytest.mark.parametrize(
    ("train", "words"),
    [
        (train_with(lambda state: state.update(optim=state["optim"].state_dict())), "Put in the optimizer"),
        (train_with(in_step=lambda state, step: state.update(best=step)), r"\['best'\] came or went"),
        (
            train_with(lambda state: state.update(best=0), at_step_3_on_rank_0(lambda state: state.update(best=1))),
            "best(.|\n)*per_rank",
        ),
        (
            train_with(
                lambda state: state.update(rng=torch.default_generator), at_step_3_on_rank_0(lambda _: torch.rand(1))
            ),
            "rng(.|\n)*per_rank",
        ),
    ],
    ids=["a state_dict", "a new key", "a value of one rank", "a generator of one rank"],
)
def test_a_state_that_could_not_be_restored_is_refused_before_any_fault(train, words):
    def run(rank):
        with pytest.raises((ValueError, shoal.Error), match=words):
            shoal.elastic.run(train)

    run_ranks(2, run, backend="shoal")


@pytest.mark.parametrize("keys", [[], ["rng"]])
def test_drawing_from_a_generator_outside_the_state_is_warned_of_once(keys):
    def run(rank):
        logging.getLogger("shoal").addHandler(log := logging.handlers.BufferingHandler(100))
        generators = dict.fromkeys(keys, torch.default_generator)
        shoal.elastic.run(train_with(lambda state: state.update(generators), lambda *_: torch.rand(1)))
        return sum("torch's global generator" in record.getMessage() for record in log.buffer)

    assert sum(run_ranks(2, run, backend="shoal")) == (not keys)


def test_a_job_that_recovers_from_a_cut_save_and_stops_early_succeeds(tmp_path):
    def run(rank):
        def train(job):
            job.restore({"model": new_model()})
            for step in job.steps(range(STEPS)):
                if (rank, step) == (1, 5):
                    die()
                if step == 8:
                    break

        shoal.elastic.run(train, manager=shoal.checkpoint.Manager(tmp_path), save_every=5)

    with Job(3, run, backend="shoal") as job:
        job.results([0, 2])
        for process in job.processes[::2]:
            process.join(30)
            assert process.exitcode == 0


def test_the_workers_of_an_old_loader_are_asked_to_end_and_not_terminated():
    def run(rank):
        workers = []

        def train(job):
            model = DistributedDataParallel(new_model())
            job.restore({"model": model})
            options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
            for inputs in job.steps(DataLoader(INPUTS, batch_sampler=job.batches(len(INPUTS), BATCH), **options)):
                workers[:] = workers or multiprocessing.active_children()
                if (rank, job.step) == (1, 5):
                    die()
                backward(model, inputs)

        shoal.elastic.run(train)
        return [worker.exitcode for worker in workers]

    with Job(3, run, backend="gloo") as job:
        assert job.results([0, 2]) == [[0], [0]]
