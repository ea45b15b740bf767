"""What torch keeps of a world after `destroy_process_group`, and how it looks for the next one."""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist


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


def bypass_init_methods(place: Callable[[], tuple[int, int] | None]) -> None:
    """While `place()` gives a rank and a size, an init method returns them at once, and meets nobody."""
    handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers

    def bypassed(handler: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
        def meet(url: str, **options: Any) -> Iterator[Any]:
            found = place()
            return iter([(dist.HashStore(), *found)]) if found else handler(url, **options)

        return meet

    handlers.update({scheme: bypassed(handler) for scheme, handler in handlers.items()})
