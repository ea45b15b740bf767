"""Regroups of a default group that is gloo's or NCCL's."""

import os
import signal
import threading
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import shoal
from shoal import _regroup
from shoal._diagnosis.monitor import Monitor
from shoal._torch.registration import HAS_PYTHON_BACKENDS
from tests.faults.trials import mark, marked
from tests.regroup import loops
from tests.regroup.steps import die, until_lost, who_is_here
from tests.regroup.test_training import STEPS, flat, loss_of, new_model, train, undisturbed  # noqa: F401
from tests.support.devices import sharing_one_gpu
from tests.support.hosts import network
from tests.support.ranks import Job, free_port, wait_until
from tests.watch.jobs import await_watching

ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
IMPATIENT = {"SHOAL_PEER_TIMEOUT": "1"}
SOON_S = 20  # the groups' timeout is 600 s, so only shoal can end a wait by then
LARGE = 16_000_000  # floats: more than the sockets hold


@pytest.fixture(autouse=True)
def _own_marks(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("marks")))


def gloo_job(size, work, backend="gloo", env=None, **options):
    def main(rank):
        settle("start")
        return work(rank)

    return Job(size, main, backend=backend, group_timeout=600, env=ON_LOOPBACK | (env or {}), **options)


def settle(name):
    """Returns once all ranks have left this `regroup`. If one died sooner, a slow one would regroup right there."""
    rank, size = dist.get_rank(), dist.get_world_size()
    assert shoal.regroup(if_needed=True) is None
    mark(f"{name}-{rank}")
    for peer in range(size):
        marked(f"{name}-{peer}")


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize(("backend", "watch"), [("gloo", "off"), ("cpu:gloo", "stop"), ("cpu:gloo,cuda:gloo", "warn")])
def test_survivors_get_groups_of_the_same_backend_when_rank_0_and_its_store_go_twice(backend, watch):
    url = f"tcp://127.0.0.1:{free_port()}"

    def work(rank):
        dist.init_process_group(backend, init_method=url, rank=rank, world_size=4, timeout=timedelta(seconds=77))
        shoal.regroup(if_needed=True)
        blamed = []
        for turn in range(2):
            old = dist.new_group()
            settle(turn)
            if dist.get_rank() == 0:
                die()
            blamed += until_lost(old).ranks
            blamed += shoal.regroup().lost
        with pytest.raises(shoal.Error, match=r"from before shoal\.regroup"):
            old.barrier()
        gloo = dist.group.WORLD._get_backend(torch.device("cpu"))
        return blamed, who_is_here(rank), dist.get_backend(), type(gloo).__name__, gloo.options._timeout.seconds

    with Job(4, work, env=ON_LOOPBACK | {"SHOAL_WATCH": watch}) as job:
        assert job.results([2, 3]) == [([0] * 4, [2, 3], backend, "ProcessGroupGloo", 77)] * 2


def in_ddp(tensor):
    model = DistributedDataParallel(torch.nn.Linear(2000, 2000))
    return lambda: model(torch.ones(2000)).sum().backward()


def in_fsdp(tensor):
    model = fully_shard(torch.nn.Linear(2000, 2000))
    return lambda: model(torch.ones(2000)).sum().backward()


CALLS = {
    "broadcast": lambda tensor: lambda: dist.broadcast(tensor, 2),
    "reduce_scatter": lambda tensor: lambda: dist.reduce_scatter_tensor(torch.empty(999_999), tensor[:2_999_997]),
    "functional": lambda tensor: lambda: functional.broadcast(tensor, 2, dist.group.WORLD).sum(),
    "future": lambda tensor: lambda: dist.broadcast(tensor, 2, async_op=True).get_future().wait(),
    "transfer": lambda tensor: (
        lambda: dist.recv(tensor, 2) if dist.get_rank() < 2 else [dist.send(tensor, to) for to in (0, 1)]
    ),
    "monitored_barrier": lambda tensor: dist.monitored_barrier,
    "new_group": lambda tensor: dist.new_group,
    "ddp": in_ddp,
    "fsdp": in_fsdp,
}
FROZEN_IN_CI = ("broadcast", "ddp")


@pytest.mark.parametrize(
    ("call", "fault"),
    [(call, die) for call in CALLS]
    + [pytest.param(call, freeze, marks=[] if call in FROZEN_IN_CI else pytest.mark.long) for call in CALLS],
)
def test_survivors_are_freed_from_a_call_that_is_cut_in_the_middle(call, fault):
    def work(rank):
        repeat = CALLS[call](torch.ones(LARGE))
        repeat()
        settle("repeated")
        if rank == 2:
            threading.Timer(0.05, fault).start()
        with pytest.raises(RuntimeError) as caught:
            while True:
                repeat()
        assert isinstance(caught.value, shoal.PeerLost) or call == "future"
        return _regroup.peer_fault(caught.value).ranks, shoal.regroup().lost, who_is_here(rank)

    with gloo_job(3, work, env=IMPATIENT if fault is freeze else {}) as job:
        assert job.results([0, 1], SOON_S) == [([2], [2], [0, 1])] * 2


def test_survivors_are_freed_when_a_host_is_lost(tmp_path):
    def work(rank):
        dist.barrier()
        (tmp_path / str(rank)).touch()
        until_lost()
        return shoal.regroup().lost, who_is_here(rank)

    env = IMPATIENT | {"GLOO_SOCKET_IFNAME": "eth0"}
    with network(3) as net, gloo_job(3, work, env=env, hosts=net.names) as job:
        wait_until(lambda: len(list(tmp_path.iterdir())) == 3)
        net.unplug(0)
        assert job.results([1, 2], SOON_S) == [([0], [1, 2])] * 2
        assert "out of the job" in str(job.outcomes([0], SOON_S)[0].error)


@pytest.mark.parametrize("backend", ["gloo", "shoal"])
def test_a_rank_that_regroups_frees_those_who_wait_for_it_in_gloo(backend):
    def work(rank):
        group = dist.new_group(backend="gloo")
        blamed = until_lost(group).ranks if rank else [0]
        return blamed, shoal.regroup().lost, who_is_here(rank)

    with gloo_job(3, work, backend) as job:
        assert job.results(timeout=SOON_S) == [([0], [], [0, 1, 2])] * 3


def test_a_shoal_subgroup_of_a_gloo_world_does_not_wait_for_a_lost_rank():
    def work(rank):
        if rank == 2:
            die()
        return until_lost(dist.new_group(backend="shoal")).ranks, shoal.regroup().lost

    with gloo_job(3, work) as job:
        assert job.results([0, 1], SOON_S) == [([2], [2])] * 2


def test_watching_goes_on_after_a_regroup_and_sees_the_wait_in_ddp(tmp_path):
    def work(rank):
        if rank == 0:
            die()
        until_lost()
        shoal.regroup()
        await_watching()
        node = _regroup.prepare().group.node
        monitor = Monitor.of(node)

        def note_wait():
            wait_until(
                lambda: any(op.waiters and not op.timed_waiters for op in node.loop.call(monitor.groups.pending))
            )
            (tmp_path / "seen").touch()

        loss = (model := DistributedDataParallel(torch.nn.Linear(2, 1)))(torch.ones(2))
        threading.Thread(target=note_wait).start() if rank == 1 else wait_until((tmp_path / "seen").exists)
        loss.backward()
        del model
        dist.all_reduce(torch.ones(2, dtype=torch.int32 if rank == 1 else torch.float32))
        [fault] = wait_until(lambda: list(monitor.reporter.mismatches.values()))
        return "int32[2]" in fault.text

    with gloo_job(3, work, env={"SHOAL_WATCH": "warn"}) as job:
        assert job.results([1, 2]) == [True, True]


@pytest.mark.parametrize(("second", "delay_s"), [(0, 0.01), (0, 0.03), (3, 0.01), (3, 0.02)])
def test_survivors_agree_when_another_rank_dies_while_gloo_connects(second, delay_s):
    def work(rank):
        die() if rank == 1 else until_lost()
        if rank == second:
            threading.Timer(delay_s, die).start()
        while shoal.regroup() and dist.get_world_size() > 2:
            until_lost()
        return who_is_here(rank)

    survivors = [rank for rank in (0, 2, 3) if rank != second]
    with gloo_job(4, work) as job:
        assert job.results(survivors, SOON_S) == [survivors] * 2


def test_regroups_cut_no_call_that_another_rank_has_finished_and_leave_nothing_behind():
    def work(rank):
        counts = []
        for _ in range(2):
            for _ in range(8):
                dist.barrier(dist.new_group())
                dist.broadcast(torch.ones(500_000), 0)
                shoal.regroup()
            counts.append(psutil.Process().num_fds() + psutil.Process().num_threads())
        dist.barrier()
        return counts[1] - counts[0]

    with gloo_job(2, work, env={"SHOAL_WATCH": "stop"}) as job:
        assert max(job.results()) < 8


def test_works_of_a_guarded_group_are_as_gloos_own():
    def work(rank):
        total = dist.all_reduce(tensor := torch.ones(2), async_op=True)
        wait_until(total.is_completed)
        sender = dist.recv(torch.ones(1)) if rank else dist.send(torch.ones(1), 1)
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda done: done.value()[0] + 1)
        with torch.inference_mode():
            dist.reduce_scatter_tensor(part := torch.empty(1), torch.ones(2))
        dist.all_reduce(sparse := torch.eye(2).to_sparse())
        with pytest.raises(RuntimeError, match="invalid root rank") as caught:
            dist.group.WORLD.broadcast(torch.ones(1), 5)
        assert _regroup.peer_fault(caught.value) is None
        values = total.result()[0], tensor, future.wait(), part, sparse.to_dense()[0]
        dist.destroy_process_group()
        return sender, torch.cat(values).tolist()

    with gloo_job(2, work) as job:
        assert job.results() == [(sender, [2, 2, 2, 2, 3, 2, 2, 0]) for sender in (None, 0)]


@pytest.mark.parametrize(("ending", "words"), [(SystemExit, "has finished"), (KeyError, "raised KeyError: 'label'")])
def test_a_rank_that_ends_early_is_named(ending, words):
    def work(rank):
        if rank == 1 and ending is KeyError:
            raise KeyError("label")
        if rank == 1:
            return dist.destroy_process_group()
        error = until_lost()
        return error.ranks, words in str(error), shoal.regroup().lost

    with gloo_job(2, work) as job:
        assert job.results([0], SOON_S) == [([1], True, [1])]


def test_gloos_own_timeout_stays_its_own(tmp_path):
    def work(rank):
        group = dist.new_group(timeout=timedelta(seconds=3))
        if rank:
            return wait_until((tmp_path / "timed out").exists) and None
        with pytest.raises(RuntimeError, match="Timed out") as caught:
            dist.irecv(torch.ones(1), 1, group).wait(timedelta(seconds=0.1))
        (tmp_path / "timed out").touch()
        return isinstance(caught.value, shoal.Error)

    with gloo_job(2, work) as job:
        assert job.results() == [False, None]


@pytest.mark.parametrize("delay_s", [0, 0.003])
def test_ddp_on_gloo_ends_as_if_nothing_had_happened(delay_s, undisturbed):  # noqa: F811
    def work(rank):
        def on_step(step, _):
            if (rank, step) in ((0, 3), (2, 9)):
                threading.Timer(delay_s, die).start()
            if rank in (0, 2) and step == STEPS - 1:
                die()

        return train(on_step)

    with Job(4, work, backend="gloo", env=ON_LOOPBACK) as job:
        assert job.results([1, 3]) == [undisturbed] * 2


@pytest.mark.parametrize("save", ["save", "async_save"])
def test_fsdp2_on_gloo_ends_as_if_nothing_had_happened(save, undisturbed, tmp_path):  # noqa: F811
    def work(rank):
        def compute_loss(model, step):
            if (rank, step) in ((0, 14), (2, 19)):
                threading.Timer(0.01, die).start()
            if rank in (0, 2) and step == STEPS - 1:
                die()
            return loss_of(model, step, dist.get_rank(), dist.get_world_size())

        model = loops.train_sharded(new_model, compute_loss, STEPS, tmp_path, save)
        return flat(parameter.full_tensor() for parameter in model.parameters())

    with Job(4, work, backend="gloo", env=ON_LOOPBACK) as job:
        assert job.results([1, 3]) == [undisturbed] * 2


@pytest.mark.parametrize("backend", ["gloo", "shoal"])
def test_a_loop_on_top_gets_the_hosts_and_a_cpu_group_and_knows_a_peers_fault(backend):
    def work(rank):
        before = _regroup.prepare()
        group = before.new_cpu_group("copies")
        dist.all_reduce(total := torch.ones(1), group=group)
        assert _regroup.peer_fault(ValueError("Connection closed by peer")) is None
        if rank == 0:
            raise KeyError("label")
        try:
            try:
                dist.barrier(group)
            except RuntimeError as error:
                raise OSError("in a library") from error
        except OSError as error:
            wait_until(lambda: before.guard.fault)
            assert _regroup.peer_fault(error).ranks == [0]
            shoal.regroup()
            assert _regroup.peer_fault(error) is None
        group.abort()
        after = _regroup.prepare()
        return int(total), after.ids == before.ids[1:], len(set(after.hosts)), after.guard.fault

    with Job(3, work, backend=backend, env=ON_LOOPBACK) as job:
        assert job.results([1, 2]) == [(3, True, 1, None)] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
@pytest.mark.parametrize("fault", [die, freeze])
def test_ddp_on_nccl_takes_no_step_on_a_cut_call_and_goes_on(backend, fault, undisturbed):  # noqa: F811
    def work(rank):
        def compute_loss(model, step):
            if (rank, step) == (0, 5):
                fault()
            return loss_of(lambda batch: model(batch.cuda()).cpu(), step, dist.get_rank(), dist.get_world_size())

        model = new_model().cuda()
        loops.train(model, torch.optim.Adam(model.parameters(), lr=0.01), compute_loss, STEPS)
        return flat(model.parameters()), dist.get_backend()

    def variables(rank):
        return ON_LOOPBACK | sharing_one_gpu(rank) | {"SHOAL_PEER_TIMEOUT": "5", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}

    with Job(3, work, backend=backend, group_timeout=600, env=variables) as job:
        assert job.results([1, 2]) == [(undisturbed, backend)] * 2


@pytest.mark.long
@pytest.mark.parametrize("fault", ["killed", "frozen", "unplugged", "regroups"])
@pytest.mark.parametrize("call", ["broadcast", "ddp", "fsdp"])
def test_show_how_soon_survivors_are_freed(call, fault, tmp_path, capsys):
    """Prints the time from the loss being known, on each survivor, to its exception."""

    def work(rank):
        repeat, known = CALLS[call](torch.ones(LARGE)), []
        _regroup.prepare().group.node.on_departure(lambda _: known.append(time.monotonic()))
        repeat()
        (tmp_path / str(rank)).touch()
        if rank == 2 and fault in ("killed", "frozen"):
            threading.Timer(0.05, die if fault == "killed" else freeze).start()
        if rank == 2 and fault == "regroups":
            return time.monotonic(), shoal.regroup().lost
        with pytest.raises(shoal.PeerLost):
            while True:
                repeat()
        return time.monotonic() - (known[0] if known else 0), shoal.regroup().lost

    env = IMPATIENT | {"GLOO_SOCKET_IFNAME": "eth0"}
    with network(3) as net, gloo_job(3, work, env=env, hosts=net.names) as job:
        wait_until(lambda: len(list(tmp_path.iterdir())) == 3)
        if fault == "unplugged":
            net.unplug(2)
        results = job.results([0, 1], SOON_S)
        since = job.results([2])[0][0] if fault == "regroups" else 0
    assert [lost for _, lost in results] == [[] if fault == "regroups" else [2]] * 2
    with capsys.disabled():
        print(f"\n{call}, {fault}: freed after {max(seconds for seconds, _ in results) - since:.2f} s")


@pytest.mark.parametrize("backend", ["cpu:shoal,cuda:gloo", "cpu:gloo,cuda:shoal"])
def test_a_group_that_shoal_shares_with_another_backend_regroups(backend, tmp_path):
    def work(rank):
        url = f"file://{tmp_path}/store"
        if not HAS_PYTHON_BACKENDS:
            with pytest.raises(ValueError, match=r"needs torch 2\.14"):
                dist.init_process_group(backend, init_method=url, rank=rank, world_size=3)
            return [1, 2], backend
        dist.init_process_group(backend, init_method=url, rank=rank, world_size=3)
        settle("start")
        die() if rank == 0 else until_lost()
        shoal.regroup()
        return who_is_here(rank), dist.get_backend()

    with Job(3, work, env=ON_LOOPBACK) as job:
        assert job.results([1, 2]) == [([1, 2], backend)] * 2
