"""Collectives start in one order on all ranks, whoever makes them, and each sees the results of those before it."""

import contextlib
import functools
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.parallel import DistributedDataParallel

import shoal
from shoal._backend.backend import ShoalBackend
from tests.backend.models import STEPS, assert_trained_alike, loss_of, make_model, sgd, train
from tests.backend.test_work import go_ahead
from tests.support.ranks import Job, run_ranks

MANY_BUCKETS = {"bucket_cap_mb": 0.0005}


def start(tensor, group=None):
    return dist.all_reduce(tensor, group=group, async_op=True).get_future()


def average(done, group=None):
    """Turns a sum into the mean, by way of a second collective that shows if it meets another bucket's."""
    tensor = done.value()[0]
    dist.all_reduce(tensor, group=group)
    return tensor.div_(dist.get_world_size() ** 2)


class Averager:
    def __call__(self, done):
        return average(done)


def through_a_plain_future(tensor, _):
    result = torch.futures.Future()
    start(tensor).add_done_callback(lambda done: result.set_result(average(done)))
    return result


def with_a_call_in_between(tensor, _):
    first = start(tensor).then(lambda done: done.value())
    dist.all_reduce(torch.zeros_like(tensor), async_op=True)
    return first.then(average)


HOOKS = {
    "partial": lambda tensor, _: start(tensor).then(functools.partial(average)),
    "object": lambda tensor, _: start(tensor).then(Averager()),
    "second then": lambda tensor, _: start(tensor).then(lambda done: done.value()).then(average),
    "nested": lambda tensor, _: start(tensor).then(lambda done: start(done.value()[0].div_(3)).then(average).wait()),
    "collected": lambda tensor, _: torch.futures.collect_all([start(tensor), start(tensor * 0)]).then(
        lambda both: average(both.value()[0])
    ),
    "other group": lambda tensor, other: start(tensor).then(functools.partial(average, group=other)),
    "both groups": lambda tensor, other: (start(tensor * 0, other), HOOKS["other group"](tensor, other))[1],
    "done callback": through_a_plain_future,
    "call in between": with_a_call_in_between,
}


def hooked(hook, rank):
    """Only rank 1 is slow enough for callbacks to come between its buckets."""
    model, other = DistributedDataParallel(make_model(4), **MANY_BUCKETS), dist.new_group()
    model.register_comm_hook(None, lambda _, bucket: HOOKS[hook](bucket.buffer(), other))
    for parameter in model.parameters():
        parameter.register_hook(lambda _: time.sleep(0.003 * (rank == 1)))
    return model


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_whose_callback_makes_a_collective_trains_as_one_process_does(trio, hook):
    def run(rank):
        assert_trained_alike(train(hooked(hook, rank), [rank]), train(make_model(4), range(3)))

    trio.run(run)


@pytest.mark.parametrize("hook", ["partial", "nested", "other group"])
def test_a_rank_that_has_joined_keeps_the_order_outside_backward(trio, hook):
    def run(rank):
        model, reference = hooked(hook, rank), make_model(4)
        with model.join():
            train(model, [rank], steps=2 + rank)
        optimizer = sgd(reference)
        for step in range(STEPS):
            optimizer.zero_grad()
            active = [other for other in range(3) if step < 2 + other]
            (loss_of(reference, step, active) * len(active) / 3).backward()
            optimizer.step()
        assert_trained_alike(model, reference)

    trio.run(run)


def test_hooks_with_callbacks_do_not_wait_for_the_other_rank(pair):
    def run(rank):
        model, buckets = DistributedDataParallel(make_model(4), **MANY_BUCKETS), []

        def hook(_, bucket):
            future = start(bucket.buffer()).then(average)
            buckets.append(bucket.index())
            if overlapping and bucket.is_last() and rank == 0:
                go_ahead(rank)
            return future

        model.register_comm_hook(None, hook)
        for overlapping in (False, True):  # DDP has one bucket in its first step
            loss = loss_of(model, 0, [rank])
            if overlapping and rank == 1:
                go_ahead(rank)
            loss.backward()
        return max(buckets)

    assert min(pair.run(run)) >= 3


def in_backward(function):
    x, results = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: results.append(function()))
    x.sum().backward()
    return results[0]


def test_a_callback_in_backward_may_wait_for_a_later_call(pair):
    def run(rank):
        def calls():
            result = start(torch.ones(2)).then(lambda done: (later.wait(), average(done))[1])
            later = start(torch.zeros(2))
            go_ahead(rank)
            return result

        if rank == 0:
            return in_backward(calls).wait().tolist()
        go_ahead(rank)
        first, _ = start(torch.ones(2)), start(torch.zeros(2)).wait()
        return average(first).tolist()

    assert pair.run(run) == [[1, 1]] * 2


def test_a_callback_on_a_group_that_backward_has_used_meanwhile_is_refused():
    def run(rank):
        other = dist.new_group()

        def calls():
            go_ahead(rank) if rank else None
            future = start(torch.ones(1)).then(functools.partial(average, group=other)) if rank == 0 else None
            dist.all_reduce(torch.ones(1), group=other, async_op=True)
            go_ahead(rank) if rank == 0 else dist.all_reduce(torch.ones(1))
            return future

        if future := in_backward(calls):
            with pytest.raises(shoal.Error, match="Give the callback a group of its own"):
                future.wait()

    run_ranks(2, run, backend="shoal")


@pytest.mark.parametrize("failure", ["death", "callback"])
def test_a_failure_under_a_hook_with_held_calls_reaches_backward(failure):
    def run(rank):
        model = hooked("nested", rank) if failure == "death" else DistributedDataParallel(make_model())
        if failure == "callback":
            model.register_comm_hook(None, lambda _, bucket: start(bucket.buffer()).then(lambda _: 1 / 0))
        else:
            train(model, [rank], steps=2)
            if rank == 1:
                model.module[0].weight.register_hook(lambda _: os._exit(1))
        train(model, [rank], steps=1)

    with Job(2, run, backend="shoal") as job:
        error = job.outcomes([0])[0].error
    assert isinstance(error, shoal.PeerLost) if failure == "death" else "ZeroDivisionError" in str(error)


VIEWS = {
    "all": lambda x: x,
    "row": lambda x: x[1],
    "column 0": lambda x: x[:, 0],
    "column 1": lambda x: x[:, 1],
    "transposed": lambda x: x.t(),
}
CALLS = st.tuples(st.sampled_from(["sum", "broadcast", "gather"]), st.sampled_from(list(VIEWS)), st.booleans())


@settings(max_examples=40)
@given(calls=st.lists(CALLS, min_size=2, max_size=8))
def test_async_calls_on_views_of_one_tensor_give_what_blocking_ones_do(pair, calls):
    def play(rank, asynchronously):
        x, works, gathered = torch.arange(9.0).view(3, 3) + 10 * rank, [], []
        for number, (kind, view, blocks) in enumerate(calls):
            tensor = VIEWS[view](x)
            options = {"async_op": asynchronously and not (blocks and number == len(calls) - 1 and rank == 1)}
            if kind == "sum":
                works.append(dist.all_reduce(tensor, **options))
            elif kind == "broadcast":
                works.append(dist.broadcast(tensor, 1, **options))
            else:
                gathered.append([torch.empty(tensor.shape) for _ in range(2)])
                works.append(dist.all_gather(gathered[-1], tensor, **options))
        if asynchronously and rank == 0:  # so none of its calls may have waited for rank 1
            go_ahead(rank)
        for work in reversed(works):
            work is None or work.wait()
        return x, gathered

    def run(rank):
        expected = play(rank, False)
        go_ahead(rank) if rank else None
        torch.testing.assert_close(play(rank, True), expected, rtol=0, atol=0)

    pair.run(run)


def test_async_sums_of_a_sparse_tensor_see_each_others_results(pair):
    def run(rank):
        x = torch.ones(50_000).to_sparse()
        for work in [dist.all_reduce(x, async_op=True) for _ in range(3)]:
            work.wait()
        assert x.to_dense().eq(8).all()

    pair.run(run)


def test_destroy_finishes_the_calls_that_are_held_back():
    def run(rank):
        x = torch.ones(2, 2)[:, 0]
        time.sleep(0.3 * rank)
        for _ in range(4):
            dist.all_reduce(x, async_op=True)
        dist.destroy_process_group()
        return x.tolist()

    assert run_ranks(2, run, backend="shoal") == [[16, 16]] * 2


def test_a_held_call_keeps_the_line_that_made_it():
    def run(rank):
        x = torch.ones(2, 2)[:, 0]
        time.sleep(0.3 * rank)
        dist.all_reduce(x, async_op=True)
        work = dist.all_reduce(x, dist.ReduceOp.MAX if rank else dist.ReduceOp.MIN, async_op=True)
        time.sleep(0.6)
        work.wait()

    with Job(2, run, backend="shoal") as job:
        error = job.outcomes([0])[0].error
    assert isinstance(error, shoal.Mismatch)
    assert str(error).count(f":{run.__code__.co_firstlineno + 4}\n") == 2


def test_a_callback_may_wait_for_other_futures_whichever_thread_runs_it(pair):
    """The poller and the completion thread race for each work, and the loser must not wait for the winner."""

    def run(rank):
        def callback(_):
            (plain := torch.futures.Future()).set_result(None)
            return torch.futures.wait_all([start(torch.ones(1)), plain])[0][0].item()

        for _ in range(1500):
            if rank:
                dist.all_reduce(torch.ones(1))
                dist.all_reduce(torch.ones(1))
                continue
            work = dist.all_reduce(torch.ones(1), async_op=True)
            result = work.get_future().then(callback)
            while not work.is_completed():
                pass
            assert result.wait() == 2

    pair.run(run, timeout=40)


def test_wait_all_ends_although_a_callback_blocks_the_completion_thread(pair):
    def run(rank):
        if rank:
            for _ in range(2):
                go_ahead(rank)
                dist.all_reduce(torch.ones(1))
            return
        entered, released = threading.Event(), threading.Event()
        blocked = start(torch.ones(1)).then(lambda _: (entered.set(), released.wait(10))[1])
        go_ahead(rank)
        entered.wait()
        later = start(torch.ones(1))
        go_ahead(rank)
        torch.futures.wait_all([later])
        released.set()
        assert blocked.wait()

    pair.run(run)


def test_a_forked_child_does_not_wait_behind_its_parents_callbacks():
    def calls():
        start(torch.ones(1)).then(lambda _: "the parent's")
        if (child := os.fork()) == 0:
            signal.alarm(10)
            backend = ShoalBackend.join(dist.HashStore(), 0, 1, dist.default_pg_timeout, "shoal", "own")
            os._exit(backend.allreduce([torch.ones(1)]).get_future().then(lambda _: 7).wait())
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        go_ahead(0)
        return code

    def run(rank):
        return (go_ahead(1), dist.all_reduce(torch.ones(1)))[1] if rank else in_backward(calls)

    assert run_ranks(2, run, backend="shoal") == [7, None]


def test_a_chain_of_any_length_completes(pair):
    def run(rank):
        go_ahead(rank) if rank else None
        future = start(torch.ones(1)).then(lambda _: 0)
        for _ in range(3000):
            future = future.then(lambda done: done.value() + 1)
        rank or go_ahead(rank)
        return future.wait()

    assert pair.run(run) == [3000] * 2


def test_the_work_of_a_blocking_call_has_its_outputs(pair):
    def run(rank):
        options = dist.AllreduceOptions()
        options.asyncOp = False
        for x in (torch.ones(3), torch.ones(3), torch.ones(3, 2)[:, 0]):
            work = dist.group.WORLD.allreduce([x], options)
            assert work.get_future().wait()[0] is work.result()[0] is x
            assert (work.is_success(), work.exception()) == (True, None)

    pair.run(run)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[10:], lambda x: x[10::2]], ids=["all", "offset", "strided"])
@pytest.mark.parametrize("nbytes", [0, 399_996])
def test_a_tensor_that_reaches_past_its_storage_is_refused(pair, view, nbytes):
    def run(rank):
        flat = torch.ones(100_001)
        x, whole = view(flat), view(torch.ones(100_001)).contiguous()
        dist.all_reduce(x)  # so that the fast path knows its size
        flat.untyped_storage().resize_(nbytes)
        for call in (
            lambda: dist.all_reduce(x),
            lambda: dist.all_reduce(x, async_op=True),
            lambda: dist.broadcast(x, 0),
            lambda: dist.all_gather([whole, whole.clone()], x),
            lambda: dist.all_gather([x, whole], whole.clone()),
            lambda: dist.isend(x, 1 - rank),
            lambda: dist.irecv(x, 1 - rank),
        ):
            with pytest.raises(ValueError, match="has no memory"):
                call()
        dist.barrier()

    pair.run(run)


@pytest.mark.gpu
@pytest.mark.parametrize("on_side_stream", [False, True])
def test_a_cuda_result_is_written_after_the_callers_earlier_kernels(pair, on_side_stream):
    def run(rank):
        with torch.cuda.stream(torch.cuda.Stream()) if on_side_stream else contextlib.nullcontext():
            x = torch.ones(1000, device="cuda")
            if rank == 1:
                torch.cuda._sleep(10**9)
                x.fill_(-1)
            work = dist.broadcast(x, 0, async_op=True)
            time.sleep(0.1)  # so that the completion thread makes the copy
            work.wait()
            assert x.eq(1).all()

    pair.run(run)
