"""Makes this worker's profile, and checks that the workers' profiles fit together."""

import secrets

import torch

from shoal._errors import Error
from shoal.rpc._workers import Profile
from shoal.rpc.options import TensorPipeRpcBackendOptions


def describe(name: str, rank: int, options: TensorPipeRpcBackendOptions) -> Profile:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = [str(device) for device in options.devices]
    if absent := [device for device in devices if device not in present]:
        raise ValueError(f"The option devices names {absent}, and {name} has {len(present)} CUDA devices.")
    maps = {
        worker: {str(source): str(target) for source, target in pairs.items()}
        for worker, pairs in options.device_maps.items()
    }
    return Profile(name, rank, (1 << 62) | secrets.randbits(61), maps, ["cpu", *(devices or present)])


def check_world(profiles: list[Profile]) -> None:
    """Every worker checks all, so that all raise the same error."""
    named: dict[str, Profile] = {}
    for profile in profiles:
        if profile.name in named:
            check_pair(named[profile.name], profile)
        named[profile.name] = profile
    for profile in profiles:
        for name in profile.device_maps:
            if name not in named:
                raise ValueError(f"The device_maps of {profile.name} name {name!r}, which is not a worker.")
            check_device_maps(profile, named[name])


def check_pair(first: Profile, second: Profile) -> None:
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


def check_device_maps(caller: Profile, callee: Profile) -> None:
    for pair in caller.device_maps.get(callee.name, {}).items():
        for device, profile in zip(pair, (caller, callee), strict=True):
            if device not in profile.devices:
                raise ValueError(
                    f"The device_maps of {caller.name} map {pair[0]} to {pair[1]} of {callee.name}, and the "
                    f"devices of {profile.name} are {', '.join(profile.devices)}."
                )
