"""`shoal.cpu_group`."""

import contextlib
from collections.abc import Iterator

import torch.distributed as dist

from shoal._torch.cpu_group import carries_cpu, new_shoal_group, unregister


@contextlib.contextmanager
def cpu_group(group: dist.ProcessGroup | None = None) -> Iterator[dist.ProcessGroup | None]:
    """Lends a group that carries CPU tensors among the ranks of `group`, by default all ranks.

    That is None if torch.distributed is not initialised, `group` itself if it can carry them, and otherwise a
    new shoal group that is destroyed on leaving the block. Only the members of `group` need to enter.
    """
    parent = resolve(group)
    if parent is None or carries_cpu(parent):
        yield parent
        return
    lent = new_shoal_group(parent)
    try:
        yield lent
    finally:
        unregister(lent)
        lent.shutdown()


def resolve(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """The group that a `group=` argument stands for; None if torch.distributed is not initialised."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    if group is None:
        return dist.group.WORLD
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"rank {dist.get_rank()} is not in this group. Make the call on its members only.")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"expected a process group or None, not {type(group).__name__}")
    return group
