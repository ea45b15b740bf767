"""The work of a call that took the native entry. Its state and its `wait` are in csrc/engine/call_work.cpp.

Most works are only waited for, and succeed. For anything else, a general `Work` is made and takes over.
"""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shoal._backend.staging import Staging
from shoal._backend.work import Done, Work
from shoal._core import engine
from shoal._group.group import Group
from shoal._group.oplog import Interest
from shoal._torch import process_group as private


class NativeWorkBase(private.WorkBase):
    """Implements `AsyncOp`."""

    __slots__ = ()

    def general(self) -> Any:
        if (work := engine.general_work(self)) is not None:
            return work
        owner, op, tensors, outputs = engine.describe_work(self)
        if op is None:
            (done := Done()).outputs = outputs
            return engine.hand_work_to(self, done)
        (staging := Staging()).tensors = tensors
        work = engine.hand_work_to(self, owner.dispatcher.work_for(op, staging, outputs))
        owner.dispatcher.group.node.engine.announce(op)
        work.settle(wait=False)
        return work

    @property
    def group_id(self) -> int:
        return engine.describe_work(self)[0].dispatcher.group.id

    def is_collective_of(self, group: Group) -> bool:
        owner, op, _, _ = engine.describe_work(self)
        return owner.dispatcher.group is group and op is not None and op.type == "collective"

    @property
    def interest(self) -> Interest | None:
        work = engine.general_work(self)
        return work.interest if isinstance(work, Work) else None

    @property
    def timeout(self) -> timedelta:
        return self.general().timeout

    def settle(self, *, wait: bool = True) -> None:
        self.general().settle(wait=wait)

    def drive(self, timeout_s: float | None = None) -> None:
        self.general().drive(timeout_s)

    def wait(self, timeout: timedelta | None = None) -> bool:
        return self.general().wait(timeout)

    def is_completed(self) -> bool:
        return self.general().is_completed()

    def is_success(self) -> bool:
        return self.general().is_success()

    def exception(self) -> Any:
        return self.general().exception()

    def result(self) -> list[torch.Tensor]:
        return self.general().result()

    def source_rank(self) -> int:
        return self.general().source_rank()

    def get_future(self) -> torch.futures.Future:
        return self.general().get_future()


NativeWork = engine.make_work_type(NativeWorkBase, dist.Work)
