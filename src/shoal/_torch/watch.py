"""The private torch names that watching needs. This is loaded inside `import torch`, so it imports nothing else."""

import functools
import threading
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
    """Leaves out shoal's, and those that may have no other processes behind them, such as "fake".

    A later group with no global ranks was made past `new_group`, to reach processes outside the job. It has none.
    """
    devices: dict[Any, set[str]] = {}
    for device in group._device_types if type(group) is dist.ProcessGroup else ():
        backend = group._get_backend(device)
        devices.setdefault(getattr(backend, "wrapped_pg", backend), set()).add(device.type)
    libraries = {getattr(_native, f"ProcessGroup{name}", None): name.lower() for name in ("Gloo", "NCCL")}
    found = []
    for backend, types in devices.items():
        places = "cpu" in types, types != {"cpu"}
        if library := libraries.get(type(backend)):
            if dist.is_initialized() and not backend.options.global_ranks_in_group:
                return []
            timeout_s = backend.options._timeout.total_seconds()
            found.append(ForeignBackend(library, *places, backend._get_sequence_number_for_group, timeout_s))
        elif backend.name().startswith(("gloo", "nccl", "xccl", "ucc")):
            found.append(ForeignBackend("", *places, None, c10d.default_pg_timeout.total_seconds()))
    return found


def record_gpu_starts(group: Any) -> bool:
    """NCCL's recorder knows whether the GPU has begun a collective only if timing is on, from the first call."""
    try:
        group._enable_collectives_timing()
    except RuntimeError:  # another of its backends has no timing
        return False
    return True


def hide_from_dynamo(*functions: Callable[..., Any]) -> None:
    """After a graph break Dynamo compiles each Python function that runs, also one that a hook calls."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip)


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return c10d._world.pg_map[group][1]


def global_ranks(group: dist.ProcessGroup | None) -> list[int] | None:
    """torch notes them a moment after it has registered the group."""
    ranks = c10d._world.pg_group_ranks.get(group)  # type: ignore[arg-type]
    return sorted(ranks, key=ranks.__getitem__) if ranks else None


def is_coalescing(group: dist.ProcessGroup | None) -> bool:
    return group in c10d._world.pg_coalesce_state


def dump_recorder(library: str, *, entries: bool) -> bytes:
    """A pickle. gloo and NCCL have a recorder each."""
    untyped: Any = torch
    if library == "nccl" and entries:  # this queries events, which could make a context on this thread's GPU, the first
        for device in filter(untyped._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())):
            torch.cuda.set_device(device)
    dump = _native._dump_fr_trace if library == "gloo" else _native._dump_nccl_trace
    if entries and not isinstance(untyped._lazy_modules, _LazyModules):
        untyped._lazy_modules = _LazyModules(untyped._lazy_modules)
    _LazyModules.dumping = threading.get_ident()
    try:
        return dump(entries, entries, False)
    finally:
        _LazyModules.dumping = 0


class _LazyModules(set[str]):
    """To name a dump's frames, torch looks for `torch._inductor`, which would import it: seconds, and 100 MiB."""

    dumping = 0  # the thread that is to find no lazy module

    def __contains__(self, name: object) -> bool:
        return threading.get_ident() != self.dumping and super().__contains__(name)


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
