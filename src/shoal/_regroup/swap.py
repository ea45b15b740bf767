"""Swaps torch's default group for the one that the survivors agreed on."""

import math
import os
from datetime import timedelta

import torch.distributed as dist

from shoal import _errors
from shoal._group.runtime import Runtime
from shoal._group.world import default_group
from shoal._lifecycle import exits
from shoal._membership import stores
from shoal._membership.protocol import Formed
from shoal._regroup.worlds import World
from shoal._store.torch_store import TorchStore
from shoal._torch import foreign
from shoal._torch import regroup as private
from shoal._torch.backend import backend_of


def replace_default_group(world: World, patience_s: float) -> Formed:
    """Ends the default group, and makes the next one of the ranks that come within `patience_s`."""
    membership, timeout_s = default_group.membership, world.group.log.timeout_s
    loop = membership.node.loop
    with Runtime.acquire() as runtime:  # or the links would close with the last group
        try:
            loop.call(membership.open)
            # gloo's groups stay until all ranks have come or have been interrupted: one may be ending its last call.
            for backend in filter(None, [*map(backend_of, reversed(foreign.groups())), world.backend]):
                backend.shutdown()
            loop.call(runtime.monitor.note_regroup, exits.exception_in_flight())
            formed = default_group.agree(patience_s)
        finally:
            _destroy(world)
        while not _install(formed, world.recipe, timeout_s):
            _close_store(default_group.store)
            loop.call(membership.open)
            formed = default_group.agree(patience_s)
        loop.call(runtime.monitor.note_regroup, None)
        return formed


def _destroy(world: World) -> None:
    """Ends every group, and their store if shoal made it."""
    store = default_group.store or private.store_of_init_method()
    world.guard.end()
    private.abort_all_groups() if world.has_gpu_backend else dist.destroy_process_group()
    private.forget_world()
    _close_store(store)


def _close_store(store: dist.Store | None) -> None:
    if isinstance(store, TorchStore):
        store.set_timeout(stores.LINGER_S)  # or its host would wait at exit for a frozen rank to leave
        store.close()
    default_group.store = None


def _install(formed: Formed, recipe: private.Recipe, timeout_s: float) -> bool:
    """Makes it the default group, unless it loses a member before this rank has reached its store and its peers."""
    node, secret, size = default_group.membership.node, default_group.membership.secret, len(formed.peers)
    timeout = timedelta(seconds=timeout_s) if math.isfinite(timeout_s) else timedelta(0)
    if any(peer.departure and not peer.departure.orderly for peer in formed.peers):
        return False
    if (client := stores.connect(formed.peers, formed.store_port, secret, timeout_s)) is None:
        return False
    rank, kind = formed.peers.index(node.me), recipe._replace(timeout=timeout)._asdict()
    default_group.store = TorchStore(client)
    try:
        with default_group.entering(formed):
            dist.init_process_group(store=default_group.store, rank=rank, world_size=size, **kind)
    except _errors.PeerLost:
        return False
    numbers = {"RANK": rank, "ROLE_RANK": rank, "WORLD_SIZE": size, "ROLE_WORLD_SIZE": size}
    os.environ.update({name: str(number) for name, number in numbers.items() if name in os.environ})
    return True
