"""`shoal.regroup`: the survivors of a fault form a new default group. `shoal._membership` has their protocol."""

import math
import numbers
import threading
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from shoal import _errors
from shoal._backend.process_group import ShoalGroup
from shoal._group.group import Group
from shoal._group.world import default_group
from shoal._regroup.swap import replace_default_group
from shoal._torch.backend import backend_of

__all__ = ["Regrouped", "regroup"]

_lock = threading.Lock()
_unconditional_token: int | None = None  # of the world that the last call made, if it had no `if_needed`
_last_failure: _errors.Fault | None = None  # why the last regroup left this process with no default group


@dataclass(frozen=True)
class Regrouped:
    """What `shoal.regroup` did."""

    lost: list[int]  # by their old ranks
    old_rank: int | None  # None in a replacement that has just joined
    new_rank: int


def regroup(*, if_needed: bool = False, timeout: timedelta | float | None = None) -> Regrouped | None:
    """Makes the surviving ranks the default group, numbered from 0 in their old order.

    Every survivor calls it, after any exception or none. All other groups are destroyed. A replacement that
    `shoal run --min-ranks` has ready joins as the last rank.

    With `if_needed` it is a small collective, for the boundary between two steps: it returns None unless a
    rank has been lost or a replacement waits. Ranks that have not called within `timeout`, by default the
    group's, are left out. Raises `shoal.PeerLost` if this rank is out of the job, or too few are left.
    """
    global _last_failure, _unconditional_token
    timeout_s = _seconds(timeout)
    if not _lock.acquire(blocking=False):
        raise _errors.Error("another thread is in shoal.regroup(). Call it from one thread of each rank.")
    try:
        world = _current_world()
        if if_needed:
            # After one fault, some ranks regroup in their `except` and then come to the top of the loop, while
            # others regroup right there, with `if_needed`. The first must not make a collective more.
            is_repeat = _unconditional_token == world.id and not world.log.counts()[0]
            _unconditional_token = None
            if is_repeat or not _is_needed():
                return None
        old, is_new = world.log, not default_group.membership.has_joined
        try:
            formed = replace_default_group(timeout_s or old.timeout_s, old.timeout_s)
        except _errors.RankError as error:
            _last_failure = _errors.Fault.of(error)
            raise error.with_traceback(None)  # noqa: B904 (it came from the mesh's thread, by frames of no interest)
        _unconditional_token = None if if_needed else formed.token
        if is_new:
            return Regrouped([], None, dist.get_rank())
        lost = [rank for rank, peer in enumerate(old.members) if peer not in formed.peers]
        return Regrouped(lost, old.rank, dist.get_rank())
    finally:
        _lock.release()


def _is_needed() -> bool:
    flag = torch.tensor([default_group.membership.newcomer() is not None], dtype=torch.uint8, device="cpu")
    try:
        dist.all_reduce(flag, dist.ReduceOp.MAX)
    except _errors.PeerLost:
        return True
    return bool(flag)


def _current_world() -> Group:
    global _last_failure
    world = dist.group.WORLD
    if world is None and _last_failure:
        raise _last_failure.error()
    _last_failure = None
    if world is None:
        raise _errors.Error(
            "there is no default group to regroup. Call shoal.regroup() after init_process_group, and do not "
            "destroy the group first: that tells the other ranks that this one has left."
        )
    if not isinstance(world, ShoalGroup) and backend_of(world):
        raise _errors.Error(
            f'the default group is "{dist.get_backend()}", and shoal cannot regroup the other backend in it. '
            'Use the backend "shoal" alone, and make the other one\'s group with new_group after each regroup.'
        )
    if not isinstance(world, ShoalGroup):
        raise _errors.Error(
            f'the default group is "{dist.get_backend()}", which cannot regroup. Use the backend "shoal".'
        )
    if world.is_reconfigured:
        raise _errors.Error("the default group gets its members from reconfigure, so it cannot regroup. Use only one.")
    if world.impl.node.inherited:
        raise _errors.Error("this process is a fork of a rank. Call shoal.regroup() in the rank itself.")
    if world.impl.node.closed:
        raise _errors.Error("the default group was aborted, so this rank has left the job and cannot regroup.")
    return world.impl


def _seconds(timeout: timedelta | float | None) -> float | None:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if seconds is not None and not (isinstance(seconds, numbers.Real) and 0 < seconds <= math.inf):
        raise ValueError(f"the timeout is {timeout!r}. Give a timedelta or a number of seconds, above zero.")
    return seconds
