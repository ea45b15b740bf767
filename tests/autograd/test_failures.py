"""Errors, deaths and misuse during a backward pass."""

import os
import signal

import pytest
import torch

import shoal
from shoal import autograd, rpc
from tests.autograd.tools import counted, leaf, open_contexts, running_passes
from tests.rpc import workers
from tests.rpc.workers import echo, on_first, run_workers
from tests.support.ranks import wait_until


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def through_w2(x, action):
    """A loss whose backward goes to w1, then to w2, where it calls the action, and back by way of w1."""
    return rpc.rpc_sync("w1", lambda t: rpc.rpc_sync("w2", counted, (t * 2, "", action)) * 2, (x,)).sum()


def test_an_error_names_its_worker_and_line_and_leaves_the_context_usable():
    def explode():
        raise ValueError("no gradient today")

    def main():
        x = leaf(1)
        with autograd.context() as context_id:
            with pytest.raises(shoal.Error, match='(?s)no gradient today.*worker "w2".*in explode'):
                autograd.backward(context_id, [through_w2(x, explode)])
            wait_until(lambda: not any(map(running_passes, range(3))))
            autograd.backward(context_id, [through_w2(x, None)])
            return autograd.get_gradients(context_id)[x].item()

    assert on_first(3, main) == 4


def test_an_error_on_the_caller_stops_the_other_workers():
    def main():
        with autograd.context() as context_id:
            loss = counted(through_w2(leaf(1), None), "", lambda: 1 / 0)
            with pytest.raises(shoal.Error, match='(?s)division by zero.*worker "w0"'):
                autograd.backward(context_id, [loss])
            wait_until(lambda: not any(map(running_passes, range(3))))

    on_first(3, main)


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_death_names_the_worker_and_the_others_go_on(when):
    def main():
        x = leaf(1)
        with autograd.context() as context_id:
            loss, unaffected = through_w2(x, die), rpc.rpc_sync("w1", torch.sum, (x,))
            if when == "before":
                with pytest.raises(shoal.PeerLost):
                    rpc.rpc_sync("w2", die)
            with pytest.raises(shoal.PeerLost, match='"w2"') as caught:
                autograd.backward(context_id, [loss])
            wait_until(lambda: not running_passes("w1"))
            autograd.backward(context_id, [unaffected])
            return caught.value.ranks, autograd.get_gradients(context_id)[x].item()

    assert on_first(3, main, survivors=[0, 1]) == ([2], 1)


def test_a_timeout_blames_the_stuck_worker_and_not_the_one_that_waits_for_it():
    def main():
        with autograd.context() as context_id:
            loss = through_w2(leaf(1), lambda: workers.wait_for("go"))
            rpc._set_rpc_timeout(1)
            with pytest.raises(shoal.Timeout, match='for worker "w2"') as caught:
                autograd.backward(context_id, [loss])
        rpc._set_rpc_timeout(60)
        rpc.rpc_sync("w2", workers.signal, ("go",))
        return caught.value.ranks

    assert on_first(3, main) == [2]


def test_the_death_of_the_caller_frees_its_pass_and_context_everywhere():
    def main(rank):
        if rank == 0:
            with autograd.context() as context_id:
                loss = through_w2(leaf(1), None)
                for worker in "w1", "w2":
                    rpc.rpc_sync(worker, workers.signal, ("reached",))
                autograd.backward(context_id, [counted(loss, "", die)])
        workers.wait_for("reached")
        wait_until(lambda: not open_contexts(rank))

    run_workers(3, main, survivors=[1, 2])


def test_a_context_ends_on_a_worker_whose_only_caller_has_died():
    def main():
        with autograd.context():
            through_w2(leaf(1), None)
            with pytest.raises(shoal.PeerLost):
                rpc.rpc_sync("w1", die)
        wait_until(lambda: not open_contexts("w2"))

    on_first(3, main, survivors=[0, 2])


def test_misuse_is_an_error_that_names_the_cure():
    def main():
        x = leaf(1, 2)
        with autograd.context() as old_id:
            carried = rpc.rpc_sync("w1", echo, (x,))
            with pytest.raises(shoal.Error, match=r"Use shoal.autograd.backward\(context_id"):
                carried.sum().backward()
            with pytest.raises(shoal.Error, match="do not nest"), autograd.context():
                pass
        with pytest.raises(shoal.Error, match="It has ended"):
            autograd.get_gradients(old_id)
        outside = rpc.rpc_sync("w1", torch.sum, (x,))
        with autograd.context() as context_id:
            for roots, kind, cure in [
                ([carried.sum()], shoal.Error, r"detach\(\) what you carry"),
                ([outside], shoal.Error, "make that call inside the context"),
                ([x * 2], shoal.Error, r"sum\(\) or mean\(\)"),
                (x.sum(), TypeError, r"as in \[loss\]"),
            ]:
                with pytest.raises(kind, match=cure):
                    autograd.backward(context_id, roots)

    on_first(2, main)


def test_a_context_needs_rpc():
    with pytest.raises(shoal.Error, match="Call init_rpc first"), autograd.context():
        pass
