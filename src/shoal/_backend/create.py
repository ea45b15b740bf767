"""Makes a group when torch asks for one."""

import math
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from shoal._backend import arguments
from shoal._backend.group import ShoalGroup
from shoal._backend.runtime import Runtime
from shoal._collectives.communicator import fingerprint
from shoal._diagnosis.channel import Channel
from shoal._mesh.join import join
from shoal._torch import process_group as private


def create_group(options: Any) -> ShoalGroup:
    """`options` is what torch gives to a creator with `extended_api`."""
    backends = private.requested_backends()
    if len(set(backends.values())) > 1:
        asked = ",".join(f"{device}:{backend}" for device, backend in backends.items())
        raise ValueError(
            f'the backend "{asked}" cannot be built: torch lets shoal have a group only for itself. '
            'Keep the other backend as the default, and use new_group(backend="shoal") or shoal.cpu_group().'
        )
    store, rank, size = options.store, options.group_rank, options.group_size
    return make_group(store, rank, size, options.timeout, options.group_id, options.global_ranks_in_group)


def make_group(
    store: dist.Store,
    rank: int,
    size: int,
    timeout: Any,
    name: str,
    ranks: Sequence[int],
) -> ShoalGroup:
    """`ranks` holds the members' global ranks, and is empty for the default group."""
    timeout_s = arguments.timeout_s(timeout) or math.inf
    label = name if ranks else "world"
    world = dist.group.WORLD if ranks else None
    ranks = list(ranks or range(size))
    runtime = Runtime.acquire()
    try:
        if isinstance(world, ShoalGroup):
            # The members know each other already, so they need neither the store nor to wait for each other.
            roster, job, peers = None, world.channel.job, [world.channel.peers[member] for member in ranks]
            if not name.isdecimal():  # torch never repeats a number, but it does repeat a hashed name
                world.subgroups[name, tuple(ranks)] += 1
            channel_id = fingerprint(f"{job} {name} {ranks} {world.subgroups[name, tuple(ranks)]}")
        else:
            roster = join(runtime.node, store, "group", rank, size, timeout_s, global_ranks=ranks)
            channel_id, job, peers = roster.token, roster.token, roster.peers
        channel = Channel(runtime.monitor, channel_id, job, label, peers, ranks, timeout_s)
    except BaseException:
        runtime.release()
        raise
    return ShoalGroup(runtime, channel, roster, store, "shoal", name)
