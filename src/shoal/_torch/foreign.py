"""Reaches into groups of gloo and NCCL: to see each call, to stand in for its work, and to end what is pending."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from shoal._torch import operators
from shoal._torch.backend import BackendBase
from shoal._torch.process_group import held

_UNUSED_TAG = (1 << 31) - 1
_CPU = torch.device("cpu")

_stood_for: "weakref.WeakKeyDictionary[dist.Work, dist.Work]" = weakref.WeakKeyDictionary()
_latest = threading.local()


def groups() -> list[dist.ProcessGroup]:
    return list(c10d._world.pg_map)


def is_registered(group: dist.ProcessGroup) -> bool:
    return group in c10d._world.pg_map


def backends_of(group: dist.ProcessGroup) -> list[Any]:
    """Those that are not shoal's."""
    found = [_unwrapped(group, device) for device in group._device_types] if type(group) is dist.ProcessGroup else []
    return [backend for backend in dict.fromkeys(found) if not isinstance(backend, BackendBase)]


def is_gloo(backend: Any) -> bool:
    return type(backend) is dist.ProcessGroupGloo


def has_gloo_for_cpu(group: dist.ProcessGroup) -> bool:
    return _CPU in group._device_types and is_gloo(_unwrapped(group, _CPU))


def _unwrapped(group: dist.ProcessGroup, device: torch.device) -> Any:
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG


def stop(backend: Any) -> None:
    """Fails the backend's pending calls and all later ones, and returns once none is running.

    gloo's `abort` does nothing, but a recv that times out closes all connections of its device. That fails every call
    but one that is in the middle of a message, which sleeps until the group's timeout. So this may block for as long.
    """
    if not is_gloo(backend):
        return backend.abort()
    for device in range(len(backend.options._devices)):
        for peer in set(range(backend.size())) - {backend.rank()}:
            with contextlib.suppress(RuntimeError):
                backend.recv([torch.empty(1, device=_CPU)], peer, _UNUSED_TAG - device).wait(timedelta(milliseconds=1))
    for _ in range(backend.options._threads):  # a barrier waits for the calls before it, until one of them fails
        with contextlib.suppress(RuntimeError):
            backend.barrier(dist.BarrierOptions()).wait()


def stand_in(work: dist.Work, original: dist.Work) -> dist.Work:
    """A work for both C++ and Python, with the `wait` and `get_future` of the first, and all else of the second."""
    _latest.work = holder = held(work)  # kept for now, so that a caller in Python gets this very object
    _stood_for[holder] = original
    return holder


def let_go() -> None:
    """Call it once this thread's last call has returned, or that call's tensors would live until its next one."""
    _latest.work = None


@functools.cache
def intercept_calls(interceptor: operators.Interceptor) -> None:
    """Every call on one of torch's own groups. The interceptor may answer with a `stand_in`."""
    operators.intercept(interceptor)
    for method in ("is_completed", "is_success", "exception", "result", "source_rank", "_source_rank"):
        setattr(dist.Work, method, _Forwarded(vars(dist.Work)[method]))


class _Forwarded:
    """A method of `Work`. C++ would take a Python function for each subclass's override."""

    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, work: dist.Work | None, kind: type | None = None) -> Any:
        return self._method.__get__(None if work is None else _stood_for.get(work, work), kind)


@functools.cache
def intercept_connecting(run: Callable[[Callable[[], None]], None]) -> None:
    """gloo's constructor, which blocks until all ranks have come, is called through `run`."""
    construct = dist.ProcessGroupGloo.__init__

    def construct_through(*args: Any, **named: Any) -> None:
        run(functools.partial(construct, *args, **named))

    dist.ProcessGroupGloo.__init__ = construct_through  # type: ignore[method-assign]
