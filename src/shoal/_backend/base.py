"""The part of torch's `ProcessGroup` that is not a call: its name, its timeout and its end."""

import math
from datetime import timedelta

import torch.distributed as dist

from shoal._backend import arguments
from shoal._backend.dispatch import Dispatcher
from shoal._group.group import Group
from shoal._torch import functional
from shoal._torch import process_group as private


class GroupAdapter(private.GroupBase):
    def __init__(self, impl: Group, store: dist.Store, name: str) -> None:
        super().__init__(store, impl.rank, impl.size, "shoal", name)
        self.impl = impl
        self._dispatcher = Dispatcher(impl, lambda: private.backend_asked_for(self))
        functional.add_kernels()

    @property
    def timeout_s(self) -> float:
        return self.impl.log.timeout_s

    def set_timeout(self, timeout: timedelta) -> None:
        self.impl.log.timeout_s = arguments.timeout_s(timeout) or math.inf

    def setGroupDesc(self, desc: str) -> None:
        super().setGroupDesc(desc)
        if desc not in ("undefined", "default_pg"):
            self.impl.log.name = desc

    def collectives_started(self) -> int:
        return self.impl.log.counts()[0]

    def begin_batch(self) -> None:
        self._dispatcher.begin_batch()

    def end_batch(self) -> dist.Work:
        return self._dispatcher.end_batch()

    def abort(self) -> None:
        self.impl.abort()

    def shutdown(self) -> None:
        self.impl.shutdown()
