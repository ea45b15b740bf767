"""A group of torch's that is being watched, from the moment that torch has made it."""

import os
import time
import weakref
from collections.abc import Callable

import torch.distributed as dist

from shoal import _settings
from shoal._core import hooks
from shoal._diagnosis.totals import Tally
from shoal._signature import fingerprint
from shoal._torch import watch as private
from shoal._watch.log import Source, WatchedLog
from shoal._watch.meeting import Meeting, Met
from shoal._watch.recorder import Recorder
from shoal._watch.totals import Counter

_TIMING_SETTINGS = ("TORCH_NCCL_ENABLE_TIMING", "NCCL_ENABLE_TIMING")


class WatchedGroup:
    """It does not keep torch's group alive. Its calls are hooked at once; its logs open once the ranks have met."""

    meeting: Meeting | Met

    def __init__(
        self,
        name: str,
        group: dist.ProcessGroup,
        backends: list[private.ForeignBackend],
        recorders: Callable[[str], Recorder],
        tally: Tally,
        on_freed: Callable[["WatchedGroup"], None],
    ) -> None:
        self.key = id(group)
        self.name = name
        self.rank = group.rank()
        self.is_world = not dist.is_initialized()
        self.title = "world" if self.is_world else name if group.group_desc == "undefined" else group.group_desc
        self.has_own_meeting = False
        self.is_open = False  # or has been
        self.serial = 0  # among the groups of its meeting that have had this name
        self.logs: list[WatchedLog] = []
        self.sources = [_source(name, group, backend, recorders) for backend in backends]
        self.counters = {source.calls: Counter(tally, group.size()) for source in self.sources}
        self._group = weakref.ref(group, lambda _: on_freed(self))
        self._ranks: list[int] | None = None
        hooked = [(backend, source.calls) for backend, source in zip(backends, self.sources, strict=True)]
        for_cpu = next((calls for backend, calls in hooked if backend.library and backend.on_cpu), None)
        for_others = next((calls for backend, calls in hooked if backend.library and backend.on_accelerator), None)
        hooks.watch(self.key, for_cpu, for_others, _settings.checks_lines())

    def ranks(self) -> list[int] | None:
        self._ranks = self._ranks or private.global_ranks(self._group())
        return self._ranks

    def log_id(self, job: int, source: Source) -> int:
        return fingerprint((job, self.name, self.serial, self.ranks(), self.sources.index(source)))

    def unhook(self) -> None:
        """Call it on the thread that ends the group: torch's backend may be freed here, which can block."""
        hooks.unwatch(self.key)
        if self.has_own_meeting:
            self.meeting.close()
        for source in self.sources:
            source.ended_ns = time.time_ns()
            source.calls.close()


def _source(
    name: str, group: dist.ProcessGroup, backend: private.ForeignBackend, recorders: Callable[[str], Recorder]
) -> Source:
    timing = next((os.environ[setting] for setting in _TIMING_SETTINGS if setting in os.environ), "1")
    times_starts = backend.library == "nccl" and timing.lower() in ("1", "y", "yes", "t", "true")  # as torch reads it
    times_starts = times_starts and private.record_gpu_starts(group)
    calls = hooks.Backend(backend.read_sequence, counts_transfers=backend.library == "gloo")
    recorder = recorders(backend.library) if backend.library else None
    held = weakref.ref(group)
    return Source(name, calls, recorder, backend.timeout_s, times_starts, lambda: private.is_coalescing(held()))
