"""What a worker tells the others when it joins, and the checks that all workers' configs fit together."""

import secrets

import msgspec
import torch

from shoal._errors import Error
from shoal.rpc.options import TensorPipeRpcBackendOptions


class WorkerConfig(msgspec.Struct, frozen=True):
    name: str
    rank: int
    port: int  # the first of its ports; random, so that nothing meant for an earlier agent reaches it
    device_maps: dict[str, dict[str, str]]
    devices: list[str]  # those that device maps may name


def own_config(name: str, rank: int, options: TensorPipeRpcBackendOptions) -> WorkerConfig:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = [str(device) for device in options.devices]
    if absent := [device for device in devices if device not in present]:
        raise ValueError(f"The option devices names {absent}, and {name} has {len(present)} CUDA devices.")
    maps = {
        worker: {str(source): str(target) for source, target in pairs.items()}
        for worker, pairs in options.device_maps.items()
    }
    return WorkerConfig(name, rank, (1 << 62) | secrets.randbits(61), maps, ["cpu", *(devices or present)])


def check_world(configs: list[WorkerConfig]) -> None:
    """Every worker checks all, so that all raise the same error."""
    named: dict[str, WorkerConfig] = {}
    for config in configs:
        if config.name in named:
            check_pair(named[config.name], config)
        named[config.name] = config
    for config in configs:
        for name in config.device_maps:
            if name not in named:
                raise ValueError(f"The device_maps of {config.name} name {name!r}, which is not a worker.")
            check_device_maps(config, named[name])


def check_pair(first: WorkerConfig, second: WorkerConfig) -> None:
    if first.name == second.name:
        raise Error(
            f'The worker name "{first.name}" is not unique: ranks {first.rank} and {second.rank} both have '
            "it. Give each worker its own."
        )
    if first.rank == second.rank:
        raise Error(
            f'Rank {first.rank} is not unique: "{first.name}" and "{second.name}" both have it. Give each '
            "worker its own."
        )
    check_device_maps(first, second)
    check_device_maps(second, first)


def check_device_maps(caller: WorkerConfig, callee: WorkerConfig) -> None:
    for pair in caller.device_maps.get(callee.name, {}).items():
        for device, config in zip(pair, (caller, callee), strict=True):
            if device not in config.devices:
                raise ValueError(
                    f"The device_maps of {caller.name} map {pair[0]} to {pair[1]} of {callee.name}, and the "
                    f"devices of {config.name} are {', '.join(config.devices)}."
                )
