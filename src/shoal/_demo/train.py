"""What each rank of the demo runs: the same training twice, step by step, once on each backend."""

import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from shoal._bench.gpt import corpus, new_model, new_optimizer, train_step
from shoal._bench.workloads import BACKENDS, ddp, time_in_communication

_REPORT_EVERY = 20
_TIMED_STEPS = 12
_SAME_LOSS = 1e-4


def train(steps: int, folder: Path | None) -> bool:
    """Returns whether the losses agree."""
    rank = dist.get_rank()
    say = (lambda line: print(line, flush=True)) if rank == 0 else (lambda line: None)
    groups = {backend: dist.new_group(backend=backend) for backend in BACKENDS}
    models = {backend: DistributedDataParallel(new_model(), process_group=groups[backend]) for backend in BACKENDS}
    optimizers = {backend: new_optimizer(model) for backend, model in models.items()}
    parameters = sum(parameter.numel() for parameter in models["shoal"].parameters())
    say(f"A GPT of {parameters:,} parameters learns {len(corpus()):,} characters of Python's help, on 2 ranks.")

    state = {"models": models, "optimizers": optimizers}
    manager, done = None, 0
    if folder:
        from shoal.checkpoint import Manager

        manager = Manager(folder, keep_last=2)
        if done := manager.restore(state) or 0:
            say(f"Resumed from step {done} in {folder}.")
    if done >= steps:
        say("Nothing is left to train. Ask for more with --steps.")
        return True

    say(f"\n{'step':>9}  {'loss on shoal':>13}  {'loss on gloo':>13}")
    seconds: dict[str, list[float]] = {backend: [] for backend in BACKENDS}
    gap = torch.zeros(())
    for step in range(done + 1, steps + 1):
        losses = torch.zeros(len(BACKENDS))
        for column, backend in enumerate(BACKENDS):
            start = time.perf_counter()
            losses[column] = train_step(models[backend], optimizers[backend], step, rank)
            seconds[backend].append(time.perf_counter() - start)
            dist.barrier()
        dist.all_reduce(losses, dist.ReduceOp.AVG)
        gap = torch.maximum(gap, (losses[0] - losses[1]).abs())
        if step in (done + 1, steps) or step % _REPORT_EVERY == 0:
            if manager:
                manager.save(step, state)
            say(f"{f'{step}/{steps}':>9}  {losses[0]:13.4f}  {losses[1]:13.4f}")

    whole = [statistics.median(seconds[backend]) for backend in BACKENDS]
    spent = time_in_communication(ddp, groups, min(steps, _TIMED_STEPS))
    talking = [spent[backend].communicating for backend in BACKENDS]
    say(f"\n{'':18}{'shoal':>10}{'gloo':>10}")
    for label, (ours, theirs) in (("whole step", whole), ("in communication", talking)):
        say(f"{label:18}{ours * 1e3:7.1f} ms{theirs * 1e3:7.1f} ms   {theirs / ours:.2f} times as fast")
    agree = bool(gap <= _SAME_LOSS)
    say(f"\nThe losses {'agree' if agree else 'DO NOT agree'}: the largest difference is {gap:.2g}.")
    return agree
