"""Calls between two workers: shoal's RPC beside torch's, and beside Ray's actors where Ray is installed."""

import functools
import importlib
import importlib.util
import logging
import os
import site
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from shoal._bench import Options, Row
from shoal._bench.ranks import run_processes
from shoal._bench.timing import TimedCall, measure

_BURST = 500
_EMPTY, _SMALL, _LARGE = "rpc_sync, empty", "rpc_sync, echo 1 KiB", "rpc_sync, echo 16 MiB"
_ASYNC, _REMOTE = f"rpc_async, burst of {_BURST}", "remote().to_here()"

# For each case: what to time, and the result that it must give.
Cases = dict[str, tuple[Callable[[], Any], Any]]


def run(options: Options) -> Iterator[Row]:
    names = [name for name in (_EMPTY, _SMALL, _LARGE, _ASYNC, _REMOTE) if options.only in name]
    if not names:
        return
    ours = run_processes(2, _rpc_worker, "shoal.rpc", names, options)[0]
    peers = {"torch": run_processes(2, _rpc_worker, "torch.distributed.rpc", names, options)[0]}
    if importlib.util.find_spec("ray") and not options.quick:
        peers["Ray"] = run_processes(1, _ray_driver, names, options)[0]
    for name in names:
        yield Row(name, ours[name], {peer: times[name] for peer, times in peers.items()})


def _nothing() -> None:
    pass


def _echo(value: Any) -> Any:
    return value


def _tensors() -> tuple[torch.Tensor, torch.Tensor]:
    return torch.rand(256), torch.rand(4 << 20)


def _rpc_worker(rank: int, folder: str, module: str, names: list[str], options: Options) -> dict[str, float]:
    warnings.filterwarnings("ignore", "You are using a Backend")  # torch's RPC warns of its own start-up
    rpc = importlib.import_module(module)
    settings = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/store")
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=settings)
    times = {}
    if rank == 0:
        small, large = _tensors()

        def burst() -> list[int]:
            return torch.futures.wait_all([rpc.rpc_async("worker1", _echo, (i,)) for i in range(_BURST)])

        cases: Cases = {
            _EMPTY: (lambda: rpc.rpc_sync("worker1", _nothing), None),
            _SMALL: (lambda: rpc.rpc_sync("worker1", _echo, (small,)), small),
            _LARGE: (lambda: rpc.rpc_sync("worker1", _echo, (large,)), large),
            _ASYNC: (burst, list(range(_BURST))),
            _REMOTE: (lambda: rpc.remote("worker1", _echo, (7,)).to_here(), 7),
        }
        times = {name: _seconds(*cases[name], options) for name in names}
    rpc.shutdown()
    return times


def _ray_driver(rank: int, folder: str, names: list[str], options: Options) -> dict[str, float]:
    os.environ.update(keep_ray_on_this_host(folder))
    ray = importlib.import_module("ray")  # only now: it reads those variables
    ray.init(
        address="local",
        num_cpus=1,
        include_dashboard=False,
        logging_level=logging.ERROR,
        object_store_memory=512 << 20,
    )

    class Actor:
        def nothing(self) -> None:
            pass

        def echo(self, value: Any) -> Any:
            return value

    try:
        actor, (small, large) = ray.remote(Actor).remote(), _tensors()

        def call(value: Any) -> Any:
            return ray.get(actor.echo.remote(value))

        cases: Cases = {
            _EMPTY: (lambda: ray.get(actor.nothing.remote()), None),
            _SMALL: (functools.partial(call, small), small),
            _LARGE: (functools.partial(call, large), large),
            _ASYNC: (lambda: ray.get([actor.echo.remote(i) for i in range(_BURST)]), list(range(_BURST))),
            _REMOTE: (functools.partial(call, 7), 7),  # every call of Ray's makes a reference
        }
        return {name: _seconds(*cases[name], options) for name in names}
    finally:
        ray.shutdown()


def keep_ray_on_this_host(folder: str) -> dict[str, str]:
    """Variables for Ray. Even with statistics off, it asks the clouds' metadata services unless it finds this file."""
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "PYTHONUSERBASE": site.getuserbase(),
        "HOME": folder,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes it use loopback
    }


def _seconds(call: Callable[[], Any], expected: Any, options: Options) -> float:
    """Of one call. An expected tensor is also the call's argument."""
    is_tensor = isinstance(expected, torch.Tensor)
    rewrite = functools.partial(expected.add_, 1) if is_tensor else _nothing
    seconds = measure({"call": TimedCall(call, rewrite)}, float, options)["call"]
    result = call()
    if not (torch.equal(result, expected) if is_tensor else result == expected):
        raise AssertionError(f"a call gave {result!r}, and should give {expected!r}")
    return seconds
