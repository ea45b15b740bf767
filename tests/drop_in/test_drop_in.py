"""Programs that are written for torch, with and without drop-in."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.distributed as dist

import shoal
from shoal._backend.process_group import ShoalGroup
from tests.rpc.test_manual import launched, run_script
from tests.rpc.workers import meeting_point
from tests.support.docs import examples
from tests.support.ranks import free_port, run_ranks

LINE = "shoal: drop-in is on"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}

# It never names shoal, and trains through every name that drop-in replaces.
PROGRAM = """
import os
import torch
import torch.distributed as dist
import torch.distributed.autograd as dist_autograd
import torch.multiprocessing as mp
from torch.distributed import rpc
from torch.distributed.nn import RemoteModule
from torch.distributed.optim import DistributedOptimizer
from torch.distributed.rpc import RRef

def work(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=2)
    remote = RemoteModule(f"w{1 - rank}/cpu", torch.nn.Linear, (2, 2))
    dense = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    parameters = remote.remote_parameters() + [RRef(p) for p in dense.parameters()]
    optimizer = DistributedOptimizer(torch.optim.SGD, parameters, lr=1)
    before = dense.module.bias.item()
    with dist_autograd.context() as context_id:
        dist_autograd.backward(context_id, [dense(remote(torch.ones(2))).sum() * (rank + 1)])
        optimizer.step(context_id)
    things = dist.group.WORLD, parameters[0], remote, optimizer, dist_autograd.context()
    homes = {type(thing).__module__.split(".")[0] for thing in things}
    os.write(1, f"{homes} moved {before - dense.module.bias.item():.2f}\\n".encode())
    rpc.shutdown()
    dist.destroy_process_group()

if __name__ == "__main__":
    FIRST
    if "RANK" in os.environ:
        work(int(os.environ["RANK"]))
    else:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="PORT_NUMBER")
        mp.start_processes(work, nprocs=2, start_method="METHOD")
"""


def python(*words, **variables):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, env=environment)


@pytest.mark.parametrize(
    ("launcher", "first", "method"),
    [
        ("-m shoal run --drop-in", "", "spawn"),
        ("-m shoal run --drop-in -n 2", "", ""),
        ("", "import shoal; shoal.drop_in(); shoal.drop_in()", "fork"),
    ],
    ids=["its own ranks", "launched", "a call below the imports"],
)
def test_an_unchanged_program_runs_on_shoal_and_one_line_says_so(launcher, first, method, tmp_path):
    text = PROGRAM.replace("FIRST", first).replace("METHOD", method).replace("PORT_NUMBER", str(free_port()))
    (script := tmp_path / "train.py").write_text(text)
    done = python(*launcher.split(), script)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("{'shoal'} moved 1.50") == 2
    assert done.stderr.count(LINE) == 1


def test_the_variable_turns_it_on_and_says_so_even_if_shoal_is_what_imports_torch():
    code = """
        from shoal.optim import DistributedOptimizer
        import torch.distributed.optim
        assert torch.distributed.optim.DistributedOptimizer is DistributedOptimizer
    """
    done = python("-c", textwrap.dedent(code), SHOAL_DROP_IN="1")
    assert done.returncode == 0 and done.stderr.startswith(LINE) and done.stderr.count("\n") == 1


def test_the_launcher_says_once_that_the_variable_has_turned_it_on_or_cannot(launchers):
    source = "import torch.distributed.rpc as rpc; print(rpc.__name__)"
    job = launchers.run("-n 2", source, env={"SHOAL_DROP_IN": "yes"}).succeeded()
    assert job.out.count("shoal.rpc") == 2 and job.err.startswith(LINE) and job.err.count("\n") == 1
    job = launchers.run("", "", env={"SHOAL_DROP_IN": "1", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}).succeeded()
    assert job.err.startswith("shoal: SHOAL_DROP_IN has no effect unless") and LINE not in job.err


def test_the_launcher_refuses_when_torch_would_not_load_shoal():
    done = python("-m", "shoal", "run", "--drop-in", "-m", "this", TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert done.returncode == 1 and "call shoal.drop_in() in the script" in done.stderr


@pytest.mark.parametrize("backend", ["gloo", "GLOO", "cpu:gloo", None])
def test_every_spelling_of_the_cpu_backend_is_shoal_and_keeps_its_name(backend):
    def main(rank, dropped_in):
        if dropped_in:
            shoal.drop_in()
        dist.init_process_group(backend, init_method=f"{url}{dropped_in}", rank=rank, world_size=2)
        groups = dist.group.WORLD, dist.new_group(), dist.new_group(backend="gloo")
        assert (dist.new_group([0]) == dist.GroupMember.NON_GROUP_MEMBER) == (rank == 1)
        assert [isinstance(group, ShoalGroup) for group in groups] == [dropped_in] * 3
        total = torch.tensor(rank + 1)
        for group in groups:
            dist.all_reduce(total, group=group)
        dist.monitored_barrier(groups[2])
        names = [(dist.get_backend(group), dist.get_backend_config(group)) for group in groups]
        dist.destroy_process_group()
        return total.item(), names

    with meeting_point() as url:
        ours, theirs = (run_ranks(2, lambda r, on=on: main(r, on), env=LOOPBACK) for on in (True, False))
    assert ours == theirs and ours[0][0] == 12


def test_nothing_is_replaced_without_it():
    def main(_):
        from shoal import autograd, nn, optim, rpc  # noqa: F401, I001
        from torch.distributed.nn import RemoteModule
        from torch.distributed.optim import DistributedOptimizer
        import torch.distributed.autograd as theirs

        things = RemoteModule, DistributedOptimizer, theirs.context, torch.distributed.rpc.rpc_sync
        return {thing.__module__.split(".")[0] for thing in things}, os.environ.get("SHOAL_DROP_IN")

    assert run_ranks(1, main) == [({"torch"}, None)]


def test_it_refuses_to_come_after_gloo_has_started():
    def main(_):
        with pytest.raises(shoal.Error, match="before init_process_group"):
            shoal.drop_in()

    run_ranks(1, main, backend="gloo", env=LOOPBACK)


@pytest.mark.parametrize("example", examples("docs/migrating.md"), ids=["drop-in", "imports"])
def test_the_guides_examples_run(example, tmp_path):
    (script := tmp_path / "example.py").write_text(example)
    run_ranks(2, lambda _: run_script(script), env=launched(2))


def test_torchs_c_module_answers_for_shoals_rpc():
    def main(_):
        native = torch._C._distributed_rpc
        library = sys.modules["library"] = type(sys)("library")  # imported above the call, as PyG may be
        exec("from torch._C._distributed_rpc import _is_current_rpc_agent_set as is_up", vars(library))
        shoal.drop_in()
        rpc = torch.distributed.rpc
        seen = [(library.is_up(), native._is_current_rpc_agent_set())]
        options = rpc.TensorPipeRpcBackendOptions(init_method=url, rpc_timeout=7)
        rpc.init_rpc("solo", rank=0, world_size=1, rpc_backend_options=options)
        seen.append((library.is_up(), native._is_current_rpc_agent_set()))
        agent = native._get_current_rpc_agent()
        (me,) = agent.get_worker_infos()
        assert isinstance(agent, native.TensorPipeAgent) and isinstance(agent.store, dist.Store)
        assert isinstance(me, native.WorkerInfo) and isinstance(rpc.RRef(1), native.PyRRef)
        assert native.get_rpc_timeout() == agent._get_backend_options().rpc_timeout == 7
        assert agent._get_device_map(me) == {} and agent.get_metrics()["agent.thread_pool_size"] == "16"
        rpc.shutdown()
        return [*seen, (library.is_up(), native._is_current_rpc_agent_set())]

    with meeting_point() as url:
        assert run_ranks(1, main) == [[(False, False), (True, True), (False, False)]]
