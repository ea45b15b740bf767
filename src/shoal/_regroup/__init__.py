"""`shoal.regroup`: the survivors of a fault form a new default group. `shoal._membership` has their protocol.

worlds.py  makes a default group ready to regroup     guard.py    fails its gloo and NCCL groups after a fault
swap.py    replaces it with the next one              calls.py    puts their calls under that guard
stale.py   what libraries remember of the old one     threads.py  where those calls wait
"""

import math
import numbers
import threading
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from shoal import _errors
from shoal._backend.process_group import ShoalGroup
from shoal._group.world import default_group
from shoal._regroup import stale, worlds
from shoal._regroup.swap import replace_default_group
from shoal._regroup.worlds import World
from shoal._torch.backend import backend_of

__all__ = ["Regrouped", "World", "newcomer_waits", "peer_fault", "prepare", "regroup"]

_lock = threading.Lock()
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

    With gloo or NCCL, and without `shoal run --min-ranks`, all ranks must have called it with `if_needed` before
    the first fault.
    """
    global _last_failure
    timeout_s = _seconds(timeout)
    if not _lock.acquire(blocking=False):
        raise _errors.Error("another thread is in shoal.regroup(). Call it from one thread of each rank.")
    try:
        world = _current_world(may_meet=if_needed)
        if if_needed:
            # After one fault, some ranks regroup in their `except` and then come to the top of the loop, while
            # others regroup right there, with `if_needed`. The first must not make a collective more.
            is_repeat = world.is_from_plain_regroup and not (world.group.log.counts()[0] or world.guard.has_calls)
            world.is_from_plain_regroup = False
            if is_repeat or not _is_needed(world):
                return None
        old = world.group.log
        try:
            formed = replace_default_group(world, timeout_s or old.timeout_s)
        except _errors.RankError as error:
            _last_failure = _errors.Fault.of(error)
            raise error.with_traceback(None)  # noqa: B904 (it came from the mesh's thread, by frames of no interest)
        worlds.ready(may_meet=False).is_from_plain_regroup = not if_needed
        stale.note_move((len(old.members), old.rank), (dist.get_world_size(), dist.get_rank()))
        if not world.has_joined:
            return Regrouped([], None, dist.get_rank())
        lost = [rank for rank, peer in enumerate(old.members) if peer not in formed.peers]
        return Regrouped(lost, old.rank, dist.get_rank())
    finally:
        _lock.release()


def prepare() -> World:
    """The present world, ready to regroup. For gloo or NCCL the first call may be a collective.

    For a loop that calls it on all ranks after each regroup, so that no `if_needed` needs to be passed over.
    """
    world = _current_world(may_meet=True)
    world.is_from_plain_regroup = False
    return world


def peer_fault(error: BaseException) -> _errors.Error | None:
    """The `PeerLost` behind an error, if that follows from a lost rank or from another rank's regroup."""
    world = worlds.current()
    for each in _errors.chain(error):
        if isinstance(each, _errors.RankError) and each._overcome:
            break
        if isinstance(each, _errors.PeerLost):
            return each
        is_backends = isinstance(each, dist.DistError) or not isinstance(each, _errors.Error)
        if world and is_backends and (lost := world.guard.explain(each)):
            return lost
    return None


def newcomer_waits() -> bool:
    """Ranks learn of it at different times."""
    return default_group.membership.newcomer() is not None


def _is_needed(world: World) -> bool:
    flag = torch.tensor([newcomer_waits()], dtype=torch.uint8, device="cpu")
    try:
        world.backend.allreduce([flag], dist.ReduceOp.MAX).wait()
        if flag:
            world.await_gpu()  # the regroup would cut the calls that it has yet to run
    except _errors.PeerLost:
        return True
    return bool(flag)


def _current_world(may_meet: bool) -> World:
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
    if isinstance(world, ShoalGroup) and world.is_reconfigured:
        raise _errors.Error("the default group gets its members from reconfigure, so it cannot regroup. Use only one.")
    ready, backend = worlds.current(), backend_of(world)
    node = ready.group.node if ready else backend and backend.impl.node
    if node and node.inherited:
        raise _errors.Error("this process is a fork of a rank. Call shoal.regroup() in the rank itself.")
    if node and node.closed:
        raise _errors.Error("the default group was aborted, so this rank has left the job and cannot regroup.")
    return worlds.ready(may_meet)


def _seconds(timeout: timedelta | float | None) -> float | None:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if seconds is not None and not (isinstance(seconds, numbers.Real) and 0 < seconds <= math.inf):
        raise ValueError(f"the timeout is {timeout!r}. Give a timedelta or a number of seconds, above zero.")
    return seconds
