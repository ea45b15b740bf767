"""The variables that a rank starts with: torchrun's, and defaults that the user's own settings override."""

import os
from pathlib import Path

from shoal import _host, _settings
from shoal._launch.spec import Assignment, Spec
from shoal._net import addresses


def job_variables(spec: Spec, place: Assignment) -> dict[str, str]:
    """What all the ranks of this host share."""
    threads = max(1, _host.real_cores() // spec.ranks)
    if spec.binding:
        threads = min(threads, spec.binding.threads)
    defaults = {"OMP_NUM_THREADS": threads, "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1}
    if spec.min_ranks:  # or torch would end a rank at NCCL's first error, before it can regroup
        defaults["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = 0
    variables = {
        "WORLD_SIZE": place.world_size,
        "LOCAL_WORLD_SIZE": spec.ranks,
        "GROUP_RANK": place.host_index,
        "GROUP_WORLD_SIZE": place.hosts,
        "ROLE_NAME": spec.role,
        "ROLE_WORLD_SIZE": place.world_size - place.other_roles[1],
        "MASTER_ADDR": place.address,
        "MASTER_PORT": place.port,
        "TORCHELASTIC_RESTART_COUNT": place.restarts,
        "TORCHELASTIC_MAX_RESTARTS": spec.max_restarts,
        "TORCHELASTIC_RUN_ID": spec.run_id,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(number.name for number in spec.stop_signals),
    }
    variables["SHOAL_WATCH"] = _settings.watch(default="warn")
    if spec.min_ranks and not spec.one_host:
        variables["SHOAL_RUN_HUB"] = spec.address
    if spec.interface:
        variables["SHOAL_INTERFACE"] = spec.interface
    if spec.one_host and not _settings.secret():
        variables["SHOAL_SECRET"] = os.urandom(32).hex()
    if spec.one_host:
        variables["SHOAL_RUN_PORT"] = place.port
    merged = {**defaults, **_interfaces(spec, place), **os.environ, **variables}
    return {name: str(value) for name, value in merged.items()}


def rank_variables(spec: Spec, place: Assignment, local_rank: int, folder: Path) -> dict[str, str]:
    rank = place.first_rank + local_rank
    variables = {
        "RANK": str(rank),
        "ROLE_RANK": str(rank - place.other_roles[0]),
        "TORCHELASTIC_ERROR_FILE": str(folder / "error.json"),
    }
    if spec.gpus:
        return variables | {"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": spec.gpus[local_rank]}
    return variables | {"LOCAL_RANK": str(local_rank)}


def _interfaces(spec: Spec, place: Assignment) -> dict[str, str]:
    """Left to themselves, gloo and torch's RPC listen wherever the host's name resolves to."""
    if spec.one_host and addresses.is_loopback(place.address):
        return dict.fromkeys(("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
    name = addresses.interface_name(_settings.interface() or spec.interface or place.own_address)
    return dict.fromkeys(("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"), name) if name else {}
