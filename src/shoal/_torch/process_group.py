"""What a process group needs of torch's private names, and offers under them."""

import inspect
from collections import deque
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import profiler

_graph_task = torch._C._current_graph_task_id


def requested_backends() -> dict[str, str]:
    """The backend for each device, in the group that torch is making. Only a creator's caller knows."""
    frame = _find_caller("_new_process_group_helper", depth=32)
    config = frame.f_locals.get("backend_config") if frame else None
    return config.get_device_backend_map() if config else {}


def backend_asked_for(group: dist.ProcessGroup) -> str:
    """Under drop-in that is "gloo"."""
    return dist.distributed_c10d._world.pg_map.get(group, [group.name()])[0]


def _find_caller(name: str, depth: int) -> FrameType | None:
    frame = inspect.currentframe()
    for _ in range(depth):
        if frame is None or frame.f_code.co_name == name:
            return frame
        frame = frame.f_back
    return None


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
    def _source_rank(self) -> int:
        return self.source_rank()


class GroupBase(dist.ProcessGroup):
    """A Python group has no C++ backend, so it answers for one."""

    supports_coalescing = False
    supports_splitting = False

    def __init__(self, store: dist.Store, rank: int, size: int, backend: str, name: str) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._store = store
        self._backend = backend
        self._name = name
        self._desc = "undefined"
        self._lent: deque[dist.Work] = deque(maxlen=16)

    def keep_if_lent_to_ddp(self, work: dist.Work, tensor: torch.Tensor) -> dist.Work:
        """Under `join`, DDP's reducer holds a count's work from forward to backward, but only its C++ half."""
        if tensor.numel() == 1 and _find_caller("notify_join_context", depth=8):
            self._lent.append(work)
        return work

    def collectives_started(self) -> int:
        raise NotImplementedError

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return self._backend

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

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _get_backend_name(self) -> str:
        return self._backend

    def _get_sequence_number_for_group(self) -> int:
        return self.collectives_started()

    def _set_sequence_number_for_group(self) -> None:
        """Every member counts from 0."""

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self.set_timeout(timeout)

    def _has_hooks(self) -> bool:
        return False

    def _start_coalescing(self, device: torch.device) -> None:
        self.begin_batch()

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        return self.end_batch()

    def begin_batch(self) -> None:
        raise NotImplementedError

    def end_batch(self) -> dist.Work:
        raise NotImplementedError

    # torch before 2.13 calls these.

    def _allgather_base(self, *args: Any, **kwargs: Any) -> dist.Work:
        return self.all_gather_single(*args, **kwargs)

    def _reduce_scatter_base(self, *args: Any, **kwargs: Any) -> dist.Work:
        return self.reduce_scatter_single(*args, **kwargs)
