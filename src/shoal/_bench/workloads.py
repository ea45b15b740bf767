"""Real work on two ranks beside gloo: a DDP step and an FSDP2 step of the demo's model, and token generation."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from shoal._bench import Options, Row, generation, report
from shoal._bench.gpt import new_model, new_optimizer, train_step
from shoal._bench.ranks import largest, run_ranks
from shoal._bench.stopwatch import CommunicationTime, Stopwatch
from shoal._errors import Error

BACKENDS = ("shoal", "gloo")
WARM_UP_STEPS = 3
_IN_COMMUNICATION = ", in communication"

# Does the step with this number, and returns a value that both backends must agree on.
StepFunction = Callable[[int], float]
Workload = Callable[[dist.ProcessGroup], StepFunction]


class Comparison(NamedTuple):
    """For each backend."""

    seconds: dict[str, list[float]]  # of each step after the warm-up
    spent: dict[str, CommunicationTime]


def run(options: Options) -> Iterator[Row]:
    steps = 3 if options.quick else 40
    for name, workload in (("DDP step", ddp), ("FSDP2 step", fsdp)):
        if options.only in name:
            yield from _rows(name, run_ranks(2, compare, workload, steps)[0])
    if options.only in (name := "distilgpt2 token, tensor parallel"):
        try:
            work = generation.with_distilgpt2(WARM_UP_STEPS + steps)
        except (ImportError, OSError) as error:
            yield Row(name, 0, {}, note=f"not measured: it needs shoal[bench], and the model's download ({error})")
        else:
            yield from _rows(name, run_ranks(2, compare, work, steps)[0])


def tables(rows: Sequence[Row]) -> str:
    timed = {row.case: row for row in rows if row.seconds}

    def columns(row: Row) -> list[str]:
        return [f"{report.duration(row.seconds)} / {report.duration(row.peers['gloo'])}", report.ratio(row, "gloo")]

    lines = [
        [case, *columns(row), *columns(timed[case + _IN_COMMUNICATION])]
        for case, row in timed.items()
        if case + _IN_COMMUNICATION in timed
    ]
    head = ["Work", "Whole, shoal / gloo", "Times faster", "In communication", "Times faster"]
    return report.markdown(head, lines) if lines else ""


def ddp(group: dist.ProcessGroup) -> StepFunction:
    return _training(DistributedDataParallel(new_model(), process_group=group))


def fsdp(group: dist.ProcessGroup) -> StepFunction:
    model, mesh = new_model(), DeviceMesh.from_group(group, "cpu")
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return _training(model)


def step_in_turns(work: Mapping[str, StepFunction], number: int, seconds: dict[str, list[float]]) -> list[float]:
    """Does one step on each backend, and adds the slower rank's time to `seconds`. Returns the steps' values.

    The order never changes, so each backend always starts on the caches that the other has left.
    """
    values = []
    for backend, step in work.items():
        dist.barrier()
        start = time.perf_counter()
        values.append(step(number))
        seconds.setdefault(backend, []).append(largest(time.perf_counter() - start))
    return values


def time_in_communication(
    workload: Workload, groups: dict[str, dist.ProcessGroup], steps: int
) -> dict[str, CommunicationTime]:
    """The median step's, on each group. They take turns."""
    stopwatches = {name: Stopwatch.around(group) for name, group in groups.items()}
    work = {name: workload(stopwatch) for name, stopwatch in stopwatches.items()}
    spent: dict[str, list[CommunicationTime]] = {name: [] for name in groups}
    for number in range(WARM_UP_STEPS + steps):
        for name, step in work.items():
            step(number)
            spent[name].append(stopwatches[name].read())
    return {
        name: CommunicationTime(*map(statistics.median, zip(*spent[name][WARM_UP_STEPS:], strict=True)))
        for name in groups
    }


def _training(model: torch.nn.Module) -> StepFunction:
    optimizer = new_optimizer(model)
    return lambda number: train_step(model, optimizer, number, dist.get_rank())


def compare(workload: Workload, steps: int, stopwatch_steps: int | None = None) -> Comparison:
    groups = {backend: dist.new_group(backend=backend) for backend in BACKENDS}
    work = {backend: workload(group) for backend, group in groups.items()}
    seconds: dict[str, list[float]] = {}
    for number in range(WARM_UP_STEPS + steps):
        ours, theirs = step_in_turns(work, number, seconds)
        if not abs(ours - theirs) <= 1e-3:
            raise Error(f"the backends disagree at step {number}: shoal gives {ours}, and gloo {theirs}")
    spent = time_in_communication(workload, groups, stopwatch_steps or steps)
    return Comparison({backend: times[WARM_UP_STEPS:] for backend, times in seconds.items()}, spent)


def _rows(name: str, comparison: Comparison) -> Iterator[Row]:
    ours, theirs = (comparison.seconds[backend] for backend in BACKENDS)
    low, _, high = statistics.quantiles([gloo / shoal for shoal, gloo in zip(ours, theirs, strict=True)])
    note = f"half of the pairs of steps are between {low:.2f}x and {high:.2f}x"
    yield Row(name, statistics.median(ours), {"gloo": statistics.median(theirs)}, note)
    spent, gloo_spent = (comparison.spent[backend] for backend in BACKENDS)
    note = f"waiting for the slower rank: {spent.waiting * 1e3:.2f} ms, on gloo {gloo_spent.waiting * 1e3:.2f} ms"
    yield Row(name + _IN_COMMUNICATION, spent.communicating, {"gloo": gloo_spent.communicating}, note)
