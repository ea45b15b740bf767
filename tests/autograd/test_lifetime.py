"""Contexts end everywhere, and take their memory with them."""

import gc
import weakref

import psutil
import pytest
import torch
from torch import nn

import shoal
from shoal import autograd, rpc
from shoal.nn import RemoteModule
from shoal.optim import DistributedOptimizer
from tests.autograd.tools import leaf, open_contexts
from tests.rpc.workers import echo, meeting_point, on_first, signal, start, wait_for
from tests.support.ranks import run_ranks, wait_until

saved = weakref.WeakSet()


def count_saved():
    return len(saved)


def scale_and_watch(tensor):
    saved.add(kept := torch.rand(2, dtype=tensor.dtype))
    return tensor * kept


def test_leaving_a_context_frees_its_graph_on_every_worker_without_the_collector():
    def main():
        rpc.rpc_sync("w2", gc.disable)
        with autograd.context() as context_id:
            loss = rpc.rpc_sync("w1", rpc.rpc_sync, ("w2", scale_and_watch, (leaf(1, 2),))).sum()
            autograd.backward(context_id, [loss], retain_graph=True)
            assert [open_contexts(worker) for worker in range(3)] == [1, 1, 1]
            assert rpc.rpc_sync("w2", count_saved) == 1
        wait_until(lambda: not any(map(open_contexts, range(3))) and not rpc.rpc_sync("w2", count_saved))

    on_first(3, main)


def test_a_call_that_is_served_after_its_context_has_ended_does_not_open_it_again():
    def watch():
        def count():
            return autograd._get_debug_info()["num_autograd_contexts"]

        wait_for("opened")
        wait_until(lambda: count() == "0")
        signal("go")

    def worker(rank):
        start(rank, 2, url, num_worker_threads=1)
        try:
            if rank:
                return watch()
            with autograd.context():
                rpc.rpc_sync("w1", signal, ("opened",))
                calls = [rpc.rpc_async("w1", wait_for, ("go",)), rpc.rpc_async("w1", echo, (leaf(1),))]
            torch.futures.wait_all(calls)
            return open_contexts("w1")
        finally:
            rpc.shutdown()

    with meeting_point() as url:
        assert run_ranks(2, worker)[0] == 0


def test_autograd_works_again_after_rpc_is_started_again():
    def main(rank):
        found = []
        for attempt in range(2):
            start(rank, 2, f"{url}{attempt}")
            x = leaf(3)
            with autograd.context() as context_id:
                autograd.backward(context_id, [rpc.rpc_sync(1 - rank, torch.square, (x,))])
                found.append(autograd.get_gradients(context_id)[x].item())
            rpc.shutdown()
        return found

    with meeting_point() as url:
        assert run_ranks(2, main) == [[6, 6]] * 2


def trainable():
    layer = RemoteModule("w1", nn.Linear, (1, 1))
    layer(torch.ones(1))
    return layer, DistributedOptimizer(torch.optim.SGD, layer.remote_parameters(), lr=0.1)


def assert_unusable(layer, optimizer, kind, text):
    with autograd.context() as context_id:
        for action in (
            lambda: layer(torch.ones(1)),
            lambda: layer.forward_async(torch.ones(1)).wait(),
            layer.remote_parameters,
            layer.eval,
            lambda: layer.get_module_rref().backward(context_id),
            lambda: optimizer.step(context_id),
        ):
            with pytest.raises(kind, match=text):
                action()


def test_a_module_and_an_optimizer_end_with_rpc_and_do_not_reach_those_of_the_next_start():
    def main(rank):
        made = []
        for attempt in range(2):
            start(rank, 2, f"{url}{attempt}")
            try:
                if rank == 0:
                    made.append(trainable())
                    if attempt:
                        assert_unusable(*made[0], shoal.Error, "ended with RPC's shutdown")
            finally:
                rpc.shutdown()

    with meeting_point() as url:
        run_ranks(2, main)


def test_a_module_and_an_optimizer_do_not_reach_a_newcomer_with_their_workers_name():
    def main(rank):
        steps = torch.distributed.FileStore(f"{url.removeprefix('file://')}-steps")
        if rank:
            for visitor in "first", "second":
                start(1, None, url)
                steps.set(f"{visitor} is in", "")
                steps.wait([f"{visitor} may go"])
                rpc.shutdown()
                steps.wait(["first is gone"])
            return
        start(0, None, url)
        steps.wait(["first is in"])
        made = trainable()
        steps.set("first may go", "")
        wait_until(lambda: rpc._get_current_rpc_agent().directory.find("w1").gone)
        steps.set("first is gone", "")
        steps.wait(["second is in"])
        try:
            assert_unusable(*made, shoal.PeerLost, '"w1"')
        finally:
            steps.set("second may go", "")
            rpc.shutdown()

    with meeting_point() as url:
        run_ranks(2, main)


def usage():
    """The ring of recent calls is bounded. How much of it the collector lists depends on when that last ran."""
    ring = set(map(id, rpc._get_current_rpc_agent().client._recent.copy()))
    return psutil.Process().memory_info().rss, sum(id(each) not in ring for each in gc.get_objects())


@pytest.mark.parametrize("steps", [500, pytest.param(10_000, marks=pytest.mark.long)])
def test_memory_is_flat_over_many_steps_of_a_recurrent_model(steps):
    def main():
        cell, head = RemoteModule("w1", nn.RNNCell, (8, 32)), nn.Linear(32, 8)
        parameters = [*cell.remote_parameters(), *map(rpc.RRef, head.parameters())]
        optimizer = DistributedOptimizer(torch.optim.SGD, parameters, lr=0.01)
        hidden = torch.zeros(256, 32)

        def train(count):
            nonlocal hidden
            for _ in range(count):
                with autograd.context() as context_id:
                    inputs = torch.randn(256, 8)
                    hidden = cell(inputs, hidden.detach_())
                    autograd.backward(context_id, [(head(hidden) - inputs).square().mean()])
                    optimizer.step(context_id)
            return [rpc.rpc_sync(worker, usage) for worker in range(2)]

        return train(300), train(steps)

    usages = on_first(2, main, patience_s=max(60, steps / 20))
    for (memory, objects), (later_memory, later_objects) in zip(*usages, strict=True):
        assert later_memory - memory < 5 << 20  # a hidden state for each step would be more than twice that
        assert later_objects - objects < 450
