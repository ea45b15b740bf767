"""Runs a function on fresh ranks."""

import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from shoal._bench import hosts
from shoal._errors import Error

T = TypeVar("T")


def run_ranks(
    size: int,
    function: Callable[..., T],
    *args: Any,
    env: Mapping[str, str] | None = None,
    namespaces: Sequence[str] | None = None,
) -> list[T]:
    """The value of `function(*args)` on each rank. The default group is shoal's, and torch has one thread."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp"])
    with tempfile.TemporaryDirectory(prefix="shoal-bench-") as folder:
        processes, pipes = [], {}
        try:
            for rank in range(size):
                ours, theirs = context.Pipe(duplex=False)
                setup = (
                    f"file://{folder}/store",
                    rank,
                    size,
                    dict(env or {}),
                    namespaces and namespaces[rank],
                )
                processes.append(context.Process(target=_main, args=(theirs, *setup, function, args)))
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


def _main(
    pipe: Connection,
    url: str,
    rank: int,
    size: int,
    env: dict[str, str],
    namespace: str | None,
    function: Callable[..., Any],
    args: tuple[Any, ...],
) -> None:
    import torch
    import torch.distributed as dist

    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", **env})
    try:
        if namespace:
            hosts.enter(namespace)
        torch.set_num_threads(1)
        dist.init_process_group("shoal", init_method=url, rank=rank, world_size=size)
        result = function(*args)
        dist.barrier()
        dist.destroy_process_group()
        pipe.send((None, result))
    except KeyboardInterrupt:
        pass  # the parent has it too
    except Exception:
        pipe.send((traceback.format_exc(), None))
