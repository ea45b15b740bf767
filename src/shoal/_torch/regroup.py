"""How torch makes groups, what it keeps of a world after `destroy_process_group`, and how it looks for the next."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils.data import DistributedSampler, dataloader

from shoal._torch.cpu_group import timeout_of


class Recipe(NamedTuple):
    """The arguments of `init_process_group` that say what kind of group it makes."""

    backend: str
    timeout: timedelta
    pg_options: Any
    device_id: torch.device | None

    @classmethod
    def of(cls, group: dist.ProcessGroup) -> "Recipe":
        backends = [group._get_backend(device) for device in group._device_types]
        options = next((each.options for each in backends if each.name() == "nccl"), None)
        return cls(dist.get_backend(group), timeout_of(group), options, group.bound_device_id)


class GroupRequest:
    """A group that torch is about to make. The result of making it is the group and its store."""

    def __init__(self, make: Callable[..., Any], call: inspect.BoundArguments) -> None:
        self._make, self._call = make, call
        given = call.arguments
        self.store, self.rank, self.size = given["store"], given["group_rank"], given["group_size"]
        self.is_reconfigurable = given.get("enable_reconfigure", False)
        self.recipe = Recipe(given["backend"], given["timeout"], given.get("backend_options"), given.get("device_id"))

    def make(self) -> Any:
        return self._make(*self._call.args, **self._call.kwargs)

    def make_on_shoal(self) -> Any:
        """The program still finds the backend's name that it asked for."""
        self._call.arguments["backend"] = dist.Backend("shoal")
        group, store = self.make()
        if group in c10d._world.pg_map:
            c10d._world.pg_map[group] = self.recipe.backend, store
            c10d._world.pg_backend_config[group] = str(c10d.BackendConfig(dist.Backend(self.recipe.backend)))
        return group, store


_make_group: Callable[[GroupRequest], Any] | None = None


def intercept_new_groups(make_group: Callable[[GroupRequest], Any]) -> None:
    """Only the first call counts."""
    global _make_group
    if _make_group:
        return
    _make_group, make = make_group, c10d._new_process_group_helper

    @functools.wraps(make)
    def make_through(*args: Any, **kwargs: Any) -> Any:
        return make_group(GroupRequest(make, inspect.signature(make).bind(*args, **kwargs)))

    c10d._new_process_group_helper = make_through


@functools.cache
def on_default_group_destroyed(callback: Callable[[], None]) -> None:
    update = c10d._update_default_pg

    def update_and_tell(pg: dist.ProcessGroup | None) -> None:
        update(pg)
        if pg is None:
            callback()

    c10d._update_default_pg = update_and_tell


def abort_all_groups() -> None:
    """As `destroy_process_group`, which would wait for NCCL's pending calls."""
    c10d._abort_process_group()


def forget_failed_init() -> None:
    """It has used up a name, and the ranks must agree on the next."""
    c10d._world.group_count = 0


def store_of_init_method() -> dist.Store | None:
    """The default group's store without its prefixes, unless the program gave it and may still need it."""
    store: Any = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store if dist.distributed_c10d._default_pg_init_method else None


def forget_world() -> None:
    # Each init_process_group wraps the hook once more, to put its rank before every line of a traceback.
    if getattr(sys.excepthook, "__name__", "") == "_distributed_excepthook":
        sys.excepthook = inspect.getclosurevars(sys.excepthook).nonlocals.get("old_hook", sys.excepthook)
    if "torch.distributed.tensor" in sys.modules:
        _forget_device_meshes()


def _forget_device_meshes() -> None:
    """Meshes of one shape are equal, so DTensor would give a new one the old one's groups and ranks."""
    from torch.distributed.tensor import DTensor, _collective_utils, _redistribute

    propagator: Any = DTensor._op_dispatcher.sharding_propagator
    propagator.propagate_op_sharding.cache_clear()
    torch._C._clear_DTensor_sharding_propagator_cache()
    _redistribute._gen_transform_infos.cache_clear()
    _redistribute.clear_redistribute_planner_cache()
    _collective_utils.MeshTopoInfo.build_from_mesh.cache_clear()


def on_sampling(check: Callable[[Any], None]) -> None:
    """Calls back with a DistributedSampler that begins an epoch, and with each source of a DataLoader's next batch."""
    loading: Any = dataloader._BaseDataLoaderIter
    sampler: Any = DistributedSampler
    next_index, begin = loading._next_index, sampler.__iter__

    def check_and_take(self: Any) -> Any:
        for source in (self._index_sampler, getattr(self._index_sampler, "sampler", None), self._dataset):
            check(source)
        return next_index(self)

    def check_and_begin(self: Any) -> Any:
        check(self)
        return begin(self)

    loading._next_index, sampler.__iter__ = check_and_take, check_and_begin


def bypass_init_methods(place: Callable[[], tuple[int, int] | None]) -> None:
    """While `place()` gives a rank and a size, an init method returns them at once, and meets nobody."""
    handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers

    def bypassed(handler: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
        def meet(url: str, **options: Any) -> Iterator[Any]:
            found = place()
            return iter([(dist.HashStore(), *found)]) if found else handler(url, **options)

        return meet

    handlers.update({scheme: bypassed(handler) for scheme, handler in handlers.items()})
