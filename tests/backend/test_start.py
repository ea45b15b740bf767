"""The ways to start a job, and shoal beside other backends."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import shoal
from tests.support.ranks import free_port, run_ranks

SCRIPT = """
import os, sys
import torch, torch.distributed as dist

def main(rank, url):
    dist.init_process_group("shoal", init_method=url, rank=rank, world_size=2)
    dist.all_reduce(x := torch.tensor([rank + 1]))
    os.write(1, f"sum {x.item()}\\n".encode())
    if rank == 0:
        dist.isend(torch.ones(1 << 20), 1)
    else:
        dist.recv(x := torch.zeros(1 << 20), 0)
        assert x.all()

if __name__ == "__main__":
    if "RANK" in os.environ:
        main(int(os.environ["RANK"]), None)
    else:
        torch.multiprocessing.spawn(main, (sys.argv[1],), 2)
"""


def python(*words, **env):
    done = subprocess.run([sys.executable, *map(str, words)], env={**os.environ, **env}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def total(group=None):
    dist.all_reduce(x := torch.tensor([dist.get_rank() + 1]), group=group)
    return x.item()


@pytest.mark.parametrize("launcher", ["torchrun", "spawn"])
def test_a_script_that_never_imports_shoal_runs_under_torchs_launchers(launcher, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    assert python(*(torchrun if launcher == "torchrun" else []), script, f"file://{tmp_path}/store") == "sum 3\n" * 2


@pytest.mark.parametrize("imports", ["shoal, torch", "torch, shoal"])
def test_importing_shoal_is_enough_where_torch_loads_no_plugins(imports):
    code = f"""import {imports}, torch.distributed as dist
dist.init_process_group("shoal", store=dist.HashStore(), rank=0, world_size=1)
print(dist.get_backend())"""
    assert python("-c", code, TORCH_DEVICE_BACKEND_AUTOLOAD="0") == "shoal\n"


@pytest.mark.parametrize(
    "way", ["env://", "tcp://", "file://", "TCPStore", "FileStore", "PrefixStore", "shoal.TCPStore"]
)
def test_a_job_starts_with_any_init_method_or_store(way, tmp_path):
    port, path = free_port(), str(tmp_path / "store")

    def run(rank):
        urls = {"env://": "env://", "tcp://": f"tcp://127.0.0.1:{port}", "file://": f"file://{path}"}
        stores = {
            "TCPStore": lambda: dist.TCPStore("127.0.0.1", port, 3, rank == 0),
            "FileStore": lambda: dist.FileStore(path, 3),
            "PrefixStore": lambda: dist.PrefixStore("job", dist.FileStore(path, 3)),
            "shoal.TCPStore": lambda: shoal.TCPStore("127.0.0.1", port, 3, rank == 0),
        }
        meeting = {"init_method": urls[way]} if way in urls else {"store": stores[way]()}
        dist.init_process_group("shoal", rank=rank, world_size=3, **meeting)
        return total(), total(dist.new_group())

    assert run_ranks(3, run, env={"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}) == [(6, 6)] * 3


@pytest.mark.parametrize(("default", "other"), [("gloo", "shoal"), ("shoal", "gloo"), ("cpu:shoal", None)])
def test_a_group_stands_beside_a_default_group_of_another_backend(default, other):
    def run(rank):
        everyone, some = dist.new_group(backend=other), dist.new_group([1, 2], backend=other)
        sums = [total(), total(everyone), total(some) if rank else 5]
        dist.destroy_process_group(everyone)
        sums += [total(some) if rank else 5, total(dist.new_group(backend=other))]
        dist.barrier()
        dist.destroy_process_group()
        return sums

    assert run_ranks(3, run, backend=default, env={"GLOO_SOCKET_IFNAME": "lo"}) == [[6, 6, 5, 5, 6]] * 3


@pytest.mark.parametrize("text", ["cpu:shoal,cuda:gloo", "cpu:gloo,cuda:shoal"])
def test_a_backend_string_that_mixes_shoal_with_another_needs_torch_2_14(text):
    def run(rank):
        alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        if torch.__version__ >= "2.14":
            dist.init_process_group(text, **alone)
        else:
            with pytest.raises(ValueError, match=r'needs torch 2.14.*new_group\(backend="shoal"\)'):
                dist.init_process_group(text, **alone)
            dist.init_process_group("shoal", **alone)
        return total()

    assert run_ranks(1, run, env={"GLOO_SOCKET_IFNAME": "lo"}) == [1]


def test_a_program_that_does_not_ask_for_shoal_is_unchanged_by_its_presence():
    code = """import torch.distributed as dist
for backend in "cpu:gloo", "gloo", None:
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    group = dist.group.WORLD
    print(type(group), group.name(), group._has_hooks(), dist.get_backend_config())
    dist.destroy_process_group()
print(dist.Backend.default_device_backend_map, "shoal" in dist.Backend.backend_list)"""
    without = python("-c", code, GLOO_SOCKET_IFNAME="lo", TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert without.endswith("} False\n")
    assert python("-c", code, GLOO_SOCKET_IFNAME="lo") == without.removesuffix("False\n") + "True\n"
