"""RemoteModule: a local stand-in for a module that lives on another worker."""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import nn

from shoal import rpc
from shoal._errors import Error
from shoal._torch.remote_module import map_tensors, parse_remote_device
from shoal.rpc import RRef, _call_context
from shoal.rpc._agent import require_agent
from shoal.rpc._refcount import Id

# Methods of `nn.Module` that would act on the empty stand-in, and so silently do nothing.
_UNSUPPORTED = (
    *("add_module", "register_buffer", "register_parameter", "apply", "requires_grad_", "zero_grad"),
    *("to", "type", "cpu", "cuda", "ipu", "xpu", "float", "double", "half", "bfloat16", "share_memory"),
    *("register_backward_hook", "register_forward_hook", "register_forward_pre_hook"),
    *("state_dict", "load_state_dict", "parameters", "named_parameters", "buffers", "named_buffers"),
    *("children", "named_children", "modules", "named_modules", "extra_repr"),
)


class RemoteModule(nn.Module):
    """Builds `module_cls(*args, **kwargs)` on a worker, and stands in for it.

    `remote_device` is "worker/device" or "rank:1/device". The device defaults to the CPU.
    """

    __module__ = "shoal.nn"

    _known: RRef[nn.Module] | None = None  # a reference that the owner has cached, so that its id is enough

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., nn.Module],
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        self._place(*_parse(remote_device))
        recipe = module_cls, args or (), kwargs or {}, self.device
        # The module outlives any autograd context that it is made in.
        self.module_rref: RRef[nn.Module] = _call_context.call_in(None, rpc.remote, self.on, _build, recipe)

    @staticmethod
    def init_from_module_rref(remote_device: str, module_rref: RRef[nn.Module]) -> "RemoteModule":
        """Stands in for a module that exists already."""
        if not isinstance(module_rref, RRef):
            raise TypeError(f"module_rref must be an RRef to a module, not a {type(module_rref).__name__}.")
        return _stand_in(*_parse(remote_device), module_rref)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        rref = self.module_rref
        # This frame keeps the module alive until the call returns, so later calls need only send its id.
        request = self._request(rref._id if rref is self._known else rref, args, kwargs)
        result = rpc.rpc_sync(rref._destination("forward()"), _forward, request)
        self._known = rref
        return result

    def forward_async(self, *args: Any, **kwargs: Any) -> torch.futures.Future[Any]:
        rref = self.module_rref
        return rpc.rpc_async(rref._destination("forward_async()"), _forward, self._request(rref, args, kwargs))

    def remote_parameters(self, recurse: bool = True) -> list[RRef[nn.Parameter]]:
        """An RRef to each of the module's parameters, for a `DistributedOptimizer`."""
        rref = self.module_rref
        return rpc.rpc_sync(rref._destination("remote_parameters()"), _parameter_rrefs, (rref, recurse))

    def get_module_rref(self) -> RRef[nn.Module]:
        return self.module_rref

    def train(self, mode: bool = True) -> Self:
        rpc.rpc_sync(self.module_rref._destination("train()"), _train, (self.module_rref, mode))
        self.training = mode
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}(on={self.on!r}, device={self.device!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _stand_in, (self.on, self.device, _OnlyByRpc(self.module_rref))

    def _place(self, on: str | int, device: str) -> None:
        super().__init__()
        self.on, self.device = on, device
        self.is_device_map_set = bool(require_agent().directory.find(on).request_devices)
        self.is_scriptable = False

    def _request(self, module: RRef[nn.Module] | Id, args: Any, kwargs: Any) -> tuple[Any, ...]:
        return module, self.device, self.is_device_map_set, args, kwargs


def _refusal(name: str) -> Callable[..., NoReturn]:
    cure = "``remote_parameters``" if name == "parameters" else "``get_module_rref``"

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise ValueError(f"Method ``{name}`` not supported for RemoteModule. Please use {cure} instead.")

    return refuse


for _name in _UNSUPPORTED:
    setattr(RemoteModule, _name, _refusal(_name))


class _OnlyByRpc(RRef[nn.Module]):
    """Travels by RPC as the reference that it is made from. Any other pickler is told what is wrong."""

    def __init__(self, rref: RRef[nn.Module]) -> None:
        vars(self).update(vars(rref), original=rref)

    def __del__(self) -> None:
        """The original counts for both."""

    def __reduce__(self) -> NoReturn:
        raise Error(
            "Cannot pickle RemoteModule in python pickler. RemoteModule can only be pickled when using RPC. "
            "To save its weights, save get_module_rref().rpc_sync().state_dict()."
        )


def _parse(remote_device: str) -> tuple[str | int, str]:
    on, device = parse_remote_device(remote_device)
    if on is None:
        raise ValueError(f'remote_device is {remote_device!r}. It must name a worker, as in "worker1/cpu".')
    return on, str(device)


def _stand_in(on: str | int, device: str, module_rref: RRef[nn.Module]) -> RemoteModule:
    module = object.__new__(RemoteModule)
    module._place(on, device)
    module.module_rref = module_rref
    return module


# What runs on the module's owner.

_modules: weakref.WeakValueDictionary[Id, nn.Module] = weakref.WeakValueDictionary()


def _build(module_cls: Callable[..., Any], args: Any, kwargs: Any, device: str) -> nn.Module:
    module = module_cls(*args, **kwargs)
    if not isinstance(module, nn.Module):
        raise ValueError(
            "Expect `module_cls(*args, **kwargs)` returns an instance of <class nn.Module>, "
            f"and it returned a {type(module).__name__}."
        )
    return module.to(device)


def _forward(name: RRef[nn.Module] | Id, device: str, is_device_map_set: bool, args: Any, kwargs: Any) -> Any:
    if isinstance(name, RRef):
        module = _modules[name._id] = name.local_value()
    else:
        module = _modules[name]
    if device == "cpu":
        return module(*args, **kwargs)
    result = module(*_moved(args, device), **_moved(kwargs, device))
    return result if is_device_map_set else _moved(result, "cpu")


def _moved(value: Any, device: str) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), value)


def _parameter_rrefs(rref: RRef[nn.Module], recurse: bool) -> list[RRef[nn.Parameter]]:
    return [RRef(parameter) for parameter in rref.local_value().parameters(recurse)]


def _train(rref: RRef[nn.Module], mode: bool) -> None:
    rref.local_value().train(mode)
