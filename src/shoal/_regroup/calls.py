"""Puts the calls on gloo and NCCL groups under a guard, so that they raise `PeerLost` and never outlast a fault.

gloo forgets a call whose message is cut in the middle, and lets it sleep until the group's timeout. Nothing can wake
it. So a caller never waits in gloo itself: it gets a work of shoal's, which waits on another thread.
"""

import contextlib
import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shoal import _errors
from shoal._regroup.guard import Guard, stopped_groups
from shoal._torch import foreign
from shoal._torch import process_group as private
from shoal._torch.watch import hide_from_dynamo


def intercept(
    guard: Guard | None, group: dist.ProcessGroup, on_cpu: bool, call: Callable[[], Any], blocks: bool
) -> Any:
    """Returns the work, boxed."""
    if not foreign.is_registered(group) and group in stopped_groups:
        raise _errors.Error(
            "this group is from before shoal.regroup(), which destroyed it. Make subgroups, device meshes and DDP or "
            "FSDP wrappers again after each regroup."
        )
    if guard is None or not foreign.is_registered(group):
        return call()
    guard.check()
    guard.has_calls |= group is dist.group.WORLD
    if not (on_cpu and foreign.has_gloo_for_cpu(group)):
        return guard.call(call)
    if blocks:
        return guard.run(call)
    work = dist.Work.unbox(guard.call(call))
    return foreign.stand_in(GuardedWork(guard, work), work).boxed()


class GuardedWork(dist.Work):
    def __init__(self, guard: Guard, work: dist.Work) -> None:
        super().__init__()
        self._guard, self._work = guard, work

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        foreign.let_go()
        wait = functools.partial(self._work.wait, timeout)
        if self._work.is_completed():
            return self._guard.call(wait)
        return self._guard.run(functools.partial(_as_caller, torch.is_inference_mode_enabled(), wait))

    def get_future(self) -> torch.futures.Future:
        future = self._work.get_future()
        if not private.is_in_backward():
            return self._until_fault(future)
        # DDP's reducer waits for the future where nothing could free it. So backward first waits here.
        self.wait() if private.is_after_backward() else private.call_after_backward(self.wait)
        return future

    def _until_fault(self, future: torch.futures.Future) -> torch.futures.Future:
        guard = self._guard
        either: torch.futures.Future = torch.futures.Future()

        def wake(_: object = None) -> None:
            guard.on_release.discard(wake)
            with contextlib.suppress(RuntimeError):  # the other was first
                either.set_result(None)

        def outcome(_: object) -> Any:
            if not future.done():
                guard.check()
            return future.value()

        guard.on_release.add(wake)
        wake() if guard.is_released else future.add_done_callback(wake)
        return either.then(outcome)


def _as_caller(is_inference: bool, wait: Callable[[], bool]) -> bool:
    """gloo's reduce_scatter copies its result inside `wait`."""
    with torch.inference_mode(is_inference), torch.no_grad():
        return wait()


hide_from_dynamo(GuardedWork.wait, GuardedWork.get_future)
