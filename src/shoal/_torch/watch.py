"""The private torch names that watching needs. This is loaded inside `import torch`, so it imports nothing else."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

_native: Any = torch._C._distributed_c10d


class ForeignBackend(NamedTuple):
    library: str  # "gloo", "nccl", or "" for one whose calls cannot be numbered
    on_cpu: bool
    on_accelerator: bool
    read_sequence: Callable[[], int] | None
    timeout_s: float


def on_new_group(callback: Callable[[str, dist.ProcessGroup], None]) -> None:
    """Every way of making a group registers it by name: init, new_group, split_group and shrink_group."""
    register = c10d._register_process_group

    def register_and_tell(group_name: Any, process_group: dist.ProcessGroup) -> None:
        register(group_name, process_group)
        callback(group_name, process_group)

    c10d._register_process_group = register_and_tell


def foreign_backends(group: dist.ProcessGroup) -> list[ForeignBackend]:
    """Leaves out shoal's, and those that may have no other processes behind them, such as "fake"."""
    devices: dict[Any, set[str]] = {}
    for device in group._device_types if type(group) is dist.ProcessGroup else ():
        backend = group._get_backend(device)
        devices.setdefault(getattr(backend, "wrapped_pg", backend), set()).add(device.type)
    found = []
    for backend, types in devices.items():
        places = "cpu" in types, types != {"cpu"}
        if library := {"ProcessGroupGloo": "gloo", "ProcessGroupNCCL": "nccl"}.get(type(backend).__name__):
            timeout_s = backend.options._timeout.total_seconds()
            found.append(ForeignBackend(library, *places, backend._get_sequence_number_for_group, timeout_s))
        elif backend.name().startswith(("gloo", "nccl", "xccl", "ucc")):
            found.append(ForeignBackend("", *places, None, c10d.default_pg_timeout.total_seconds()))
    return found


def record_gpu_starts(group: dist.ProcessGroup) -> None:
    """NCCL's recorder knows whether the GPU has begun a collective only if timing is on, from the first call."""
    backend: Any = group._get_backend(torch.device("cuda"))
    getattr(backend, "wrapped_pg", backend)._enable_collectives_timing()


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return c10d._world.pg_map[group][1]


def global_ranks(group: dist.ProcessGroup | None) -> list[int] | None:
    """torch notes them a moment after it has registered the group."""
    ranks = c10d._world.pg_group_ranks.get(group)  # type: ignore[arg-type]
    return sorted(ranks, key=ranks.__getitem__) if ranks else None


def dump_recorder(library: str, *, entries: bool) -> bytes:
    """A pickle. gloo and NCCL have a recorder each."""
    dump = _native._dump_fr_trace if library == "gloo" else _native._dump_nccl_trace
    return dump(entries, entries, False)


class Captures:
    """Counts captures of CUDA graphs. Reading NCCL's recorder queries events, which would spoil one in progress."""

    def __init__(self) -> None:
        self.begun = self.ended = 0
        graph: Any = torch.cuda.CUDAGraph
        begin, end = graph.capture_begin, graph.capture_end

        @functools.wraps(begin)
        def capture_begin(*args: Any, **kwargs: Any) -> Any:
            self.begun += 1
            return begin(*args, **kwargs)

        @functools.wraps(end)
        def capture_end(*args: Any, **kwargs: Any) -> Any:
            try:
                return end(*args, **kwargs)
            finally:
                self.ended += 1

        graph.capture_begin, graph.capture_end = capture_begin, capture_end
