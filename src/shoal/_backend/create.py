"""Makes a group when torch asks for one."""

import math
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from shoal._backend import arguments
from shoal._backend.process_group import ShoalGroup
from shoal._group.create import join_group, subgroup
from shoal._group.world import default_group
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


def make_group(store: dist.Store, rank: int, size: int, timeout: Any, name: str, ranks: Sequence[int]) -> ShoalGroup:
    """`ranks` holds the members' global ranks, and is empty for the default group."""
    timeout_s = arguments.timeout_s(timeout) or math.inf
    if not ranks:
        impl = default_group.open(store, rank, size, timeout_s)
    elif isinstance(dist.group.WORLD, ShoalGroup):
        impl = subgroup(dist.group.WORLD.impl, timeout_s, name, ranks)
    else:
        impl = join_group(store, rank, size, timeout_s, name, ranks)
    return ShoalGroup(impl, store, name)
