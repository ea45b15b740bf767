"""Training loops on a bare `regroup`, as programs write them that do without `shoal.elastic`."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import shoal
from shoal import checkpoint


def catch_up(step, *stateful):
    """Gives every rank the state of the one that is furthest ahead, and returns its step."""
    steps = [None] * dist.get_world_size()
    dist.all_gather_object(steps, step)
    if min(steps) < max(steps):
        states = [part.state_dict() for part in stateful]
        dist.broadcast_object_list(states, src=steps.index(max(steps)))
        for part, state in zip(stateful, states, strict=True):
            part.load_state_dict(state)
    return max(steps)


def train(model, optimizer, compute_loss, steps):
    step, ddp = 0, None
    while True:
        try:
            if shoal.regroup(if_needed=True) or ddp is None:
                step = catch_up(step, model, optimizer)
                ddp = DistributedDataParallel(model)
            if step == steps:
                return
            optimizer.zero_grad()
            compute_loss(ddp, step).backward()
            optimizer.step()
            step += 1
        except shoal.PeerLost:
            ddp = None
            shoal.regroup()


def train_sharded(make_model, compute_loss, steps, folder, save="save"):
    manager, model = checkpoint.Manager(folder, keep_last=2), None
    while True:
        try:
            if shoal.regroup(if_needed=True) or model is None:
                model = fully_shard(make_model())
                optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
                state = {"model": model, "optimizer": optimizer}
                step = manager.restore(state) or 0
            if step == steps:
                return model
            optimizer.zero_grad()
            compute_loss(model, step).backward()
            optimizer.step()
            step += 1
            if step % 10 == 0:
                getattr(manager, save)(step, state)
        except shoal.PeerLost:
            model = None
            shoal.regroup()
