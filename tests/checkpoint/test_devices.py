"""Checkpoints and groups of a job whose tensors are on a device."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shoal
from shoal import checkpoint
from tests.checkpoint.support import Model
from tests.support.devices import BACKENDS_AND_DEVICES, sharing_one_gpu
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.parametrize(("backend", "device"), BACKENDS_AND_DEVICES)


def trainer(seed, device, layout):
    model = Model(seed).to(device)
    if layout == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif layout == "fsdp":
        fully_shard(model, mesh=init_device_mesh(device, (2,)))
    return {"model": model, "optim": torch.optim.AdamW(model.parameters(), lr=0.01)}


def loss_after_a_step(state, device):
    tokens = torch.arange(7, device=device)
    for _ in range(2):
        state["optim"].zero_grad()
        (loss := torch.nn.functional.cross_entropy(state["model"](tokens), tokens.roll(1))).backward()
        state["optim"].step()
    return loss.item()


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_training_resumes_on_the_ranks_and_in_one_cpu_process(tmp_path, backend, device, layout):
    def work(rank):
        state, resumed = trainer(0, device, layout), trainer(1, device, layout)
        loss_after_a_step(state, device)
        checkpoint.save(state, checkpoint_id=tmp_path / "saved")
        checkpoint.load(resumed, checkpoint_id=tmp_path / "saved")
        return [loss_after_a_step(each, device) for each in (state, resumed)]

    (went_on, resumed), _ = run_ranks(2, work, backend=backend, env=sharing_one_gpu)
    reference, loaded = trainer(0, "cpu", "plain"), trainer(2, "cpu", "plain")
    loss_after_a_step(reference, "cpu")
    checkpoint.load(loaded, checkpoint_id=tmp_path / "saved")
    expected = pytest.approx(loss_after_a_step(reference, "cpu"), rel=1e-3)
    assert went_on == expected and resumed == pytest.approx(went_on) and loss_after_a_step(loaded, "cpu") == expected


def test_a_background_save_holds_what_earlier_kernels_wrote_and_no_later_ones(tmp_path, backend, device):
    def work(rank):
        x = torch.zeros(1 << 20, device=device)
        if device == "cuda":
            torch.cuda._sleep(10**9)
        saving = checkpoint.async_save({"x": x.add_(1)}, checkpoint_id=tmp_path / "saved")
        dist.all_reduce(x)
        saving.result()
        checkpoint.load({"x": x}, checkpoint_id=tmp_path / "saved")
        return x.device.type, x.unique().tolist()

    assert run_ranks(2, work, backend=backend, env=sharing_one_gpu) == [(device, [1])] * 2


def test_a_cpu_group_works_beside_the_jobs_own(backend, device):
    def work(rank):
        on_device, on_cpu = torch.ones(3, device=device), torch.ones(3)
        pending = dist.all_reduce(on_device, async_op=True)
        with shoal.cpu_group() as group:
            dist.all_reduce(on_cpu, group=group)
        pending.wait()
        return on_device.tolist(), on_cpu.tolist()

    assert run_ranks(2, work, backend=backend, env=sharing_one_gpu) == [([2] * 3, [2] * 3)] * 2
