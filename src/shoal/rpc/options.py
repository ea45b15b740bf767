"""The options of `init_rpc`. Each is checked when it is given and when it is assigned."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shoal.rpc import constants

__all__ = ["RpcBackendOptions", "TensorPipeRpcBackendOptions"]

Device = int | str | torch.device


class RpcBackendOptions:
    """`rpc_timeout`: seconds that a call may take, or 0 for no limit. `init_method`: where workers meet."""

    rpc_timeout: float
    init_method: str

    def __init__(
        self,
        rpc_timeout: float = constants.DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = constants.DEFAULT_INIT_METHOD,
    ) -> None:
        self._assign(rpc_timeout=rpc_timeout, init_method=init_method)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _CHECKS[name](name, value) if name in _CHECKS else value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"

    def _assign(self, **options: Any) -> None:
        try:
            for name, value in options.items():
                setattr(self, name, value)
        except TypeError as error:
            raise TypeError(f"incompatible constructor arguments: {error}") from None


class TensorPipeRpcBackendOptions(RpcBackendOptions):
    """Adds `num_worker_threads`, the calls that a worker runs at once, and where CUDA tensors go.

    `_transports` and `_channels` are accepted and have no effect.
    """

    num_worker_threads: int
    device_maps: dict[str, dict[torch.device, torch.device]]
    devices: list[torch.device]

    def __init__(
        self,
        *,
        num_worker_threads: int = constants.DEFAULT_NUM_WORKER_THREADS,
        rpc_timeout: float = constants.DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = constants.DEFAULT_INIT_METHOD,
        device_maps: Mapping[str, Mapping[Any, Any]] | None = None,
        devices: Sequence[Device] | None = None,
        _transports: Sequence[str] | None = None,
        _channels: Sequence[str] | None = None,
    ) -> None:
        super().__init__(rpc_timeout, init_method)
        self._assign(
            num_worker_threads=num_worker_threads,
            device_maps=device_maps,
            devices=devices,
            _transports=_transports,
            _channels=_channels,
        )

    def set_device_map(self, to: str, device_map: Mapping[Any, Any]) -> None:
        """Adds to the map from this worker's devices to those of the worker `to`. Replies use its reverse."""
        added = _device_maps("device_maps", {to: device_map})[to]
        known = self.device_maps.get(to, {})
        for source, target in added.items():
            if known.get(source, target) != target:
                raise ValueError(
                    f"`set_device_map` only supports 1-to-1 mapping, and {source} already maps to "
                    f"{known[source]} on {to}, so it cannot map to {target}."
                )
        self.device_maps = {**self.device_maps, to: known | added}

    def set_devices(self, devices: Sequence[Device]) -> None:
        """Sets the CUDA devices of this worker that device maps may name."""
        self._assign(devices=devices)


def _require(name: str, value: Any, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind) or isinstance(value, bool):
        raise TypeError(f"{name} must be {wanted}, not {value!r}.")


def _seconds(name: str, value: Any) -> float:
    _require(name, value, numbers.Real, "a number of seconds")
    if not value >= 0:
        raise ValueError(f"{name} must be a positive number of seconds, or 0 for no limit, not {value!r}.")
    return float(value)


def _url(name: str, value: Any) -> str:
    wanted = 'a URL such as "env://", "tcp://host:port" or "file:///path"'
    _require(name, value, str, wanted)
    if "://" not in value:
        raise ValueError(f"{name} must be {wanted}, not {value!r}.")
    return value


def _count(name: str, value: Any) -> int:
    _require(name, value, numbers.Integral, "an integer")
    if value < 1:
        raise ValueError(f"{name} must be 1 or more, not {value}.")
    return int(value)


def _device(name: str, value: Any) -> torch.device:
    _require(f"each device in {name}", value, Device, "an index, a string or a torch.device")
    try:
        device = torch.device("cuda", value) if isinstance(value, int) else torch.device(value)
    except RuntimeError as error:
        raise ValueError(f"{name} has {value!r}, which is not a device: {error}") from None
    return torch.device("cuda", 0) if device == torch.device("cuda") else device


def _devices(name: str, value: Any) -> list[torch.device]:
    _require(name, value, list | tuple | None, "a list of CUDA devices")
    devices = [_device(name, device) for device in value or ()]
    if any(device.type != "cuda" for device in devices) or len(set(devices)) < len(devices):
        raise ValueError(f"{name} must list CUDA devices, each once, not {value!r}.")
    return devices


def _device_maps(name: str, value: Any) -> dict[str, dict[torch.device, torch.device]]:
    _require(name, value, Mapping | None, "a dict from a worker's name to a dict of devices")
    maps = {}
    for worker, pairs in (value or {}).items():
        _require(f"each key of {name}", worker, str, "a worker's name")
        _require(f"{name}[{worker!r}]", pairs, Mapping, "a dict from device to device")
        maps[worker] = {_device(name, source): _device(name, target) for source, target in pairs.items()}
        if len(set(maps[worker].values())) < len(pairs):
            raise ValueError(f"{name} only supports 1-to-1 mapping, and the map for {worker} is {pairs!r}.")
    return maps


def _names(name: str, value: Any) -> list[str] | None:
    _require(name, value, list | tuple | None, "a list of names")
    for item in value or ():
        _require(f"each item of {name}", item, str, "a name")
    return value


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "rpc_timeout": _seconds,
    "init_method": _url,
    "num_worker_threads": _count,
    "device_maps": _device_maps,
    "devices": _devices,
    "_transports": _names,
    "_channels": _names,
}
