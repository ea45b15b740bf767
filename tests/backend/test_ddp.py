"""DistributedDataParallel and ZeRO, unchanged, against one process."""

import contextlib
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from tests.backend.models import STEPS, WIDTH, assert_trained_alike, loss_of, make_model, sgd, train, weights

MANY_BUCKETS = {"bucket_cap_mb": 0.0005}


def alone(layers=2):
    return train(make_model(layers), range(dist.get_world_size()))


def test_ddp_trains_as_one_process_does(every_link):
    def run(rank):
        model = make_model()
        if rank:
            nn.init.zeros_(model[0].weight)  # DDP starts from the weights of rank 0
        assert_trained_alike(train(DistributedDataParallel(model), [rank]), alone())
        return [weight.tolist() for weight in weights(model)]

    first, *others = every_link.run(run)
    assert all(other == first for other in others)


@pytest.mark.parametrize("option", ["static_graph", "find_unused_parameters", "gradient_as_bucket_view"])
def test_ddp_trains_as_one_process_does_with_each_option(trio, option):
    def run(rank):
        model, reference = make_model(), alone()
        if option != "gradient_as_bucket_view":
            model.unused, reference.unused = (nn.Parameter(torch.ones(WIDTH, WIDTH)) for _ in range(2))
        assert_trained_alike(train(DistributedDataParallel(model, **{option: True}, **MANY_BUCKETS), [rank]), reference)

    trio.run(run)


@pytest.mark.parametrize(
    ("hook", "tolerance"),
    [
        ("allreduce_hook", 1e-5),
        ("fp16_compress_hook", 2e-4),
        ("bf16_compress_hook", 2e-3),
        ("built in", 1e-5),
    ],
)
def test_ddp_takes_communication_hooks(trio, hook, tolerance):
    def run(rank):
        model = DistributedDataParallel(make_model(), **MANY_BUCKETS)
        if hook == "built in":
            model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
        else:  # torch lets only NCCL have a hook with the bfloat16 one's name

            def renamed(state, bucket):
                return getattr(default_hooks, hook)(state, bucket)

            model.register_comm_hook(None, renamed)
        assert_trained_alike(train(model, [rank]), alone(), tolerance)

    trio.run(run)


@pytest.mark.parametrize("buckets", [{}, MANY_BUCKETS], ids=["one bucket", "many buckets"])
def test_power_sgd_of_full_rank_trains_as_one_process_does(trio, buckets):
    """Its callbacks make collectives of their own, which must keep one order with those of later buckets."""

    def run(rank):
        model = DistributedDataParallel(make_model(4), **buckets)
        state = powerSGD_hook.PowerSGDState(None, WIDTH, start_powerSGD_iter=2, min_compression_rate=0.1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        for parameter in model.parameters():  # only rank 1 is slow enough for callbacks to come between buckets
            parameter.register_hook(lambda _: time.sleep(0.005 * (rank == 1)))
        assert_trained_alike(train(model, [rank]), alone(4), 1e-3)
        assert state.total_numel_after_compression > 0

    trio.run(run)


def hooked_by_torch(hook, group):
    """A model with one of the hooks that torch ships, and its optimizer."""
    from torch.distributed.algorithms.ddp_comm_hooks import ddp_zero_hook, post_localSGD_hook
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(make_model(4), process_group=group, **MANY_BUCKETS)
    if "zero" in hook:
        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, group, overlap_with_ddp=True, lr=0.5)
        # torch lets only NCCL and XCCL overlap, by a test of the backend's name.
        with mock.patch.object(dist, "get_backend", lambda _: dist.Backend.NCCL):
            model.register_comm_hook(group, getattr(ddp_zero_hook, hook)(default_hooks.allreduce_hook, model, zero))
        return model, zero
    if "powerSGD" in hook:
        state = powerSGD_hook.PowerSGDState(group, 2, start_powerSGD_iter=2, min_compression_rate=0.1)
        model = DistributedDataParallel(make_model(4), process_group=group)  # with more buckets, gloo's order races
    else:
        state = post_localSGD_hook.PostLocalSGDState(group, group, 2) if "local" in hook else group
    modules = default_hooks, powerSGD_hook, post_localSGD_hook
    function = next(getattr(module, hook) for module in modules if hasattr(module, hook))
    model.register_comm_hook(state, lambda state, bucket: function(state, bucket))
    return model, sgd(model)


@pytest.mark.parametrize(
    "hook",
    [
        *["fp16_compress_hook", "bf16_compress_hook", "powerSGD_hook", "post_localSGD_hook"],
        *["hook_with_zero_step", "hook_with_zero_step_interleaved"],
    ],
)
def test_torchs_own_hooks_give_the_gradients_that_they_do_on_gloo(pair, hook):
    """A sum of two has one order, so the bits are the same."""

    def run(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        found = []
        # The interleaved hook broadcasts from its callbacks, which race on gloo. It should equal the plain one.
        for backend, name in ("shoal", hook), ("gloo", hook.removesuffix("_interleaved")):
            model, optimizer = hooked_by_torch(name, dist.new_group(backend=backend))
            train(model, [rank], optimizer, steps=6)
            found.append([[parameter.grad for parameter in model.parameters()], weights(model)])
        torch.testing.assert_close(*found, rtol=0, atol=0)
        assert not torch.equal(weights(model)[0], weights(make_model(4))[0])

    pair.run(run, timeout=30)


def test_no_sync_accumulates_gradients_without_a_collective(trio):
    def run(rank):
        model, reference = DistributedDataParallel(make_model()), make_model()
        before = dist.group.WORLD._get_sequence_number_for_group()
        for step in range(3):
            assert dist.group.WORLD._get_sequence_number_for_group() == before
            with model.no_sync() if step < 2 else contextlib.nullcontext():
                loss_of(model, step, [rank]).backward()
            loss_of(reference, step, range(3)).backward()
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, reference)))

    trio.run(run)


def test_join_lets_ranks_run_out_of_data_at_different_steps(trio):
    def run(rank):
        model, reference = DistributedDataParallel(make_model()), make_model()
        with model.join(divide_by_initial_world_size=False):
            train(model, [rank], steps=2 + rank)
        optimizer = sgd(reference)
        for step in range(STEPS):
            optimizer.zero_grad()
            loss_of(reference, step, [other for other in range(3) if step < 2 + other]).backward()
            optimizer.step()
        assert_trained_alike(model, reference)

    trio.run(run)


def test_ddp_averages_the_sparse_gradients_of_an_embedding(trio):
    def run(rank):
        torch.manual_seed(0)
        model = DistributedDataParallel(nn.Embedding(6, 2, sparse=True))
        model(torch.tensor([rank, 5])).sum().backward()
        expected = torch.tensor([1, 1, 1, 0, 0, 3])[:, None].expand(6, 2) / 3
        torch.testing.assert_close(model.module.weight.grad.to_dense(), expected)

    trio.run(run)


def test_zero_trains_as_one_process_does(trio):
    def run(rank):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model, reference = DistributedDataParallel(make_model()), make_model()
        sharded = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.5, momentum=0.5)
        whole = sgd(reference)
        assert_trained_alike(train(model, [rank], sharded), train(reference, range(3), whole))
        sharded.consolidate_state_dict(to=1)
        if rank == 1:
            torch.testing.assert_close(sharded.state_dict()["state"], whole.state_dict()["state"])

    trio.run(run)
