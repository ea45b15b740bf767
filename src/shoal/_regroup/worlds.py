"""Makes a default group of any backend ready to regroup.

The agreement needs a shoal group of all ranks. Where the default group has no shoal backend, a *companion* that torch
does not know of stands beside it.
"""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shoal import _errors, _settings
from shoal._backend import arguments
from shoal._backend.backend import ShoalBackend
from shoal._backend.process_group import ShoalGroup
from shoal._group.create import subgroup
from shoal._group.group import Group
from shoal._group.world import default_group
from shoal._lifecycle import exits
from shoal._regroup import calls
from shoal._regroup.guard import Guard
from shoal._torch import foreign
from shoal._torch import regroup as private
from shoal._torch.backend import backend_of
from shoal._torch.cpu_group import carries_cpu, default_store

_JOIN_TIMEOUT_S = 120.0  # among ranks that have all just answered
_CANNOT_REGROUP = ("fake", "mpi")

_log = logging.getLogger("shoal")

_current: "World | None" = None
_connecting: ContextVar[Guard | None] = ContextVar("connecting", default=None)


class World:
    """A default group that can regroup. `group` is shoal's part of it, or its companion."""

    backend: Any  # of `group`

    def __init__(self, group: Group, recipe: private.Recipe) -> None:
        self.group = group
        self.recipe = recipe
        self.guard = Guard(group)
        self.ids = [peer.id for peer in group.log.members]
        self.hosts = [peer.info.host for peer in group.log.members]
        self.has_joined = default_group.membership.has_joined
        self.has_gpu_backend = False
        self.is_from_plain_regroup = False  # one without `if_needed`
        default_group.guarded = group
        private.on_default_group_destroyed(close)
        foreign.intercept_connecting(_connect)
        exits.at_exit(exits.Stage.CALLS, _close_guard)

    def new_cpu_group(self, name: str) -> ShoalGroup:
        """Of all ranks. It is made without a word to the others, and torch does not know of it."""
        impl = subgroup(self.group, self.group.log.timeout_s, name, range(self.group.size))
        return ShoalGroup(ShoalBackend(impl, "shoal", name), dist.HashStore(), name)

    def await_gpu(self) -> None:
        """A call that a fault has cut leaves garbage on the GPU, and NCCL raises nothing."""
        if self.has_gpu_backend and torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()
            self.guard.check()

    def adopt(self, default: dist.ProcessGroup) -> None:
        self.backend = backend_of(default)
        if self.backend is None:
            self.group.log.name = "regroup"
            self.backend = ShoalBackend(self.group, "shoal", "regroup")

    def guard_calls(self, group: dist.ProcessGroup) -> None:
        if backends := foreign.backends_of(group):
            foreign.intercept_calls(_intercept)
        if not all(map(foreign.is_gloo, backends)):
            self.has_gpu_backend = True
            _prepare_for_nccl()


def current() -> World | None:
    return _current


def ready(may_meet: bool) -> World:
    """The present world. With `may_meet` this is a collective, unless the ranks have met in the mesh before."""
    global _current
    default = dist.group.WORLD
    assert default is not None
    if _current is None:
        recipe = private.Recipe.of(default)
        if backend := backend_of(default):
            group = backend.impl
        elif recipe.backend in _CANNOT_REGROUP:
            raise _errors.Error(f'the default group is "{recipe.backend}", which cannot regroup. Use gloo or shoal.')
        elif may_meet:
            group = _join_companion(default, recipe)
        else:
            raise _errors.Error(
                f'the default group is "{recipe.backend}", and its ranks were not ready to regroup. Have all ranks '
                "call shoal.regroup(if_needed=True) once after init_process_group, or use `shoal run --min-ranks`."
            )
        private.intercept_new_groups(make_group)
        _current = World(group, recipe)
        _current.adopt(default)
        for each in foreign.groups():
            _current.guard_calls(each)
    return _current


def _join_companion(default: dist.ProcessGroup, recipe: private.Recipe) -> Group:
    """A join cannot tell a dead rank from a late one. gloo can, so a call of its own goes first."""
    patience_s = timeout_s = arguments.group_timeout_s(recipe.timeout)
    if carries_cpu(default):
        dist.all_reduce(torch.zeros(1, device="cpu"))
        patience_s = min(timeout_s, _JOIN_TIMEOUT_S)
    group = default_group.open(
        dist.PrefixStore("regroup/", default_store()), default.rank(), default.size(), patience_s
    )
    group.log.timeout_s = timeout_s
    return group


def make_group(request: private.GroupRequest) -> Any:
    """Stands in for torch's making of any group, from the first call of `regroup` on, or under --min-ranks."""
    is_elastic = default_group.agreed or default_group.membership_file or _settings.membership_file()
    if dist.is_initialized():
        return _make_in(_current, request) if _current else request.make()
    if not is_elastic or request.is_reconfigurable or request.recipe.backend in _CANNOT_REGROUP:
        return request.make()
    with _opening(request) as world:
        made = _make_in(world, request)
        world.adopt(made[0])
        return made


@contextlib.contextmanager
def _opening(request: private.GroupRequest) -> Iterator[World]:
    """The ranks meet in the mesh first, so that they notice if one is lost while the backend connects."""
    global _current
    store, timeout_s = dist.PrefixStore("regroup/", request.store), arguments.group_timeout_s(request.recipe.timeout)
    try:
        _current = World(default_group.open(store, request.rank, request.size, timeout_s), request.recipe)
        default_group.opened = _current.group
        yield _current
    except BaseException:
        close()
        private.forget_failed_init()
        raise
    finally:
        default_group.opened = None


def _make_in(world: World, request: private.GroupRequest) -> Any:
    if not world.has_joined:  # a replacement has nobody to connect to
        return request.make_on_shoal()
    token = _connecting.set(world.guard)
    try:
        made = request.make()
    finally:
        _connecting.reset(token)
    world.guard_calls(made[0])
    return made


def close() -> None:
    global _current
    world, _current = _current, None
    default_group.guarded = None
    if world and not world.group.node.inherited:
        world.guard.close()
        world.group.shutdown()


def _close_guard() -> None:
    if _current and not _current.group.node.inherited:
        _current.guard.close()


def _connect(construct: Callable[[], None]) -> None:
    guard.run(construct) if (guard := _connecting.get()) else construct()


def _intercept(*call: Any) -> Any:
    return calls.intercept(_current.guard if _current else None, *call)


@functools.cache
def _prepare_for_nccl() -> None:
    register_optimizer_step_pre_hook(lambda *_: _current.await_gpu() if _current else None)
    if os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "").strip() != "0":
        _log.warning(
            "shoal: torch ends a process at NCCL's first error, before it can regroup. "
            "Set TORCH_NCCL_ASYNC_ERROR_HANDLING=0 before init_process_group."
        )
