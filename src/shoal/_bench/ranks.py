"""Runs a function on fresh processes, and measures them together."""

import contextlib
import multiprocessing
import os
import re
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shoal._bench import hosts
from shoal._errors import Error

T = TypeVar("T")


def run_processes(size: int, function: Callable[..., T], *args: Any) -> list[T]:
    """The value of `function(rank, folder, *args)` in each process. They share the folder; torch has one thread."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([function.__module__, "shoal._bench.workloads"])
    with tempfile.TemporaryDirectory(prefix="shoal-bench-") as folder:
        processes, pipes = [], {}
        try:
            for rank in range(size):
                ours, theirs = context.Pipe(duplex=False)
                processes.append(context.Process(target=_main, args=(theirs, function, (rank, folder, *args))))
                processes[-1].start()
                theirs.close()
                pipes[ours] = rank
            results = _collect(pipes)
            for process in processes:
                process.join(10)
            return results
        finally:
            for process in processes:
                process.kill()
                process.join()


def run_ranks(
    size: int,
    function: Callable[..., T],
    *args: Any,
    backend: str = "shoal",
    env: Mapping[str, str] | None = None,
    namespaces: Sequence[str] = (),
) -> list[T]:
    """The value of `function(*args)` on each rank of a default group."""
    return run_processes(size, _as_rank, size, backend, dict(env or {}), namespaces, partial(function, *args))


def prepare_process() -> None:
    torch.set_num_threads(1)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")


@contextlib.contextmanager
def default_group(rank: int, size: int, folder: str, backend: str = "shoal") -> Iterator[None]:
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=size)
    yield
    dist.barrier()
    dist.destroy_process_group()


def largest(value: float) -> float:
    """Over the ranks."""
    tensor = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def peak_growth_mib(work: Callable[[], object]) -> float:
    """How far memory peaks above where it was, on the rank where it does most."""

    def kib(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    Path("/proc/self/clear_refs").write_text("5")  # restarts the kernel's record of the peak
    before = kib("VmRSS")
    work()
    return largest(kib("VmHWM") - before) / 1024


def _collect(pipes: dict[Any, int]) -> list[Any]:
    results = {}
    while pipes:
        pipe: Any = wait(list(pipes))[0]
        rank = pipes.pop(pipe)
        try:
            failure, results[rank] = pipe.recv()
        except EOFError:
            failure = "it was killed or crashed"
        if failure:
            raise Error(f"rank {rank} failed: {failure}")
    return [results[rank] for rank in sorted(results)]


def _main(pipe: Connection, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    prepare_process()
    try:
        pipe.send((None, function(*args)))
    except KeyboardInterrupt:
        pass  # the parent has it too
    except Exception:
        pipe.send((traceback.format_exc(), None))


def _as_rank(
    rank: int, folder: str, size: int, backend: str, env: dict, namespaces: Sequence[str], call: Callable[[], T]
) -> T:
    os.environ.update(env)
    if namespaces:
        hosts.enter(namespaces[rank])
    with default_group(rank, size, folder, backend):
        return call()
