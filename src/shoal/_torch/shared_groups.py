"""Adapts torch's own `ProcessGroup` to a shoal backend inside it: in a mixed group, or in one built by hand.

Any other group gets torch's methods themselves.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import _distributed_c10d as native
from torch.distributed import ProcessGroup

from shoal._torch import operators
from shoal._torch.backend import BackendBase, backend_of, own_work
from shoal._torch.registration import BACKEND_TYPE

CALLS = {"_end_coalescing"}  # the methods that return a work; `shoal._backend` adds its calls

# For each group with a shoal backend, the type under which the program registered that.
_groups: "weakref.WeakKeyDictionary[ProcessGroup, Any]" = weakref.WeakKeyDictionary()
_adapting = threading.Lock()


class _Adapted:
    """A method of `ProcessGroup`. A Python function would not do: C++ would take it for each subclass's override."""

    def __init__(self, name: str, adapter: Callable[..., Any]) -> None:
        self._method, self._adapter = vars(ProcessGroup)[name], adapter

    def __get__(self, group: Any, kind: type | None = None) -> Any:
        method = self._method.__get__(group, kind)
        if type(group) is ProcessGroup and group in _groups:
            return functools.partial(self._adapter, method)
        return method


def adapt() -> None:
    with _adapting:  # ranks may be threads
        _adapt_once()


@functools.cache
def _adapt_once() -> None:
    adapters: dict[str, Callable[..., Any]] = dict.fromkeys(CALLS & vars(ProcessGroup).keys(), own_work)
    adapters |= {"split_group": _split, "merge_remote_group": _merge, "name": _name, "_get_backend_name": _asked_for}
    for name, adapter in adapters.items():
        setattr(ProcessGroup, name, _Adapted(name, adapter))
    register, set_default = ProcessGroup._register_backend, ProcessGroup._set_default_backend

    # C++ casts a backend of the type GLOO to gloo's class, so shoal's always gets its own type.
    def register_backend(group: ProcessGroup, device: torch.device, backend_type: Any, backend: Any = None) -> None:
        if isinstance(backend, native._ProcessGroupWrapper) and isinstance(backend.wrapped_pg, BackendBase):
            backend = backend.wrapped_pg  # shoal makes the checks of TORCH_DISTRIBUTED_DEBUG itself
        if isinstance(backend, BackendBase):
            if backend_type != BACKEND_TYPE and group.name() == backend_type.name.lower():
                set_default(group, BACKEND_TYPE)
            _groups[group], backend_type = backend_type, BACKEND_TYPE
        register(group, device, backend_type, backend)

    def set_default_backend(group: ProcessGroup, backend_type: Any) -> None:
        set_default(group, BACKEND_TYPE if _groups.get(group) == backend_type else backend_type)

    ProcessGroup._register_backend = register_backend  # type: ignore[method-assign,assignment]
    ProcessGroup._set_default_backend = set_default_backend  # type: ignore[method-assign,assignment]
    operators.add_kernels()


def _split(split: Any, ranks: Sequence[int], *args: Any, **named: Any) -> ProcessGroup | None:
    part = split(ranks, *args, **named)
    return _adopt(part) if split.__self__.rank() in ranks else None


def _merge(merge: Any, store: Any, *args: Any, **named: Any) -> ProcessGroup:
    if store is None:
        raise TypeError("the store must be a Store, and got NoneType.")
    return _adopt(merge(store, *args, **named))


def _adopt(group: ProcessGroup) -> ProcessGroup:
    """For a group that C++ has made."""
    if backend := backend_of(group):
        backend.describe(group.group_desc)
        _groups[group] = BACKEND_TYPE
    return group


def _name(method: Any) -> str:
    """A group has the name of its default backend's type."""
    return "shoal" if method() == "undefined" else method()


def _asked_for(method: Any) -> str:
    return backend_of(method.__self__).asked_for if method() == "undefined" else method()
