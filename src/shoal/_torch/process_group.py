"""What a process group needs of torch's private names, and offers under them."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import profiler

from shoal._torch.backend import BackendBase
from shoal._torch.registration import BACKEND_TYPE, HAS_PYTHON_BACKENDS

AllgatherOptions = torch._C._distributed_c10d.AllgatherOptions

_graph_task = torch._C._current_graph_task_id


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def is_in_backward() -> bool:
    return _graph_task() != -1


def is_after_backward() -> bool:
    """Within a backward call: whether the graph has been run, and its final callbacks are being called."""
    return torch._C._current_autograd_node() is None


def call_after_backward(callback: Any) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def awaited(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor inside the result of a functional collective; any other tensor as it is."""
    trigger_wait = getattr(tensor, "trigger_wait", None)
    return trigger_wait() if trigger_wait else tensor


def replace_sparse(tensor: torch.Tensor, content: torch.Tensor) -> None:
    tensor.copy_(content)
    tensor._coalesced_(content.is_coalesced())


class WorkBase(dist.Work):
    """C++ that is given such a work keeps only its C++ half alive, so it must be given `held(work)` instead."""

    __slots__ = ()

    def boxed(self) -> torch.ScriptObject:
        return held(self).boxed()

    def synchronize(self) -> None:
        """`wait` has already ordered the result before the caller's stream."""

    def block_current_stream(self) -> None:
        """torch's own would hold the stream until the C++ half is done, which is never."""
        self.wait()

    def _source_rank(self) -> int:
        return self.source_rank()


class _Holder(dist.ProcessGroup):
    def __init__(self, work: dist.Work) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg]
        self._work = work

    def barrier(self, opts: Any) -> dist.Work:  # type: ignore[override]
        return self._work


def held(work: dist.Work) -> dist.Work:
    """A C++ work that owns this one, and has its `wait` and `get_future`, as torch makes of a Python group's works."""
    return dist.ProcessGroup.barrier(_Holder(work), dist.BarrierOptions())


def _hold_works_lent_to_ddp() -> None:
    """Under `join`, DDP's reducer keeps a work from forward to backward, and Python drops it meanwhile."""
    lend = dist.Reducer._set_forward_pass_work_handle

    def lend_held(reducer: dist.Reducer, work: dist.Work, use_static_world_size: bool) -> None:
        lend(reducer, held(work) if isinstance(work, WorkBase) else work, use_static_world_size)

    dist.Reducer._set_forward_pass_work_handle = lend_held  # type: ignore[method-assign,assignment]


_hold_works_lent_to_ddp()


class PythonGroup(dist.ProcessGroup):
    """A group in Python keeps its own store and names, as torch would look for those in a C++ backend."""

    def __init__(self, store: dist.Store, rank: int, size: int, backend_name: str, name: str) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._store = store
        self._backend_name = backend_name
        self._name = name
        self._desc = "undefined"

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return self._backend_name

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._desc

    def setGroupDesc(self, desc: str) -> None:
        self._desc = desc

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), *([torch.device("cuda")] if torch.cuda.is_available() else [])]


class GroupBase(PythonGroup):
    """Its `name()` is "shoal" under drop-in too, or DDP's logger would read the backend as gloo's C++ object."""

    supports_coalescing = False
    use_pg_for_symm_mem_rendezvous = False

    def __init__(self, backend: BackendBase, store: dist.Store, name: str) -> None:
        super().__init__(store, backend.rank(), backend.size(), "shoal", name)
        self.place = backend.rank(), backend.size()  # `reconfigure` changes it
        self.backend = backend
        self.hooks: set[tuple[str, int]] = set()  # torch's dispatcher calls them
        if HAS_PYTHON_BACKENDS:
            for device in ("cpu", "cuda"):
                self._register_backend(torch.device(device), BACKEND_TYPE, backend)
            if os.environ.get("TORCH_DIST_NAN_CHECK") == "1":  # torch then adds a hook in C++
                self.hooks.add(("nan", 0))

    def on_hooks_changed(self) -> None:
        raise NotImplementedError

    def rank(self) -> int:
        return self.place[0]

    def size(self) -> int:
        return self.place[1]

    getRank, getSize = rank, size

    def _get_backend(self, device: torch.device) -> Any:
        return self.backend

    def _get_backend_name(self) -> str:
        return self.backend.asked_for

    def _get_sequence_number_for_group(self) -> int:
        return self.backend.collectives_started()

    def _set_sequence_number_for_group(self) -> None:
        """Every member counts from 0."""

    def _has_hooks(self) -> bool:
        return False

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self.backend.set_timeout(timeout)

    def _start_coalescing(self, device: torch.device) -> None:
        self.backend.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        return self.backend.end_coalescing()

    def register_pre_hook(self, hook_id: int, hook: Callable[[Any], None]) -> None:
        self._add_hook("pre", hook_id, hook)

    def register_post_hook(self, hook_id: int, hook: Callable[[Any], None]) -> None:
        self._add_hook("post", hook_id, hook)

    def unregister_pre_hook(self, hook_id: int) -> None:
        self._remove_hook("pre", hook_id)

    def unregister_post_hook(self, hook_id: int) -> None:
        self._remove_hook("post", hook_id)

    def _add_hook(self, when: str, hook_id: int, hook: Callable[[Any], None]) -> None:
        register = _since_2_14(f"register_{when}_hook")
        if not callable(hook):
            raise TypeError(f"a hook must be callable, and got {type(hook).__name__}.")
        register(self, hook_id, hook)
        self.hooks.add((when, hook_id))
        self.on_hooks_changed()

    def _remove_hook(self, when: str, hook_id: int) -> None:
        _since_2_14(f"unregister_{when}_hook")(self, hook_id)
        self.hooks.discard((when, hook_id))
        self.on_hooks_changed()


def _since_2_14(method: str) -> Callable[..., Any]:
    if not HAS_PYTHON_BACKENDS:
        raise RuntimeError(f"{method} needs torch 2.14 or later.")
    return getattr(dist.ProcessGroup, method)
