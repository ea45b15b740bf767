"""torch 2.14's `reconfigure`, by which a program gives a group new members that it has chosen itself."""

import secrets

import torch.distributed as dist

from shoal._backend.arguments import ArgumentError
from shoal._errors import Fault
from shoal._group.create import join_group
from shoal._group.group import Group

_PREFIX = "shoal:"


class Reconfiguration:
    """For one group. Its members meet through the store that they were all given."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self._token = secrets.token_hex(8)
        self._used: set[int] = set()

    def handle(self, rank: int) -> str:
        """Handles sort by rank, so a set of them keeps the members' order."""
        return f"{_PREFIX}{rank:010}:{self._token}"

    def claim(self, uuid: int, handles: list[str]) -> int:
        """Checks the request, and returns this process's new rank."""
        if strange := [handle for handle in handles if not handle.startswith(_PREFIX)]:
            raise ArgumentError(f"{strange[0]!r} is not a shoal group's handle. Use get_reconfigure_handle().")
        tokens = [handle.rpartition(":")[2] for handle in handles]
        if self._token not in tokens or len(set(tokens)) != len(tokens):
            raise ArgumentError("reconfigure needs each member's handle once, and this process's own among them.")
        if uuid in self._used:
            raise ArgumentError(f"this group has used the uuid {uuid} already. Give each reconfigure a new one.")
        self._used.add(uuid)
        return tokens.index(self._token)

    def join(self, uuid: int, rank: int, size: int, timeout_s: float, name: str) -> Group:
        store = dist.PrefixStore(f"reconfigure/{uuid}", self._store)
        return join_group(store, rank, size, timeout_s, name, range(size) if name == "world" else ())


def placeholder(timeout_s: float, name: str) -> Group:
    """What a group with `enable_reconfigure` is at first. It meets nobody, and fails every call."""
    group = join_group(dist.HashStore(), 0, 1, timeout_s, name)
    text = f'group "{name}" has no members yet, as it was made with enable_reconfigure=True. Call reconfigure first.'
    group.node.loop.call(group.log.fail, Fault("Error", [], text))
    return group
