"""What the copies of `shoal.elastic` cost a job in which nothing fails: in time, and in memory."""

import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from shoal import elastic
from shoal._bench import Options, Row
from shoal._bench.gpt import new_model, new_optimizer, train_step
from shoal._bench.ranks import largest, run_ranks
from shoal._bench.recovery_ranks import sharded
from shoal.checkpoint._tensors import local_of
from shoal.elastic._copies import FINISH_EVERY

_WARM_UP_STEPS = 4


class _Cost(NamedTuple):
    with_copies_s: float
    plain_s: float
    ratio: float
    between_steps_s: float
    memory: float  # in units of the rank's own state


def run(options: Options) -> Iterator[Row]:
    for kind in ("DDP", "FSDP2"):
        if options.only in (case := f"{kind} step with copies"):
            cost = run_ranks(2, _measure, kind, 1 if options.quick else 5)[0]
            note = (
                f"{cost.ratio - 1:+.1%}, with {cost.between_steps_s * 1e3:.2f} ms between two steps; "
                f"the copies take {cost.memory:.2f} times the memory of a rank's own state"
            )
            yield Row(case, cost.with_copies_s, {"without": cost.plain_s}, note)


def _measure(kind: str, rounds: int) -> _Cost:
    """Two equal models take turns. The step that follows a copy bears its cost, in the foreground and behind."""
    models = [(DistributedDataParallel if kind == "DDP" else sharded)(new_model()) for _ in range(2)]
    optimizers = [new_optimizer(model) for model in models]
    times: list[tuple[float, float, float]] = []

    def train(job: elastic.Job) -> float:
        job.restore({"model": models[1], "optim": optimizers[1]})
        ended = time.perf_counter()
        for step in job.steps(range(_WARM_UP_STEPS + rounds * FINISH_EVERY)):
            began = time.perf_counter()
            loss = train_step(models[0], optimizers[0], step, dist.get_rank())
            halfway = time.perf_counter()
            if train_step(models[1], optimizers[1], step, dist.get_rank()) != loss:
                raise RuntimeError(f"the model that is copied has another loss at step {step}")
            times.append((halfway - ended, (now := time.perf_counter()) - halfway, began - ended))
            ended = now
        return sum(copy.memory.nbytes for each in job._setting.copies for copy in (each.own, each.held) if copy)

    copied = elastic.run(train)
    states = [tensor for state in optimizers[1].state.values() for tensor in state.values()]
    own = sum(local_of(tensor).nbytes for tensor in (*models[1].parameters(), *states))
    means = torch.tensor(times[_WARM_UP_STEPS:]).view(rounds, FINISH_EVERY, -1).mean(1)  # DDP copies in full once
    dist.all_reduce(means, dist.ReduceOp.AVG)
    with_copies, plain, between = map(statistics.median, means.T.tolist())
    ratio = statistics.median((means[:, 0] / means[:, 1]).tolist())
    return _Cost(with_copies, plain, ratio, between, largest(copied / own))
