"""What a run needs to know of the default group."""

import torch.distributed as dist

from shoal import _errors
from shoal._backend.create import make_group
from shoal._backend.process_group import ShoalGroup
from shoal._group.world import default_group
from shoal._regroup import _current_world, regroup

__all__ = ["regroup"]


class World:
    def __init__(self) -> None:
        self._impl = _current_world()
        self.hosts = [peer.info.host for peer in self._impl.log.members]
        self.has_joined = default_group.membership.has_joined

    def new_cpu_group(self, name: str) -> ShoalGroup:
        impl = self._impl
        return make_group(dist.HashStore(), impl.rank, impl.size, impl.log.timeout_s, name, range(impl.size))


prepare = World


def peer_fault(error: BaseException) -> _errors.PeerLost | None:
    return error if isinstance(error, _errors.PeerLost) else None


def newcomer_waits() -> bool:
    return default_group.membership.newcomer() is not None
