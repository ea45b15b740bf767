"""A training step through four small remote layers (forward, backward, optimizer), beside torch's."""

import contextlib
import importlib
import math
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from shoal._bench import Options, Row
from shoal._bench.ranks import run_ranks
from shoal._bench.timing import TimedCall, measure

_LAYERS, _WIDTH, _BATCH, _RATE = 4, 64, 32, 0.05
_CHECKED_STEPS, _ROUNDS = 5, 3
_PACKAGES = {"shoal": "shoal", "torch": "torch.distributed"}


def run(options: Options) -> Iterator[Row]:
    for servers in (1,) if options.quick else (1, 2, 4):
        case = f"training step, {_LAYERS} remote layers on {servers} worker{'s' * (servers > 1)}"
        if options.only in case:
            with tempfile.TemporaryDirectory(prefix="shoal-bench-") as folder:
                seconds = run_ranks(servers + 1, _worker, folder, options)[0]
            yield Row(case, seconds.pop("shoal"), seconds)


def _layer(seed: int) -> torch.nn.Module:
    generator, linear = torch.Generator().manual_seed(seed), torch.nn.Linear(_WIDTH, _WIDTH)
    for parameter in linear.parameters():
        torch.nn.init.normal_(parameter, std=_WIDTH**-0.5, generator=generator)
    return torch.nn.Sequential(linear, torch.nn.Tanh())


def _worker(folder: str, options: Options) -> dict[str, float]:
    """Both RPCs run in the same processes, so that their batches can take turns."""
    modules = {
        name: [importlib.import_module(f"{package}.{part}") for part in ("rpc", "autograd", "nn", "optim")]
        for name, package in _PACKAGES.items()
    }
    warnings.showwarning = lambda *_, **__: None  # torch's RPC and optimizer use what torch has deprecated
    rank, size = dist.get_rank(), dist.get_world_size()
    with contextlib.ExitStack() as stack:
        for name, (rpc, *_) in modules.items():
            settings = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/{name}")
            rpc.init_rpc(f"worker{rank}", rank=rank, world_size=size, rpc_backend_options=settings)
            stack.callback(rpc.shutdown)
        if rank:
            return {}
        steps = {name: TimedCall(_trainer(size - 1, *rest)) for name, (_, *rest) in modules.items()}
        rounds = [measure(steps, float, options) for _ in range(1 if options.quick else _ROUNDS)]
        del steps  # torch's shutdown wants no RRef left
        return {name: statistics.median(seconds[name] for seconds in rounds) for name in modules}


def _trainer(servers: int, autograd: Any, nn: Any, optim: Any) -> Callable[[], torch.Tensor]:
    """A function that takes one step. Its first steps have been checked against one process."""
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

    for expected in _local_losses(inputs, targets):
        if not math.isclose(loss := step().item(), expected, rel_tol=1e-5):
            raise AssertionError(f"a step's loss is {loss}, and in one process it is {expected}")
    return step


def _local_losses(inputs: torch.Tensor, targets: torch.Tensor) -> Iterator[float]:
    model = torch.nn.Sequential(*map(_layer, range(_LAYERS)))
    optimizer = torch.optim.SGD(model.parameters(), lr=_RATE)
    for _ in range(_CHECKED_STEPS):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        yield loss.item()
