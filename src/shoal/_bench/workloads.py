"""Real work on two ranks beside gloo: a DDP step and an FSDP2 step of the demo's model, and token generation."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from shoal._bench import Options, Row, generation
from shoal._bench.gpt import new_model, new_optimizer, train_step
from shoal._bench.ranks import run_ranks
from shoal._bench.stopwatch import CommunicationTime, Stopwatch
from shoal._errors import Error

BACKENDS = ("shoal", "gloo")
_WARM_UP_STEPS = 3

# Does the step with this number, and returns a value that both backends must agree on.
StepFunction = Callable[[int], float]
Workload = Callable[[dist.ProcessGroup], StepFunction]


def run(options: Options) -> Iterator[Row]:
    steps = 3 if options.quick else 40
    for name, workload in (("DDP step", ddp), ("FSDP2 step", fsdp)):
        if options.only in name:
            yield from _rows(name, run_ranks(2, _compare, workload, steps)[0])
    if options.only in (name := "distilgpt2 token, tensor parallel"):
        try:
            work = generation.Workload(_WARM_UP_STEPS + steps)
        except (ImportError, OSError) as error:
            yield Row(name, 0, {}, note=f"not measured: it needs shoal[bench], and the model's download ({error})")
        else:
            yield from _rows(name, run_ranks(2, _compare, work, steps)[0])


def ddp(group: dist.ProcessGroup) -> StepFunction:
    return _training(DistributedDataParallel(new_model(), process_group=group))


def fsdp(group: dist.ProcessGroup) -> StepFunction:
    model, mesh = new_model(), DeviceMesh.from_group(group, "cpu")
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return _training(model)


def time_in_communication(
    workload: Workload, groups: dict[str, dist.ProcessGroup], steps: int
) -> dict[str, CommunicationTime]:
    """The median step's, on each group. They take turns."""
    stopwatches = {name: Stopwatch.around(group) for name, group in groups.items()}
    work = {name: workload(stopwatch) for name, stopwatch in stopwatches.items()}
    spent: dict[str, list[CommunicationTime]] = {name: [] for name in groups}
    for number in range(_WARM_UP_STEPS + steps):
        for name, step in work.items():
            step(number)
            spent[name].append(stopwatches[name].read())
    return {
        name: CommunicationTime(*map(statistics.median, zip(*spent[name][_WARM_UP_STEPS:], strict=True)))
        for name in groups
    }


def _training(model: torch.nn.Module) -> StepFunction:
    optimizer = new_optimizer(model)
    return lambda number: train_step(model, optimizer, number, dist.get_rank())


def _compare(workload: Workload, steps: int) -> dict[str, tuple[float, CommunicationTime]]:
    groups = {backend: dist.new_group(backend=backend) for backend in BACKENDS}
    work = {backend: workload(group) for backend, group in groups.items()}
    seconds: dict[str, list[float]] = {backend: [] for backend in BACKENDS}
    for number in range(_WARM_UP_STEPS + steps):
        values = []
        for backend, step in work.items():  # in turns, so that both meet the same noise
            dist.barrier()
            start = time.perf_counter()
            values.append(step(number))
            seconds[backend].append(time.perf_counter() - start)
        if abs(values[0] - values[1]) > 1e-3:
            raise Error(f"the backends disagree at step {number}: {values}")
    spent = time_in_communication(workload, groups, steps)
    return {backend: (statistics.median(seconds[backend][_WARM_UP_STEPS:]), spent[backend]) for backend in BACKENDS}


def _rows(name: str, results: dict[str, Any]) -> Iterator[Row]:
    (whole, spent), (gloo_whole, gloo_spent) = results["shoal"], results["gloo"]
    yield Row(name, whole, {"gloo": gloo_whole})
    note = f"waiting for the slower rank: {spent.waiting * 1e3:.2f} ms, on gloo {gloo_spent.waiting * 1e3:.2f} ms"
    yield Row(f"{name}, in communication", spent.communicating, {"gloo": gloo_spent.communicating}, note)
