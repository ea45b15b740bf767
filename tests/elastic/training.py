"""A small training run, once under `shoal.elastic` and once in one process with plain torch."""

import functools
import os
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import shoal
from tests.regroup.steps import die
from tests.support.ranks import wait_until

SAMPLES, BATCH = 37, 7  # batches divide evenly nowhere, and the last of an epoch has two samples
LARGE = 400  # a width at which a replicated state is not copied at each step


@dataclass(frozen=True)
class Training:
    """It has all that a half step could spoil: a schedule, a generator, a counter and a buffer."""

    kind: str = "ddp"
    width: int = 6
    epochs: int = 2
    workers: int = 0
    device: str = "cpu"

    @property
    def steps(self):
        return self.epochs * -(-SAMPLES // BATCH)

    def new_state(self, wrap):
        torch.manual_seed(0)
        layers = nn.Linear(5, self.width), nn.Tanh(), nn.Linear(self.width, self.width), nn.Tanh()
        model = nn.Sequential(*layers, nn.Linear(self.width, 1), CountsCalls()).to(self.device, torch.float64)
        model = wrap(model)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.steps)
        return {"model": model, "optim": optimizer, "lr": schedule, "rng": torch.default_generator, "seen": 0}

    def wrap(self, model):
        if self.kind == "ddp":
            return DistributedDataParallel(model)
        size = dist.get_world_size()
        shape = (2, size // 2) if self.kind == "hsdp" and size % 2 == 0 else (1, size)
        mesh = init_device_mesh(self.device, shape, mesh_dim_names=("replicate", "shard"))
        mesh = mesh if self.kind == "hsdp" else mesh["shard"]
        fully_shard(model[2], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    def step(self, state, inputs, weight, at):
        at("start")
        state["seen"] += 1
        inputs = inputs.to(self.device)
        targets = inputs.sum(1, keepdim=True) + 0.1 * torch.randn((), dtype=torch.float64).item()
        state["optim"].zero_grad()
        loss = (state["model"](inputs) - targets).square().mean()
        at("forward")
        (loss * weight).backward()
        at("backward")
        state["optim"].step()
        at("update")
        state["lr"].step()
        at("end")

    def run(self, at=lambda step, moment: None, until=lambda: None, **options):
        """Calls `at` at each moment of each step, and with the step None around the loop. Returns the result."""

        def train(job):
            at(None, "setup")
            state = self.new_state(self.wrap)
            job.restore(state)
            at(None, "restored")
            batches = job.batches(SAMPLES, BATCH, epochs=self.epochs, seed=3)
            workers = {"num_workers": self.workers, "multiprocessing_context": "fork"} if self.workers else {}
            for (inputs,) in job.steps(DataLoader(data(), batch_sampler=batches, **workers)):
                if job.step == until():
                    break
                self.step(state, inputs, job.weight, functools.partial(at, job.step))
            at(None, "finished")
            return result(state)

        return shoal.elastic.run(train, **options)

    @functools.cache  # noqa: B019
    def undisturbed(self, until=None):
        state = self.new_state(lambda model: model)
        for epoch in range(self.epochs):
            order = np.random.RandomState([0, 3, epoch]).permutation(SAMPLES)
            for inputs in data().tensors[0][order].split(BATCH):
                if state["seen"] == until:
                    return pytest.approx(result(state), abs=1e-8)
                self.step(state, inputs, 1, lambda _: None)
        return pytest.approx(result(state), abs=1e-8)


class CountsCalls(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, inputs):
        self.calls += 1
        return inputs.clone()


def data():
    return TensorDataset(torch.randn(SAMPLES, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(1)))


def result(state):
    tensors = [t.full_tensor() if isinstance(t, DTensor) else t for t in state["model"].state_dict().values()]
    numbers = [state["seen"], state["lr"].last_epoch, torch.rand(()).item()]
    return np.concatenate([numbers, *(tensor.flatten().cpu() for tensor in tensors)])


class Script:
    """An `at` for one rank. It dies at its moment, and notes the steps that it begins."""

    def __init__(self, death=None, also=lambda step, moment: None, die=die):
        self._death, self._also, self._die = death, also, die
        self.begun = []

    def __call__(self, step, moment):
        if moment == "start":
            self.begun.append(step)
        if (step, moment) == self._death:
            self._die()
        self._also(step, moment)

    @property
    def steps_lost(self):
        """The most steps that one fault made it do again, besides the one that was cut."""
        return max([0, *(before - after for before, after in zip(self.begun, self.begun[1:], strict=False))])


def die_together(folder, count):
    """No rank dies before all have come, or it would keep the others from getting here."""
    (folder / str(os.getpid())).touch()
    wait_until(lambda: len(list(folder.iterdir())) == count)
    die()


def die_in(owner, name, call=1, after=False):
    """This process dies at a call of a function, counted from now."""
    plain, calls = getattr(owner, name), iter(range(1, 1 << 30))

    def patched(*arguments, **named):
        is_fatal = next(calls) == call and os.getpid() == pid
        if is_fatal and not after:
            die()
        value = plain(*arguments, **named)
        return die() if is_fatal else value

    pid = os.getpid()
    setattr(owner, name, patched)
