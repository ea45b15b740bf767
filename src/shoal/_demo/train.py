"""What each rank of the demo runs. All work is done twice, step by step, once on each backend."""

import statistics
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from shoal._bench import generation
from shoal._bench.gpt import GPT, corpus, new_model, new_optimizer, train_step
from shoal._bench.workloads import (
    BACKENDS,
    WARM_UP_STEPS,
    Comparison,
    compare,
    ddp,
    fsdp,
    step_in_turns,
    time_in_communication,
)

_REPORT_EVERY = 20
_FSDP_STEPS = 30
_STOPWATCH_STEPS = 10
_SAME_LOSS = 1e-4
_PROMPT = b"If the object "


def train(steps: int, folder: Path | None) -> bool:
    """Returns whether DDP's losses agree. The later parts raise if their results do not."""
    groups = {backend: dist.new_group(backend=backend) for backend in BACKENDS}
    models = {backend: DistributedDataParallel(new_model(), process_group=groups[backend]) for backend in BACKENDS}
    optimizers = {backend: new_optimizer(model) for backend, model in models.items()}
    parameters = sum(parameter.numel() for parameter in models["shoal"].parameters())
    _say(f"A GPT of {parameters:,} parameters learns {len(corpus()):,} characters of Python's help, on 2 ranks.")

    state = {"models": models, "optimizers": optimizers}
    manager, done = None, 0
    if folder:
        from shoal.checkpoint import Manager

        manager = Manager(folder, keep_last=2)
        if done := manager.restore(state) or 0:
            _say(f"Resumed from step {done} in {folder}.")
    if done >= steps:
        _say("Nothing is left to train. Ask for more with --steps.")
        return True

    _say(f"\n1. Training under DDP\n{'step':>9}  {'loss on shoal':>13}  {'loss on gloo':>13}")
    work = {name: partial(train_step, models[name], optimizers[name], rank=dist.get_rank()) for name in BACKENDS}
    seconds: dict[str, list[float]] = {}
    gap = torch.zeros(())
    for step in range(done + 1, steps + 1):
        losses = torch.tensor(step_in_turns(work, step, seconds))
        dist.all_reduce(losses, dist.ReduceOp.AVG)
        gap = torch.maximum(gap, (losses[0] - losses[1]).abs())
        if step in (done + 1, steps) or step % _REPORT_EVERY == 0:
            if manager:
                manager.save(step, state)
            _say(f"{f'{step}/{steps}':>9}  {losses[0]:13.4f}  {losses[1]:13.4f}")
    agree = bool(gap <= _SAME_LOSS)
    _say(f"The losses {'agree' if agree else 'DO NOT agree'}: the largest difference is {gap:.2g}.")
    _show("whole step", Comparison(seconds, time_in_communication(ddp, groups, min(steps, _STOPWATCH_STEPS))))

    _train_sharded(min(steps, _FSDP_STEPS))
    _generate(models["shoal"].module, steps)
    return agree


def _train_sharded(steps: int) -> None:
    _say("\n2. The same model from the start, under FSDP2")
    comparison = compare(fsdp, steps, min(steps, _STOPWATCH_STEPS))
    _say(f"The losses agree in all {WARM_UP_STEPS + steps} steps.")
    _show("whole step", comparison)


def _generate(model: GPT, steps: int) -> None:
    _say("\n3. The model that DDP trained generates text, under tensor parallelism")
    workload = generation.with_gpt(model, _PROMPT, WARM_UP_STEPS + steps)
    comparison = compare(workload, len(workload.expected) - WARM_UP_STEPS)
    _say(f"Both give the text of one process: {bytes(workload.prompt + workload.expected).decode()!r}")
    _show("whole token", comparison)


def _show(whole: str, comparison: Comparison) -> None:
    lines = {
        whole: [statistics.median(comparison.seconds[backend]) for backend in BACKENDS],
        "in communication": [comparison.spent[backend].communicating for backend in BACKENDS],
    }
    _say(f"{'':18}{'shoal':>11}{'gloo':>11}")
    for label, (ours, theirs) in lines.items():
        _say(f"{label:18}{ours * 1e3:8.2f} ms{theirs * 1e3:8.2f} ms   {theirs / ours:.2f} times as fast")


def _say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)
