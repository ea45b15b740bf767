"""Hooks the methods of torch's ProcessGroup and Work. csrc/hooks records each call, and passes it on unchanged."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from shoal import _site
from shoal._core import hooks
from shoal._core.hooks import Type
from shoal._torch.watch import hide_from_dynamo

# Each method's kind and type, the positions of its tensor and its peer, and whether sizes must agree. For a list it is
# the first tensor: all_gather and reduce_scatter give rank 0's block, on which ranks agree even if blocks are uneven.
_METHODS = {
    ("allreduce",): ("all_reduce", Type.COLLECTIVE, 0, -1, True),
    ("broadcast",): ("broadcast", Type.ROOTED, 0, -1, True),
    ("reduce",): ("reduce", Type.ROOTED, 0, -1, True),
    ("allgather",): ("all_gather", Type.COLLECTIVE, 0, -1, True),
    ("_allgather_base", "all_gather_single"): ("all_gather", Type.COLLECTIVE, 1, -1, True),
    ("reduce_scatter",): ("reduce_scatter", Type.COLLECTIVE, 1, -1, True),
    ("_reduce_scatter_base", "reduce_scatter_single"): ("reduce_scatter", Type.COLLECTIVE, 0, -1, True),
    ("gather", "gather_single", "gather_into_tensor"): ("gather", Type.ROOTED, 1, -1, False),
    ("scatter",): ("scatter", Type.ROOTED, 0, -1, False),
    ("alltoall", "alltoall_base", "all_to_all_single"): ("all_to_all", Type.COLLECTIVE, 1, -1, False),
    ("barrier",): ("barrier", Type.COLLECTIVE, -1, -1, True),
    ("monitored_barrier",): ("monitored_barrier", Type.MONITORED_BARRIER, -1, -1, True),
    ("send",): ("send", Type.TRANSFER, 0, 1, False),
    ("recv",): ("recv", Type.TRANSFER, 0, 1, False),
    ("recv_anysource",): ("recv", Type.TRANSFER, 0, -1, False),
}

Ending = Callable[[dist.ProcessGroup, Callable[[], None], bool], None]


@functools.cache
def install(end: Ending) -> None:
    """`end(group, shut_down, aborted)` takes the place of `shutdown` and `abort`, and must call `shut_down`."""
    hooks.set_site_rules(_site.is_users, _site.of_caller)
    hide_from_dynamo(_site.is_users, _site.of_caller)
    for names, description in _METHODS.items():
        for name in vars(dist.ProcessGroup).keys() & names:
            setattr(dist.ProcessGroup, name, hooks.hook_method(getattr(dist.ProcessGroup, name), *description))
    for name in ("shutdown", "abort"):
        setattr(dist.ProcessGroup, name, _ending(getattr(dist.ProcessGroup, name), end, name == "abort"))
    dist.Work.wait = hooks.hook_wait(dist.Work.wait)  # type: ignore[method-assign]


def _ending(original: Any, end: Ending, aborted: bool) -> Any:
    return hooks.replace_method(original, lambda group: end(group, lambda: original(group), aborted))
