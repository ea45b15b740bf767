"""shoal's TCPStore beside torch's. Each server is in another process, as it is for all ranks but one."""

import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from shoal._bench import Options, Row
from shoal._bench.store_crowd import pass_barrier
from shoal._store.client import Client
from shoal._store.torch_store import TCPStore, TorchStore

_PEER = "TCPStore"
_SERVE = """
import sys
from {module} import {name}
server = {name}("localhost", 0{more})
print(server.port, flush=True)
sys.stdin.read()
"""
_KEYS = [f"rank/{index}/address" for index in range(1000)]
_SMALL, _LARGE = b"10.0.0.1:29500", bytes(range(256)) * 4096


class _Case(NamedTuple):
    name: str
    call: Callable[[Any], object]
    result: object  # None for a count of the calls
    repeats: int


_CASES = [
    _Case("small get", lambda store: store.get("small"), _SMALL, 200),
    _Case("add", lambda store: store.add("count", 1), None, 200),
    _Case("1 MiB get", lambda store: store.get("large"), _LARGE, 20),
    _Case("multi_get of 1,000 keys", lambda store: store.multi_get(_KEYS), [_SMALL] * len(_KEYS), 5),
]


def run(options: Options) -> Iterator[Row]:
    with (
        _server("shoal._store.server", "Server") as port,
        _server("torch.distributed", "TCPStore", ", is_master=True") as torchs_port,
        TCPStore("localhost", port) as local,
        TorchStore(Client("localhost", port, tcp_only=True)) as remote,  # as a client on another host connects
    ):
        torchs: Any = dist.TCPStore("localhost", torchs_port)
        for store in (local, torchs):
            store.multi_set(["small", "large", *_KEYS], [_SMALL, _LARGE] + [_SMALL] * len(_KEYS))
        for case in _CASES:
            for name, ours in [(case.name, local), (f"{case.name}, over TCP", remote)]:
                if options.only in name:
                    seconds, peers = _medians(case, [ours, torchs], 2 if options.quick else 15)
                    yield Row(name, seconds, {_PEER: peers})
        clients = 100 if options.quick else 10_000
        if options.only in (name := f"{clients:,} clients connect and pass a barrier"):
            started = time.perf_counter()
            pass_barrier(port, clients)
            yield Row(name, time.perf_counter() - started, {}, note="once, with the start of their processes")


def _medians(case: _Case, stores: list[Any], rounds: int) -> list[float]:
    """The stores take turns, so that a change in the host's load falls on both.

    `timing.measure` times batches. This times each call, so that every result can be checked off the clock.
    """
    samples: list[list[float]] = [[] for _ in stores]
    for _ in range(rounds):
        for store, times in zip(stores, samples, strict=True):
            first: Any = case.call(store)
            for done in range(1, case.repeats + 1):
                started = time.perf_counter()
                result = case.call(store)
                times.append(time.perf_counter() - started)
                if result != (first + done if case.result is None else case.result):
                    raise RuntimeError(f"{case.name} gave a wrong result on {store}.")
    return [statistics.median(times) for times in samples]


@contextlib.contextmanager
def _server(module: str, name: str, more: str = "") -> Iterator[int]:
    script = _SERVE.format(module=module, name=name, more=more)
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            yield int(process.stdout.readline())
        finally:
            process.kill()
