"""Registers the backend. This is loaded inside `import torch`, so it imports nothing else of shoal's."""

import functools
import inspect
import logging
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch._C import _distributed_c10d as native
from torch.distributed import Backend, ProcessGroup
from torch.distributed import distributed_c10d as c10d

# From torch 2.14, which also added this method, a Python class can be a `Backend`.
HAS_PYTHON_BACKENDS = hasattr(native.Backend, "_set_group_uid")

# A group holds one backend of each type. CUSTOM is also the type of "fake", "nccl2" and every other plug-in.
BACKEND_TYPE = ProcessGroup.BackendType.UNDEFINED

replaces_gloo = False  # set by drop-in


class Request:
    """The group that torch is making. torch tells a backend's creator nothing of the group's other backends."""

    def __init__(self, asked_for: str, is_mixed: bool) -> None:
        self.asked_for = asked_for  # the name that the program used for shoal
        self.is_mixed = is_mixed
        self.backend: Any = None  # shoal's, once the creator has made it


request: ContextVar[Request | None] = ContextVar("request", default=None)


class _Plugins(dict[str, Any]):
    """torch leaves a "cpu:gloo" group without a default backend once `keys()` shows any plugin.

    Having shoal installed must not change a program that does not use it.
    """

    def keys(self) -> Any:
        return {name: None for name in self if name != "SHOAL"}.keys()


def register_backend(creator: Callable[[Any, Any], Any]) -> None:
    Backend.register_backend("shoal", creator, extended_api=True, devices=["cpu", "cuda"])
    Backend._plugins = _Plugins(Backend._plugins)
    if HAS_PYTHON_BACKENDS:
        Backend.backend_type_map["shoal"] = BACKEND_TYPE
    make = c10d._new_process_group_helper

    @functools.wraps(make)
    def make_group(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(make).bind(*args, **kwargs)
        if replaces_gloo or "shoal" in str(call.arguments["backend"]).lower():
            return _make_on_shoal(make, call)
        return make(*args, **kwargs)

    c10d._new_process_group_helper = make_group


def _make_on_shoal(make: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    asked = call.arguments["backend"]
    config = c10d.BackendConfig(asked)
    theirs = config.get_device_backend_map()
    ours = {device: "shoal" if replaces_gloo and name == "gloo" else name for device, name in theirs.items()}
    names = set(ours.values())
    if names == {"shoal"}:
        call.arguments["backend"] = Backend("shoal")
    elif "shoal" in names and HAS_PYTHON_BACKENDS:
        call.arguments["backend"] = ",".join(f"{device}:{name}" for device, name in ours.items())
    elif "shoal" in theirs.values():
        raise ValueError(
            f'the backend "{config}" needs torch 2.14 or later: before that, shoal cannot share a group. '
            'Upgrade torch, or keep the other backend and add new_group(backend="shoal") or shoal.cpu_group().'
        )
    elif "shoal" in names:
        logging.getLogger("shoal").warning(
            'Drop-in leaves the group "%s" to torch, as shoal needs torch 2.14 or later to share a group with '
            'another backend. For CPU work on shoal, upgrade torch or add new_group(backend="gloo").',
            config,
        )
    current = Request("shoal" if "shoal" in theirs.values() else "gloo", is_mixed=len(names) > 1)
    token = request.set(current)
    try:
        group, store = make(*call.args, **call.kwargs)
    except BaseException:
        if current.backend:  # another of the group's backends has failed
            current.backend.shutdown()
        raise
    finally:
        request.reset(token)
    if current.backend:
        current.backend.describe(group.group_desc)
        # Programs, and torch itself, choose what to do by `get_backend`.
        c10d._world.pg_map[group] = asked, store
        c10d._world.pg_backend_config[group] = str(config)
    return group, store
