"""A training step through four small remote layers (forward, backward, optimizer), beside torch's."""

import importlib
import itertools
import math
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from shoal._bench import Options, Row
from shoal._bench.ranks import run_ranks

_LAYERS, _WIDTH, _BATCH, _RATE = 4, 64, 32, 0.05
_CHECKED_STEPS = 5
_TARGET = 1.5
_PACKAGES = {"shoal": "shoal", "torch": "torch.distributed"}


def run(options: Options) -> Iterator[Row]:
    for servers in (1,) if options.quick else (1, 2, 4):
        case = f"training step, {_LAYERS} remote layers on {servers} worker{'s' * (servers > 1)}"
        if options.only in case:
            with tempfile.TemporaryDirectory(prefix="shoal-bench-") as folder:
                seconds = {
                    name: run_ranks(servers + 1, _worker, package, f"{folder}/{name}", options)[0]
                    for name, package in _PACKAGES.items()
                }
            yield Row(case, seconds.pop("shoal"), seconds, {"torch": _TARGET})


def _layer(seed: int) -> torch.nn.Module:
    generator, linear = torch.Generator().manual_seed(seed), torch.nn.Linear(_WIDTH, _WIDTH)
    for parameter in linear.parameters():
        torch.nn.init.normal_(parameter, std=_WIDTH**-0.5, generator=generator)
    return torch.nn.Sequential(linear, torch.nn.Tanh())


def _worker(package: str, path: str, options: Options) -> float:
    os.environ["TP_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore", DeprecationWarning)  # torch's optimizer is compiled by TorchScript
    rpc, autograd, nn, optim = (
        importlib.import_module(f"{package}.{name}") for name in ("rpc", "autograd", "nn", "optim")
    )
    rank, size = dist.get_rank(), dist.get_world_size()
    settings = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{path}")
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=size, rpc_backend_options=settings)
    try:
        return 0 if rank else _train(autograd, nn, optim, size - 1, options)
    finally:
        rpc.shutdown()


def _train(autograd: Any, nn: Any, optim: Any, servers: int, options: Options) -> float:
    layers = [nn.RemoteModule(f"worker{1 + i % servers}/cpu", _layer, (i,)) for i in range(_LAYERS)]
    parameters = [rref for layer in layers for rref in layer.remote_parameters()]
    optimizer = optim.DistributedOptimizer(torch.optim.SGD, parameters, lr=_RATE)
    inputs, targets = torch.randn(2, _BATCH, _WIDTH)

    def step() -> torch.Tensor:
        with autograd.context() as context_id:
            values = inputs
            for layer in layers:
                values = layer.forward(values)
            loss = torch.nn.functional.mse_loss(values, targets)
            autograd.backward(context_id, [loss])
            optimizer.step(context_id)
        return loss

    for expected in itertools.islice(_local_losses(inputs, targets), _CHECKED_STEPS):
        if not math.isclose(loss := step().item(), expected, rel_tol=1e-5):
            raise AssertionError(f"a step's loss is {loss}, and in one process it is {expected}")
    samples: list[float] = []
    for seconds in (0.0, 0.02) if options.quick else (0.3, 1.5):  # to warm up, and to measure
        samples.clear()
        end = time.perf_counter() + seconds
        while len(samples) < 3 or time.perf_counter() < end:
            start = time.perf_counter()
            step()
            samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def _local_losses(inputs: torch.Tensor, targets: torch.Tensor) -> Iterator[float]:
    model = torch.nn.Sequential(*map(_layer, range(_LAYERS)))
    optimizer = torch.optim.SGD(model.parameters(), lr=_RATE)
    while True:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        yield loss.item()
