"""init_method="shoal://..." and "etcd://...", under each launcher."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import shoal
from shoal._bench.rpc import keep_ray_on_this_host
from shoal._store import placement
from tests.support.hosts import network
from tests.support.programs import program
from tests.support.ranks import Job, free_port, run_ranks

BACKENDS = ["gloo", "shoal"]

# With no `import shoal`: the schemes come with torch.
SCRIPT = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group(sys.argv[1], init_method=os.path.expandvars(sys.argv[2]))
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
os.write(1, f"result {dist.get_rank()} {dist.get_world_size()} {total.item()}\\n".encode())
dist.destroy_process_group()
"""


def reduce(init_method, backend="gloo", **options):
    dist.init_process_group(backend, init_method=init_method, **options)
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    result = dist.get_rank(), dist.get_world_size(), total.item()
    dist.destroy_process_group()
    return result


def meet(init_method, rank, size, seconds=30):
    return next(dist.rendezvous(init_method, rank, size, timeout=timedelta(seconds=seconds)))[0]


def results_of(command, tmp_path, *arguments):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    run = subprocess.run([*command, script, *arguments], capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
    return sorted(line.partition("result ")[2] for line in run.stdout.splitlines() if "result " in line)


@pytest.fixture(params=["hosted", "served", "etcd"])
def init_method(request):
    match request.param:
        case "hosted":
            return f"shoal://127.0.0.1:{free_port()}"
        case "served":
            return f"shoal://localhost:{request.getfixturevalue('server').port}"
        case "etcd":
            return f"etcd://{request.getfixturevalue('etcd').address}/{os.urandom(4).hex()}"


@pytest.mark.parametrize("backend", BACKENDS)
def test_ranks_meet_again_and_again_at_one_address(init_method, backend):
    def thrice(rank):
        return [reduce(init_method, backend, rank=rank, world_size=3) for _ in range(3)]

    assert run_ranks(3, thrice) == [[(rank, 3, 6)] * 3 for rank in range(3)]


@pytest.mark.parametrize("kind", ["shoal", "etcd"])
def test_a_job_that_died_while_meeting_does_not_mislead_the_next(url, store):
    with Job(2, lambda rank: meet(url, rank, 3)), store.watch("job-", timeout=30) as signatures:
        next(signatures)
    with Job(2, lambda rank: reduce(url, rank=rank + 1, world_size=3)) as early:
        with store.watch("job-", timeout=30) as signatures:
            next(key for key, _ in signatures if key.endswith("/2"))  # it has signed the dead job's round
        assert run_ranks(1, lambda _: reduce(url, rank=0, world_size=3)) == [(0, 3, 6)]
        assert early.results() == [(1, 3, 6), (2, 3, 6)]


def test_a_timeout_names_the_ranks_that_did_not_come(server, pool):
    url = f"shoal://127.0.0.1:{server.port}"
    for meeting in [pool.submit(meet, url, rank, 4, 0.7) for rank in (0, 2)]:
        with pytest.raises(shoal.Timeout, match="of 4 ranks, 1, 3 did not come") as caught:
            meeting.result()
        assert caught.value.ranks == [1, 3]
        assert isinstance(caught.value, dist.DistStoreError)


def test_ranks_that_disagree_about_the_job_are_told(server, pool):
    url = f"shoal://127.0.0.1:{server.port}"
    meetings = [pool.submit(meet, url, rank, size, 0.7) for rank, size in [(0, 3), (1, 3), (1, 3), (2, 4)]]
    complaints = [str(meeting.exception()) for meeting in meetings]
    assert sum("Another process has joined as rank 1" in complaint for complaint in complaints) == 1
    assert "world size of 3, and rank 2 has 4" in complaints[3]


def test_the_calls_of_a_meeting_are_linear_in_its_ranks(server, monkeypatch):
    from concurrent.futures import ThreadPoolExecutor

    from shoal._store.session import Session

    calls = []
    call_on = Session.call_on
    monkeypatch.setattr(Session, "call_on", lambda *arguments: calls.append(0) or call_on(*arguments))
    with ThreadPoolExecutor(64) as ranks:
        for store in list(ranks.map(lambda rank: meet(f"shoal://127.0.0.1:{server.port}", rank, 64), range(64))):
            store.underlying_store.close()
    assert 64 <= len(calls) <= 4 * 64


def test_rank_and_size_come_from_slurm_and_the_address_from_master_addr():
    port = free_port()

    def slurm(rank):
        variables = {
            "SLURM_PROCID": rank,
            "SLURM_NTASKS": 8,
            "SLURM_STEP_NUM_TASKS": 2,
            "SLURM_STEP_NUM_NODES": 1,
        }
        return {name: str(value) for name, value in variables.items()} | {
            "MASTER_ADDR": "localhost",
            "MASTER_PORT": str(port),
        }

    assert run_ranks(2, lambda _: reduce("shoal://"), env=slurm) == [(0, 2, 3), (1, 2, 3)]


@pytest.mark.parametrize(
    ("variables", "given", "found"),
    [
        ("SLURM_PROCID=2 SLURM_NTASKS=4 SLURM_NNODES=2", (None, None), (2, 4, False)),
        ("SLURM_PROCID=0 SLURM_NTASKS=1 RANK=3 WORLD_SIZE=4 LOCAL_WORLD_SIZE=4", (None, None), (3, 4, True)),
        (
            "SLURM_PROCID=0 SLURM_NTASKS=1 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2",
            (None, None),
            (1, 2, False),
        ),
        ("WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", (None, None), (1, 2, False)),
        ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=2", (None, None), (1, 2, True)),
        ("RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2", (5, 8), (5, 8, False)),
        ("WORLD_SIZE=2", (1, None), (1, 2, False)),
    ],
)
def test_the_innermost_launcher_decides_what_the_caller_leaves_open(monkeypatch, variables, given, found):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert placement.find(*given) == found


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("shoal://127.0.0.1:1",), "Pass rank= and world_size="),
        (("shoal://127.0.0.1:1", 2, 2), "rank 2 in a job of 2"),
        (("shoal://", 0, 1), "set MASTER_ADDR and MASTER_PORT"),
        (("shoal://127.0.0.1", 0, 1), "needs a host and a port"),
    ],
)
def test_a_bad_init_method_is_explained(arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        next(dist.rendezvous(*arguments))


def test_torchs_own_schemes_are_still_torchs(tmp_path):
    from torch.distributed.elastic.rendezvous import rendezvous_handler_registry

    assert type(meet(f"file://{tmp_path}/store", 0, 1)) is dist.FileStore
    assert type(meet(f"tcp://[::1]:{free_port()}", 0, 1)) is dist.TCPStore
    assert rendezvous_handler_registry._registry["etcd"].__module__.startswith("torch.")


@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
def test_hosts_meet_with_a_secret(ipv6):
    def count(rank):
        store = meet(f"shoal://[{address}]:29500" if ipv6 else f"shoal://{address}:29500", rank, 2)
        store.add("n", 1)
        store.set(f"added{rank}", "")
        store.wait(["added0", "added1"])
        return store.get("n")

    with network(2, ipv6=ipv6) as net:
        address = net.addresses[0]
        assert run_ranks(2, count, hosts=net.names, env={"SHOAL_SECRET": "ours"}) == [b"2", b"2"]


def test_a_job_on_one_host_needs_no_name_and_listens_on_loopback_only():
    def listeners(rank):
        import psutil

        meet("shoal://no-such-name.invalid:29500", -1, -1)
        return [entry.laddr.ip for entry in psutil.Process().net_connections() if entry.status == "LISTEN"]

    with network(1) as net:
        variables = lambda rank: {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}  # noqa: E731
        assert run_ranks(2, listeners, hosts=net.names * 2, env=variables) == [["127.0.0.1"], []]


def test_it_works_under_mpirun(tmp_path):
    mpirun = [program("mpirun"), "--allow-run-as-root", "--oversubscribe", "-n", "2", sys.executable]
    url = f"shoal://localhost:{free_port()}"
    assert results_of(mpirun, tmp_path, BACKENDS[-1], url) == ["0 2 3", "1 2 3"]


@pytest.mark.parametrize(
    "launcher",
    [pytest.param(["torch.distributed.run"], marks=pytest.mark.long), ["shoal", "run"]],
    ids=["torchrun", "shoal-run"],
)
def test_it_works_at_the_port_that_the_launcher_holds(tmp_path, launcher):
    command = [sys.executable, "-m", *launcher, "--nproc-per-node=2", "--master-addr=localhost"]
    command.append(f"--master-port={free_port()}")
    assert results_of(command, tmp_path, "gloo", "shoal://$MASTER_ADDR:$MASTER_PORT") == ["0 2 3", "1 2 3"]


RAY_SCRIPT = """
import sys, ray

@ray.remote(num_cpus=0)
class Worker:
    def reduce(self, backend, url, rank):
        import torch, torch.distributed as dist
        dist.init_process_group(backend, init_method=url, rank=rank, world_size=2)
        total = torch.tensor(rank + 1)
        dist.all_reduce(total)
        return f"result {dist.get_rank()} {dist.get_world_size()} {total.item()}"

ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20,
         _node_ip_address="127.0.0.1")
workers = [Worker.remote() for _ in range(2)]
print(*ray.get([worker.reduce.remote(*sys.argv[1:], rank) for rank, worker in enumerate(workers)]), sep="\\n")
"""


def test_it_works_on_ray_actors(tmp_path):
    (script := tmp_path / "actors.py").write_text(RAY_SCRIPT)
    variables = {**os.environ, **keep_ray_on_this_host(str(tmp_path))}
    with network(1) as net:  # Ray listens widely, so it also gets a host with no way out
        command = net.command(0, sys.executable, script, BACKENDS[-1], "shoal://127.0.0.1:29500")
        run = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=150)
    assert [line for line in run.stdout.splitlines() if line.startswith("result")] == [
        "result 0 2 3",
        "result 1 2 3",
    ], run.stderr


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_hosting_rank_that_leaves_early_keeps_its_store_but_not_its_peers_waiting(backend):
    url = f"shoal://127.0.0.1:{free_port()}"

    def work(rank):
        store = meet(url, rank, 2, 60)
        dist.init_process_group(backend, store=store, rank=rank, world_size=2)
        dist.barrier()
        if rank == 1:
            with pytest.raises(RuntimeError):
                dist.all_reduce(torch.ones(1))
            return store.add("still there", 1)

    assert run_ranks(2, work, timeout=15) == [None, 1]


def test_rpc_and_a_process_group_can_share_an_address():
    url = f"shoal://127.0.0.1:{free_port()}"

    def work(rank):
        from shoal import rpc

        dist.init_process_group("shoal", init_method=url, rank=rank, world_size=2)
        options = rpc.TensorPipeRpcBackendOptions(init_method=url)
        rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)
        answer = rpc.rpc_sync(f"worker{1 - rank}", max, (rank, 7))
        dist.barrier()
        rpc.shutdown()
        return answer

    assert run_ranks(2, work, timeout=30) == [7, 7]
