"""Makes a group or a backend when torch, or a program, asks for one."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shoal._backend import arguments
from shoal._backend.backend import ShoalBackend
from shoal._backend.process_group import ShoalGroup
from shoal._backend.reconfigure import placeholder
from shoal._group.create import join_group, subgroup
from shoal._group.group import Group
from shoal._group.world import default_group
from shoal._torch import backend as private
from shoal._torch import registration, shared_groups


def create_group(options: Any) -> ShoalGroup | ShoalBackend:
    """`options` is what torch gives to a creator with `extended_api`."""
    request = registration.request.get() or registration.Request("shoal", is_mixed=False)
    if getattr(options, "enable_reconfigure", False) and not request.is_mixed:  # torch cannot reconfigure a mixed one
        return _to_be_reconfigured(options, request)
    if request.backend is None:  # torch asks once for each device of a mixed group
        request.backend = ShoalBackend(_open(options), request.asked_for, options.group_id)
    if request.is_mixed:
        shared_groups.adapt()
        return request.backend
    return ShoalGroup(request.backend, options.store, options.group_id)


def _to_be_reconfigured(options: Any, request: registration.Request) -> ShoalGroup:
    impl = placeholder(arguments.group_timeout_s(options.timeout), "world")
    request.backend = ShoalBackend(impl, request.asked_for, options.group_id)
    group = ShoalGroup(request.backend, options.store, options.group_id)
    group.place, group.is_reconfigured = (options.group_rank, options.group_size), True
    return group


def _open(options: Any) -> Group:
    store, rank, size, ranks = options.store, options.group_rank, options.group_size, options.global_ranks_in_group
    timeout_s, world = arguments.group_timeout_s(options.timeout), dist.group.WORLD
    if world is None:
        return default_group.open(store, rank, size, timeout_s)
    if ranks and (parent := private.backend_of(world)) and parent.size() == world.size():  # not a placeholder
        return subgroup(parent.impl, timeout_s, options.group_id, ranks)
    if ranks and default_group.guarded:  # a join would wait for a rank that is lost
        return subgroup(default_group.guarded, timeout_s, options.group_id, ranks)
    return join_group(store, rank, size, timeout_s, options.group_id, ranks)


def make_group(store: dist.Store, rank: int, size: int, timeout: Any, name: str, ranks: Sequence[int]) -> ShoalGroup:
    """A group that torch does not know of. `ranks` holds the members' global ranks."""
    timeout_s = arguments.group_timeout_s(timeout)
    if parent := dist.group.WORLD.impl if isinstance(dist.group.WORLD, ShoalGroup) else default_group.guarded:
        impl = subgroup(parent, timeout_s, name, ranks)
    else:
        impl = join_group(store, rank, size, timeout_s, name, ranks)
    return ShoalGroup(ShoalBackend(impl, "shoal", name), store, name)


def build_by_hand(
    store: dist.Store,
    rank: int,
    size: int,
    timeout: Any = dist.default_pg_timeout,
    enable_reconfigure: bool = False,
    *,
    options: Any = None,
) -> ShoalBackend:
    """What `ProcessGroupGloo(...)` gives under drop-in. Its options may stand in place of the timeout."""
    if enable_reconfigure:
        raise ValueError(
            "a ProcessGroupGloo that is built by hand cannot be reconfigured under drop-in. "
            "Use init_process_group(enable_reconfigure=True), or build a new one after each change."
        )
    name = ""
    if options is not None or not isinstance(timeout, timedelta | float):
        timeout, name = private.read_options(options or timeout)
    shared_groups.adapt()
    return ShoalBackend.join(store, rank, size, timeout, "gloo", name or "ProcessGroupGloo")
