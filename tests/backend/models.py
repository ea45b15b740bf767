"""A small model, its data, and what one process makes of them."""

import torch
from torch import nn
from torch.nn.functional import mse_loss

WIDTH = 16
ROWS = 4  # in each rank's batch
STEPS = 4


def make_model(layers=2):
    torch.manual_seed(0)
    return nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))


def batch(step, ranks):
    """The inputs and targets of these ranks, as one batch."""
    pairs = [torch.randn(2, ROWS, WIDTH, generator=torch.Generator().manual_seed(100 * step + r)) for r in ranks]
    return torch.cat(pairs, 1).unbind()


def loss_of(model, step, ranks):
    inputs, targets = batch(step, ranks)
    return mse_loss(model(inputs), targets)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)


def train(model, ranks, optimizer=None, steps=STEPS):
    optimizer = optimizer or sgd(model)
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model, step, ranks).backward()
        optimizer.step()
    return model


def weights(model):
    return [getattr(p, "full_tensor", p.clone)().detach() for p in model.parameters()]


def assert_trained_alike(model, reference, tolerance=1e-5):
    torch.testing.assert_close(weights(model), weights(reference), rtol=0, atol=tolerance)
    assert (weights(reference)[0] - weights(make_model())[0]).abs().max() > 3 * tolerance, "nothing was learnt"
