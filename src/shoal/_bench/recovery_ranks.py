"""The programs that the recovery suite runs: `python -m shoal._bench.recovery_ranks PROGRAM FOLDER ...`.

All train the demo's model on the same batches, however many ranks share them, and write to files in FOLDER.
"""

import hashlib
import json
import multiprocessing.connection
import os
import signal
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shoal
from shoal._bench.gpt import GPT, SEQUENCES, batch, loss_of, new_model, new_optimizer
from shoal._bench.recovery_job import RANKS
from shoal._torch.preload import preload

CHECKPOINT_EVERY = 20
_TEST_SEQUENCES = 64
_LIGHTHOUSE = "127.0.0.1:29510"
# torchft waits these out after a fault. Its defaults are 5 s and 60 s.
_HEARTBEAT_TIMEOUT_MS = 1000
_GLOO_TIMEOUT = timedelta(seconds=2)


def sharded(model: GPT) -> nn.Module:
    from torch.distributed.fsdp import fully_shard

    for module in (*model.blocks, model):
        fully_shard(module)
    return model


def elastic_ddp(folder: Path, width: int) -> None:
    _elastic(folder, width, DistributedDataParallel)


def elastic_fsdp(folder: Path, width: int) -> None:
    _elastic(folder, width, sharded)


def _elastic(folder: Path, width: int, wrap: Callable[[GPT], nn.Module]) -> None:
    def train(job: "shoal.elastic.Job") -> list:
        model = wrap(new_model(width))
        optimizer = new_optimizer(model)
        job.restore({"model": model, "optim": optimizer})
        for step in job.steps(range(sys.maxsize)):
            if not _begin(folder, step):
                break
            _train_step(model, optimizer, step, dist.get_rank(), dist.get_world_size())
        return _result(model, step)

    dist.init_process_group("shoal")
    _append(folder / "results", shoal.elastic.run(train))


def with_restarts(folder: Path, width: int) -> None:
    """The usual way: FSDP2 on gloo, and torch's own checkpoints."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    # torchrun keeps its store over a restart, and gloo would find the addresses of the dead there.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    model = sharded(new_model(width))
    optimizer = new_optimizer(model)

    def state() -> dict:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    step = max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)
    if step:
        dcp.load(saved := state(), checkpoint_id=folder / str(step))
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    while _begin(folder, step):
        _train_step(model, optimizer, step, rank, size)
        step += 1
        if step % CHECKPOINT_EVERY == 0:
            dcp.save(state(), checkpoint_id=folder / str(step))
    _append(folder / "results", _result(model, step))
    dist.destroy_process_group()


def with_torchft(folder: Path, width: int) -> None:
    """A lighthouse, and a replica for each rank. As under `shoal run`, a replacement is forked at once."""
    import torchft.coordination

    preload()
    context = multiprocessing.get_context("fork")

    def start(function: Callable[..., None], *arguments: object) -> Any:
        (process := context.Process(target=function, args=arguments, daemon=True)).start()
        return process

    def lighthouse() -> None:
        options = {"join_timeout_ms": 10_000, "heartbeat_timeout_ms": _HEARTBEAT_TIMEOUT_MS}
        _ = torchft.coordination.LighthouseServer(_LIGHTHOUSE, min_replicas=RANKS - 1, **options)
        signal.pause()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # which ends the children
    start(lighthouse)
    replicas = {rank: start(_replica, folder, width, rank) for rank in range(RANKS)}
    while replicas:
        multiprocessing.connection.wait([process.sentinel for process in replicas.values()])
        for rank, process in list(replicas.items()):
            if process.exitcode == -signal.SIGKILL:
                replicas[rank] = start(_replica, folder, width, rank)
            elif process.exitcode is not None and replicas.pop(rank).exitcode:
                sys.exit(f"replica {rank} failed")


def _replica(folder: Path, width: int, rank: int) -> None:
    import torchft

    model = new_model(width)
    optimizer = new_optimizer(model)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def load(state: dict) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optim"])

    manager = torchft.Manager(
        torchft.ProcessGroupGloo(_GLOO_TIMEOUT),
        load,
        lambda: {"model": model.state_dict(), "optim": optimizer.state_dict()},
        min_replica_size=RANKS - 1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://{_LIGHTHOUSE}",
        replica_id=f"replica_{rank}",
        hostname="127.0.0.1",
    )
    # torchft 0.2's own DDP wrapper fails an assertion when a gloo peer dies, so this makes the wrapper's one call.
    gradients = torch.zeros(sum(sizes := [parameter.numel() for parameter in model.parameters()]))
    for parameter, gradient in zip(model.parameters(), gradients.split(sizes), strict=True):
        parameter.grad = gradient.view_as(parameter)
    share = 1.0
    while not (step := manager.current_step()) or _begin(folder, step, share):  # at step 0 it has yet to catch up
        manager.start_quorum()
        gradients.zero_()
        loss_of(model, *(part[rank::RANKS] for part in batch(step, 0))).backward()
        manager.allreduce(gradients).wait()
        if manager.should_commit():
            optimizer.step()
            share = manager.num_participants() / RANKS
    _append(folder / "results", _result(model, step))
    manager.shutdown(wait=False)


def undisturbed(folder: Path, width: int, steps: int) -> None:
    model = new_model(width)
    optimizer = new_optimizer(model)
    for step in range(steps):
        _train_step(model, optimizer, step, 0, 1)
    _append(folder / "results", _result(model, steps))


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


def _train_step(model: nn.Module, optimizer: torch.optim.Optimizer, step: int, rank: int, size: int) -> None:
    inputs, targets = (part[rank::size] for part in batch(step, 0))
    optimizer.zero_grad()
    (loss_of(model, inputs, targets) * len(inputs) * size / SEQUENCES).backward()
    optimizer.step()


def _begin(folder: Path, step: int, share: float = 1.0) -> bool:
    """Logs the start of a step. Returns False if it is the one to stop at."""
    _append(folder / "steps", [time.monotonic(), step, os.getpid(), share])
    return not (last := folder / "last").exists() or step < int(last.read_text())


def _result(model: nn.Module, step: int) -> list:
    with torch.no_grad():
        weights = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
        digest = hashlib.sha256(nn.utils.parameters_to_vector(weights).numpy().data).hexdigest()
        plain = model.module if isinstance(model, DistributedDataParallel) else model
        return [step, loss_of(plain, *batch(0, 1, _TEST_SEQUENCES)).item(), digest]


def _append(path: Path, record: list) -> None:
    with path.open("a") as file:  # one write, so that ranks cannot cut into each other
        file.write(json.dumps(record) + "\n")


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *map(int, sys.argv[3:]))
