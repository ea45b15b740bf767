"""Under drop-in: groups with another backend in them, and those that a program builds by hand."""

import gc
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import shoal
from tests.backend.models import assert_trained_alike, make_model, train
from tests.support.ranks import run_ranks, wait_until

CPU = torch.device("cpu")
IS_2_14 = torch.__version__ >= "2.14"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def drop_in():
    """Returns the list to which shoal's warnings go."""
    shoal.drop_in()
    warnings, handler = [], logging.Handler()
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("shoal").addHandler(handler)
    return warnings


def assert_shoal_or_a_warning(backend, warnings):
    if IS_2_14:
        assert (backend.name(), warnings) == ("shoal", [])
    else:
        assert backend.name() == "gloo" and warnings and all("needs torch 2.14" in text for text in warnings)


def by_hand(store, rank, size):
    group, gloo = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    backend = dist.ProcessGroupGloo(store, rank, size, timeout=timedelta(seconds=30))
    group._set_default_backend(gloo)
    backend._set_sequence_number_for_group()
    group._register_backend(CPU, gloo, backend)
    return group


def test_a_mixed_group_gets_shoal_for_the_cpu_or_a_warning_that_names_the_version():
    def run(_):
        from torch.testing._internal.distributed import fake_pg  # noqa: F401

        warnings = drop_in()
        dist.init_process_group("cpu:gloo,cuda:fake", store=dist.HashStore(), rank=0, world_size=1)
        assert dist.get_backend() == "cpu:gloo,cuda:fake"
        assert_shoal_or_a_warning(dist.group.WORLD._get_backend(CPU), warnings)
        assert dist.new_group(backend="gloo").name() == "shoal"

    run_ranks(1, run, env=LOOPBACK)


@pytest.mark.parametrize("world", [None, "gloo"], ids=["with no default group", "beside the default group"])
def test_a_gloo_backend_built_by_hand_is_shoal_or_gets_a_warning_that_names_the_version(world, tmp_path):
    def run(rank):
        warnings, store = drop_in(), dist.FileStore(str(tmp_path / "store"), 2)
        if world:
            dist.init_process_group(world, store=store, rank=rank, world_size=2)
        group = by_hand(dist.PrefixStore("first", store), 1 - rank, 2)
        backend = group._get_backend(CPU)
        assert_shoal_or_a_warning(backend, warnings)
        assert isinstance(backend, dist.ProcessGroupGloo) and backend.options._timeout == timedelta(seconds=30)
        assert (group.rank(), group.size(), group._get_backend_name()) == (1 - rank, 2, "gloo")
        dist.all_gather(ranks := list(torch.zeros(2, 1)), torch.tensor([float(rank)]), group=group)
        assert torch.cat(ranks).tolist() == [1, 0]
        model = DistributedDataParallel(make_model(), process_group=group)
        assert_trained_alike(train(model, [rank]), train(make_model(), range(2)))
        group.shutdown()

        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(interface="lo")]
        bare = dist.ProcessGroupGloo(dist.PrefixStore("second", store), rank, 2, options)
        assert_shoal_or_a_warning(bare, warnings)
        bare.allreduce([x := torch.ones(1)]).wait()
        return x.item()

    assert run_ranks(2, run, env=LOOPBACK) == [2, 2]


def test_the_ranks_of_a_group_built_by_hand_may_be_threads_and_leave_nothing_once_dropped():
    def in_thread(store, rank, model):
        group = by_hand(store, rank, 3)
        assert group._get_backend(CPU).name() == ("shoal" if IS_2_14 else "gloo")
        model = DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.0005)
        model.register_comm_hook(group, default_hooks.allreduce_hook)
        train(model, [rank])
        part = group.split_group([0, 1, 2], group_name="all") if IS_2_14 else group
        part.allreduce([x := torch.tensor([rank + 1])]).wait()
        return x.item()

    def run(_):
        drop_in()
        for _ in range(2):
            models = [make_model() for _ in range(3)]
            with ThreadPoolExecutor(3) as threads:
                assert list(threads.map(in_thread, [dist.HashStore()] * 3, range(3), models)) == [6] * 3
            for model in models:
                assert_trained_alike(model, train(make_model(), range(3)))
        del models, model
        DistributedDataParallel._active_ddp_module = None  # threads race to reset it
        wait_until(lambda: (gc.collect(), threading.active_count())[1] == 1)

    run_ranks(1, run, env=LOOPBACK)
