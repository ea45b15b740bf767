"""shoal as one `Backend` inside torch's own `ProcessGroup`. It needs torch 2.14; test_start.py has the refusals."""

import json
import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import shoal
from shoal._backend.backend import ShoalBackend
from tests.backend.calls import MOVING, REDUCING, Case
from tests.backend.models import assert_trained_alike, loss_of, make_model, train
from tests.backend.pool import Pool
from tests.backend.test_sharding import sharded
from tests.support.ranks import Job, run_ranks

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
MIXED = "cpu:shoal,cuda:gloo"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def mixed():
    pool = Pool(3, backend=MIXED, env=LOOPBACK)
    yield pool
    pool.close()


def total(group=None):
    dist.all_reduce(x := torch.tensor([dist.get_rank() + 1]), group=group)
    return x.item()


@pytest.mark.parametrize(
    ("text", "drop_in", "ours", "theirs"),
    [
        ("cpu:shoal,cuda:gloo", False, CPU, "gloo"),
        ("cuda:gloo,cpu:shoal", False, CPU, "gloo"),
        ("cpu:gloo,cuda:shoal", False, CUDA, "gloo"),
        ("cuda:fake,CPU:Shoal", False, CPU, "fake"),
        ("cpu:gloo,cuda:fake", True, CPU, "fake"),
        ("cuda:fake,cpu:gloo", True, CPU, "fake"),
    ],
)
def test_each_device_of_a_mixed_group_gets_its_own_backend(text, drop_in, ours, theirs, tmp_path):
    def run(rank):
        from torch.testing._internal.distributed import fake_pg  # noqa: F401

        if drop_in:
            shoal.drop_in()
        dist.init_process_group(text, init_method=f"file://{tmp_path}/store", rank=rank, world_size=2)
        for group in dist.group.WORLD, dist.new_group():
            assert type(group._get_backend(ours)) is ShoalBackend
            assert group._get_backend(CPU if ours == CUDA else CUDA).name() == theirs
            assert dist.get_backend(group).lower() == dist.get_backend_config(group) == text.lower()
            assert total(group) == 3
            dist.barrier(group)
        dist.destroy_process_group()

    run_ranks(2, run, env=LOOPBACK)


def test_when_the_other_backend_cannot_start_its_own_error_is_raised_and_the_process_can_go_on():
    def run(rank):
        def refuse(*_):
            raise OSError("no such device")

        dist.Backend.register_backend("absent", refuse, devices=["cuda"])
        with pytest.raises(OSError, match="no such device"):
            dist.init_process_group("cpu:shoal,cuda:absent", store=dist.HashStore(), rank=0, world_size=1)
        dist.init_process_group("shoal", store=dist.HashStore(), rank=0, world_size=1)
        return total()

    assert run_ranks(1, run) == [1]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(("text", "drop_in"), [("cpu:shoal,cuda:nccl", False), ("cuda:nccl,cpu:gloo", True)])
def test_nccl_carries_the_cuda_tensors_of_a_mixed_group(text, drop_in):
    def run(rank):
        if drop_in:
            shoal.drop_in()
        dist.init_process_group(text, store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda", 0))
        for group in dist.group.WORLD, dist.new_group(), dist.split_group(split_ranks=[[0]]):
            backend = group._get_backend(CPU)
            dist.all_reduce(torch.ones(2, device="cuda"), group=group)
            assert backend._get_sequence_number_for_group() == 0 and "nccl" in group._get_backend(CUDA).name()
            assert total(group) == backend._get_sequence_number_for_group() == 1
        dist.destroy_process_group()

    run_ranks(1, run, env={"NCCL_SOCKET_IFNAME": "lo"})


def test_every_call_gives_the_right_values(mixed):
    def run(rank):
        for kind in REDUCING + MOVING:
            Case(kind, root=1).check()
            Case(kind, (3, 2), root=2, asynchronous=True, output_strides="transposed").check()
        dist.monitored_barrier()
        dist.all_gather_object(names := [None] * 3, f"rank {rank}")
        dist.gather_single(torch.tensor([rank]), gathered := torch.zeros(3).long() if rank == 1 else None, dst=1)
        assert names[2] == "rank 2" and (rank != 1 or gathered.tolist() == [0, 1, 2])

    mixed.run(run)


def test_a_work_is_shoals_own_and_not_torchs_wrapper(mixed):
    def run(rank):
        work = dist.all_reduce(x := torch.ones(2), async_op=True)
        while not work.is_completed():
            pass
        assert work.result()[0] is x and work.get_future().wait()[0].tolist() == [3, 3]
        if rank == 0:
            assert {dist.recv(x), dist.recv(x)} == {1, 2}
        else:
            dist.send(x, 0)

    mixed.run(run)


def test_ddp_and_fsdp2_train_as_one_process_does(mixed):
    def run(rank):
        reference = train(make_model(), range(3))
        assert_trained_alike(train(DistributedDataParallel(make_model()), [rank]), reference)
        with (model := DistributedDataParallel(make_model(), find_unused_parameters=True)).join():
            assert_trained_alike(train(model, [rank]), reference)
        mesh = dist.device_mesh.init_device_mesh("cpu", (3,))
        assert_trained_alike(train(sharded(make_model(), mesh), [rank]), reference)

    mixed.run(run)


def test_checkpoints_are_saved_and_loaded(mixed, tmp_path):
    def run(rank):
        from shoal import checkpoint

        mesh = dist.device_mesh.init_device_mesh("cpu", (3,))
        model = train(sharded(make_model(), mesh), [rank])
        checkpoint.save({"model": model}, checkpoint_id=tmp_path / "blocking")
        checkpoint.async_save({"model": model}, checkpoint_id=tmp_path / "background").result()
        for name in "blocking", "background":
            checkpoint.load({"model": (loaded := sharded(make_model(), mesh))}, checkpoint_id=tmp_path / name)
            assert_trained_alike(loaded, model)

    mixed.run(run)


def test_a_split_has_both_backends_and_leaves_the_others_out(mixed):
    def run(rank):
        part = dist.group.WORLD.split_group([0, 2], group_name="evens", group_desc="the evens")
        if rank == 1:
            return part
        assert (part.rank(), part.size(), part.group_desc) == (rank // 2, 2, "the evens")
        assert part._get_backend(CPU).name() == "shoal" and part._get_backend(CUDA).name() == "gloo"
        work = part.allreduce([torch.tensor([rank + 1])])
        return work.result()[0].item()

    assert mixed.run(run) == [4, None, 4]


def test_errors_keep_their_types(mixed):
    def run(rank):
        with pytest.raises(ValueError, match="BAND with float32"):
            dist.all_reduce(torch.ones(2), dist.ReduceOp.BAND)
        with pytest.raises(shoal.Mismatch) as raised:
            dist.all_reduce(torch.ones(2 + (rank == 1)), group=dist.new_group())
        assert list(raised.value.ranks) == [1]
        assert shoal.regroup(if_needed=True) is None
        if rank == 0:
            dist.set_timeout(timedelta(seconds=0.2), group := dist.new_group())
            with pytest.raises(shoal.Timeout):
                dist.recv(torch.ones(1), 1, group=group)
        else:
            dist.new_group()

    mixed.run(run)


def test_backward_names_the_rank_that_died():
    def run(rank):
        model = DistributedDataParallel(make_model())
        loss = loss_of(model, 0, [rank])
        dist.barrier()
        if rank:
            os._exit(1)
        with pytest.raises(shoal.PeerLost) as raised:
            loss.backward()
        return list(raised.value.ranks)

    with Job(2, run, backend=MIXED, env=LOOPBACK) as job:
        assert job.outcomes([0])[0].value == [1]


def test_status_shows_the_group(mixed):
    def run(rank):
        group = dist.new_group(group_desc="offload")
        total(group)
        if rank == 0:
            command = [sys.executable, "-m", "shoal", "status", "--json", str(os.getpid())]
            assert "offload" in json.dumps(json.loads(subprocess.check_output(command)))
        dist.barrier()

    mixed.run(run)


def test_the_debug_level_detail_compares_shapes():
    def run(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        with pytest.raises(shoal.Mismatch, match=r"\[5, 3\]"):
            dist.all_reduce(torch.ones((3, 5) if rank else (5, 3)), group=dist.new_group())

    run_ranks(2, run, backend=MIXED, env=LOOPBACK)
