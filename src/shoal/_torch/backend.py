"""torch's `Backend`: the parts that are private, or that depend on the version."""

from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native

from shoal import _errors
from shoal._torch.registration import HAS_PYTHON_BACKENDS

_reported: ContextVar[list[dist.Work] | None] = ContextVar("reported", default=None)


def report(work: dist.Work) -> dist.Work:
    """A backend passes each work that it returns through here, for `own_work`."""
    if (works := _reported.get()) is not None:
        works.append(work)
    return work


def own_work(call: Callable[..., Any], *args: Any, **named: Any) -> Any:
    """Makes a call that goes through C++. If that reaches shoal, returns shoal's work and not torch's wrapper.

    The wrapper passes on only `wait` and `get_future`. Its `is_completed`, for one, stays false for ever.
    """
    works: list[dist.Work] = []
    token = _reported.set(works)
    try:
        result = call(*args, **named)
    finally:
        _reported.reset(token)
    return works[0] if len(works) == 1 else result


def _unsupported(name: str) -> Callable[..., NoReturn]:
    def refuse(self: Any, *args: Any, **named: Any) -> NoReturn:
        raise RuntimeError(f"Backend shoal does not support {name}, and neither does gloo.")

    return refuse


if TYPE_CHECKING:
    _Backend = Any
else:
    _Backend = native.Backend if HAS_PYTHON_BACKENDS else object


class BackendBase(_Backend):
    """Before torch 2.14 it only looks like a `Backend`, which is enough for torch's Python."""

    supports_splitting = True
    supports_coalescing = supports_shrinking = supports_time_estimate = supports_window = False
    supports_reconfigure = False

    def __init__(self, rank: int, size: int, asked_for: str, name: str) -> None:
        super().__init__(*((rank, size) if HAS_PYTHON_BACKENDS else ()))
        self.asked_for = asked_for
        gloo: Any = dist.ProcessGroupGloo
        self._options = gloo._Options() if asked_for == "gloo" else native.Backend.Options(asked_for)
        self._options.group_name = name

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`: under drop-in this is gloo, and older torch sets the timeout of no other CPU backend."""
        return dist.ProcessGroupGloo if self.asked_for == "gloo" or not HAS_PYTHON_BACKENDS else type(self)

    @property
    def options(self) -> Any:
        return self._options

    def name(self) -> str:
        return "shoal"

    getBackendName = name

    def supports_tensor_alloc(self, device: Any) -> bool:
        return False

    def eager_connect_single_device(self, device: torch.device) -> None:
        """There is nothing to connect for a device."""

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A rank has no part in a split that leaves it out."""

    def setUsePgForSymmMemRendezvous(self, value: bool) -> None:
        """Symmetric memory is for GPUs."""

    @staticmethod
    def create_device(*args: Any, **named: Any) -> Any:
        return dist.ProcessGroupGloo.create_device(*args, **named)

    @staticmethod
    def create_default_device(*args: Any, **named: Any) -> Any:
        return dist.ProcessGroupGloo.create_default_device(*args, **named)

    allocate_tensor = _unsupported("allocate_tensor")
    mem_allocator = property(_unsupported("mem_allocator"))
    memory_stats = _unsupported("memory_stats")
    new_window = _unsupported("new_window")
    resume = _unsupported("resume")
    shrink = _unsupported("shrink")
    suspend = _unsupported("suspend")

    def reconfigure(self, *args: Any, **named: Any) -> NoReturn:
        raise RuntimeError(
            "shoal can reconfigure a group from init_process_group or new_group, but not a bare backend, or a group "
            "that was built by hand. Call the group's method, or build a new backend."
        )

    get_reconfigure_handle = reconfigure

    def __getattr__(self, name: str) -> Any:
        if name in ("Device", "Options", "_Options"):
            return getattr(dist.ProcessGroupGloo, name)
        raise AttributeError(f"shoal's backend has no attribute {name!r}")

    def _get_backend_name(self) -> str:
        return self.asked_for

    def _get_sequence_number_for_group(self) -> int:
        return self.collectives_started()

    def _set_sequence_number_for_group(self) -> None:
        """Every member counts from 0."""

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self.set_timeout(timeout)

    def _start_coalescing(self) -> None:
        self.start_coalescing()

    def _end_coalescing(self) -> dist.Work:
        return self.end_coalescing()


def backend_of(group: dist.ProcessGroup, device: torch.device | None = None) -> Any:
    """The group's shoal backend, for this device or for any. None if it has none."""
    devices = [kind for kind in group._device_types if device is None or kind.type == device.type]
    return next((backend for backend in map(group._get_backend, devices) if isinstance(backend, BackendBase)), None)


def no_backend() -> Any:
    """The result of a split on a rank that it leaves out. torch would crash on None."""
    return native.Backend(0, 1) if HAS_PYTHON_BACKENDS else None


def split_order(ranks: list[int]) -> list[int]:
    """The ranks of a split, as this version of torch numbers them."""
    return ranks if HAS_PYTHON_BACKENDS else sorted(ranks)


def read_options(options: Any) -> tuple[timedelta, str]:
    """The timeout and the group's name."""
    if not isinstance(options, native.Backend.Options):
        raise TypeError(f"expected the options of a backend, and got {type(options).__name__}.")
    return options._timeout, options.group_name


def read_reconfigure_options(options: Any) -> tuple[int, list[str], timedelta | None]:
    """The uuid, the handles by rank, and the timeout."""
    if not HAS_PYTHON_BACKENDS:
        raise RuntimeError("reconfigure needs torch 2.14 or later. shoal.regroup() works on any version.")
    if not isinstance(options, native.ReconfigureOptions):  # type: ignore[attr-defined]
        raise TypeError(f"expected ReconfigureOptions, and got {type(options).__name__}.")
    handles = options.handles
    return options.uuid, handles if isinstance(handles, list) else sorted(handles), options.timeout


def show_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout


def error_type(error: Exception | None) -> Any:
    kinds = native.ErrorType
    if error is None:
        return kinds.SUCCESS
    return kinds.TIMEOUT if isinstance(error, _errors.Timeout) else kinds.COMM_ERROR
