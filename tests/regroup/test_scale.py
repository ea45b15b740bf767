"""An agreement links every pair of ranks. `pytest -m long` prints what that costs."""

import json
import multiprocessing
import os
import subprocess
import sys
import time

import psutil
import pytest

import shoal
from shoal._store.server import Server
from tests.regroup.bare import Member
from tests.support.programs import ROOT


def survive(url, rank, size, results):
    member, own = Member(url, rank, size), psutil.Process()
    member.any(False)
    descriptors, memory, cpu_s = own.num_fds(), own.memory_full_info().pss, time.process_time()
    member.any(False)
    if rank == 0:
        results.put({"killed_at": time.monotonic()})
        os.kill(os.getpid(), 9)
    with pytest.raises(shoal.PeerLost):
        member.any(False)
    member.regroup()
    member.any(False)
    result = {"done_at": time.monotonic(), "cpu_s": time.process_time() - cpu_s}
    member.any(False)
    result |= {"descriptors": own.num_fds() - descriptors, "memory": own.memory_full_info().pss - memory}
    member.any(False)
    results.put(result | {"places": (rank, member.group.rank, member.group.size)})


def measure(size):
    """In a process of its own, whose forks have no torch."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    with Server() as server:
        url = f"shoal://127.0.0.1:{server.port}"
        for rank in range(size):
            context.Process(target=survive, args=(url, rank, size, results)).start()
        print(json.dumps([results.get() for _ in range(size)]))
    assert "torch" not in sys.modules


@pytest.mark.timeout(900)
@pytest.mark.parametrize("size", [4, *(pytest.param(size, marks=pytest.mark.long) for size in (32, 64, 128))])
@pytest.mark.parametrize("transport", ["auto", pytest.param("tcp", marks=pytest.mark.long)])
def test_many_ranks_go_on_without_rank_0(size, transport, capsys):
    code = f"from tests.regroup.test_scale import measure; measure({size})"
    env = os.environ | {"SHOAL_TRANSPORT": transport}
    output = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=env, stdout=subprocess.PIPE, check=True).stdout
    killed, *results = json.loads(output)
    assert sorted(result["places"] for result in results) == [[rank, rank - 1, size - 1] for rank in range(1, size)]
    mean = {key: sum(result[key] for result in results) / len(results) for key in ("cpu_s", "descriptors", "memory")}
    seconds = max(result["done_at"] for result in results) - killed["killed_at"]
    if size > 4:
        with capsys.disabled():
            print(
                f"\n{size} ranks, {transport}: {seconds:.2f} s; for each rank {mean['cpu_s']:.3f} s of CPU, "
                f"{mean['descriptors']:.0f} more descriptors, {mean['memory'] / 2**20:.1f} MiB more memory"
            )
