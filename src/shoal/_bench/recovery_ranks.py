"""The programs that the recovery suite runs: `python -m shoal._bench.recovery_ranks PROGRAM FOLDER ...`.

All train the demo's model on the same batches, however many ranks share them, and write to files in FOLDER.
"""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shoal
from shoal._bench.gpt import SEQUENCES, batch, loss_of, new_model, new_optimizer

CHECKPOINT_EVERY = 20
_TEST_SEQUENCES = 64


def with_regroup(folder: Path, width: int) -> None:
    """The loop of docs/regroup.md."""
    dist.init_process_group("shoal")
    model = new_model(width)
    optimizer = new_optimizer(model)
    step, ddp = 0, None
    while True:
        try:
            if shoal.regroup(if_needed=True) or ddp is None:
                step = _catch_up(step, model, optimizer)
                ddp = DistributedDataParallel(model)
            if _is_told_to_stop(folder):
                return _finish(folder, model, step)
            _train_step(ddp, optimizer, step, dist.get_rank(), dist.get_world_size())
            step += 1
            _log(folder, step)
        except shoal.PeerLost:
            ddp = None
            shoal.regroup()


def with_restarts(folder: Path, width: int) -> None:
    """The usual way: gloo, and torch's own checkpoints."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    # torchrun keeps its store over a restart, and gloo would find the addresses of the dead there.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    model = new_model(width)
    optimizer = new_optimizer(model)

    def state() -> dict:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    step = max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)
    if step:
        dcp.load(saved := state(), checkpoint_id=folder / str(step))
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    ddp = DistributedDataParallel(model)
    while not _is_told_to_stop(folder):
        _train_step(ddp, optimizer, step, rank, size)
        step += 1
        if step % CHECKPOINT_EVERY == 0:
            dcp.save(state(), checkpoint_id=folder / str(step))
        _log(folder, step)
    _finish(folder, model, step)
    dist.destroy_process_group()


def undisturbed(folder: Path, width: int, steps: int) -> None:
    model = new_model(width)
    optimizer = new_optimizer(model)
    for step in range(steps):
        _train_step(model, optimizer, step, 0, 1)
    _finish(folder, model, steps)


def time_regroups(folder: Path, size: int, faults: int) -> None:
    """Each job loses another rank. Its survivors write when they got the error, and when all worked again."""
    import shoal._regroup

    for job in range(faults):
        for rank in range(size):
            if os.fork():
                continue
            dist.init_process_group("shoal", f"file://{folder}/store{job}", rank=rank, world_size=size)
            dist.barrier()
            if rank == job % size:
                os.kill(os.getpid(), signal.SIGKILL)
            try:
                while True:
                    dist.barrier()
            except shoal.PeerLost:
                detected = time.monotonic()
                shoal.regroup()
            dist.all_reduce(count := torch.ones(1))
            _append(folder / "results", [job, detected, time.monotonic(), count.item()])
            dist.destroy_process_group()
            os._exit(0)
        for _ in range(size):
            os.wait()


def _catch_up(step: int, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    steps = [0] * dist.get_world_size()
    dist.all_gather_object(steps, step)
    if min(steps) < max(steps):
        states = [model.state_dict(), optimizer.state_dict()]
        dist.broadcast_object_list(states, src=steps.index(max(steps)))
        model.load_state_dict(states[0])
        optimizer.load_state_dict(states[1])
    return max(steps)


def _train_step(model: nn.Module, optimizer: torch.optim.Optimizer, step: int, rank: int, size: int) -> None:
    inputs, targets = (part[rank::size] for part in batch(step, 0))
    optimizer.zero_grad()
    (loss_of(model, inputs, targets) * len(inputs) * size / SEQUENCES).backward()
    optimizer.step()


def _is_told_to_stop(folder: Path) -> bool:
    dist.all_reduce(told := torch.tensor([float((folder / "stop").exists())]))
    return bool(told)


def _log(folder: Path, step: int) -> None:
    _append(folder / "steps", [time.monotonic(), step, os.getpid()])


def _finish(folder: Path, model: nn.Module, step: int) -> None:
    with torch.no_grad():
        loss = loss_of(model, *batch(0, 1, _TEST_SEQUENCES)).item()
        weights = hashlib.sha256(nn.utils.parameters_to_vector(model.parameters()).numpy().data).hexdigest()
    _append(folder / "results", [step, loss, weights])


def _append(path: Path, record: list) -> None:
    with path.open("a") as file:  # one write, so that ranks cannot cut into each other
        file.write(json.dumps(record) + "\n")


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *map(int, sys.argv[3:]))
