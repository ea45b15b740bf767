"""torch 2.14's `reconfigure`, by which a program chooses a group's new members itself."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import shoal
from tests.backend.models import assert_trained_alike, make_model, train
from tests.support.ranks import Job, run_ranks

NEEDS_2_14 = torch.__version__ < "2.14"


def total(group=None):
    dist.all_reduce(x := torch.tensor([dist.get_rank() + 1]), group=group)
    return x.item()


def refuses_before_2_14():
    if NEEDS_2_14:
        dist.init_process_group("shoal", store=dist.HashStore(), rank=0, world_size=1)
        with pytest.raises(RuntimeError, match=r"needs torch 2\.14"):
            dist.group.WORLD.reconfigure(None)
    return NEEDS_2_14


def test_a_group_gets_its_members_by_reconfigure_and_new_ones_after_a_death(tmp_path):
    def run(process):
        if refuses_before_2_14():
            return
        store = dist.FileStore(str(tmp_path / "store"))
        dist.init_process_group("shoal", store=store, rank=process, world_size=4, enable_reconfigure=True)
        assert (dist.get_rank(), dist.get_world_size(), dist._supports_reconfigure()) == (process, 4, True)
        with pytest.raises(shoal.Error, match="Call reconfigure first"):
            total()
        store.set(f"handle {process}", dist._get_reconfigure_handle())
        handles = [store.get(f"handle {other}").decode() for other in range(3)]

        dist._reconfigure(1, handles[::-1]).wait()
        assert (dist.get_rank(), dist.get_world_size(), total()) == (2 - process, 3, 6)
        if process == 1:
            store.wait(["done 0", "done 2"])
            os._exit(1)
        store.set(f"done {process}", "")
        with pytest.raises(shoal.PeerLost):
            total()

        dist._reconfigure(2, {handles[0], handles[2]}).wait()
        assert (dist.get_rank(), dist.get_world_size(), total(), total(dist.new_group())) == (process // 2, 2, 3, 3)
        model = train(DistributedDataParallel(make_model()), [dist.get_rank()])
        assert_trained_alike(model, train(make_model(), range(2)))
        with pytest.raises(shoal.Error, match="cannot regroup"):
            shoal.regroup()

    with Job(3, run) as job:
        job.results([0, 2])


def test_a_wrong_request_is_refused_and_leaves_the_group_as_it_was():
    def run(_):
        if refuses_before_2_14():
            return
        dist.init_process_group("shoal", store=dist.HashStore(), rank=0, world_size=1)
        own, other = dist._get_reconfigure_handle(), dist.new_group().get_reconfigure_handle()
        dist._reconfigure(1, [own]).wait()
        for uuid, handles, words in [
            (1, [own], "used the uuid 1"),
            (2, ["gloo:0"], "not a shoal group's handle"),
            (2, [own, own], "each member's handle once"),
            (2, [other], "own among them"),
        ]:
            with pytest.raises(ValueError, match=words):
                dist._reconfigure(uuid, handles)
            assert total() == 1

    run_ranks(1, run)
