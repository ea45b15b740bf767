"""Groups that shoal makes for itself, beside those of the user."""

import collections
import contextlib
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

# For each default group, how many groups this rank has made from each parent.
_made: "weakref.WeakKeyDictionary[dist.ProcessGroup, collections.Counter[str]]" = weakref.WeakKeyDictionary()


def carries_cpu(group: dist.ProcessGroup) -> bool:
    return torch.device("cpu") in group._device_types


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    """The timeout of a group with torch's own backends, or torch's default if its backends do not tell."""
    for device in group._device_types:
        with contextlib.suppress(RuntimeError, AttributeError):
            return group._get_backend(device).options._timeout
    return dist.default_pg_timeout


def next_name(parent: dist.ProcessGroup) -> str:
    """A name for a new group with the ranks of `parent`, on which those ranks agree."""
    counts = _made.setdefault(c10d._get_default_group(), collections.Counter())
    counts[parent.group_name] += 1
    return f"cpu-{counts[parent.group_name]}-of-{parent.group_name}-from-{dist.get_global_rank(parent, 0)}"


def default_store() -> dist.Store:
    return c10d._get_default_store()


def new_shoal_group(parent: dist.ProcessGroup) -> dist.ProcessGroup:
    """A shoal group with the ranks of `parent`, in its order. Only those ranks call this.

    `new_group` will not do. It names a group either from a counter that non-members must advance too, or from
    how many groups the rank is in, which differs between members and repeats once a group is destroyed.
    """
    ranks = dist.get_process_group_ranks(parent)
    name = next_name(parent)
    group, _ = c10d._new_process_group_helper(
        len(ranks),
        ranks.index(dist.get_rank()),
        ranks,
        dist.Backend("shoal"),
        default_store(),
        name,  # type: ignore[arg-type]
        timeout=timeout_of(parent),
        pg_tag=name,  # keeps it out of torch's search for a group by its ranks
        group_desc="shoal_cpu_group",
    )
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    del c10d._world.pg_names[group]  # the size of this table goes into the names of the user's later groups
    return group


def unregister(group: dist.ProcessGroup) -> None:
    """Makes torch forget a group from `new_shoal_group`."""
    world = c10d._world
    if world.pg_map.pop(group, None) is None:
        return  # the default group was destroyed, and torch forgot all groups
    del world.pg_group_ranks[group], world.pg_backend_config[group]
    del world.tags_to_pg[world.pg_to_tag.pop(group)]
    c10d._unregister_process_group(group.group_name)
