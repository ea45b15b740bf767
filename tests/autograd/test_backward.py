"""Gradients across workers, each compared with autograd in one process."""

import concurrent.futures
import ctypes
import dataclasses
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shoal
from shoal import autograd, rpc
from shoal.autograd import _contexts
from tests.autograd.tools import all_counts, counted, counts, gradient_of, leaf, same, seeded
from tests.rpc.workers import echo, on_first


def gradients(loss_of, *leaves):
    with autograd.context() as context_id:
        autograd.backward(context_id, [loss_of()])
        found = autograd.get_gradients(context_id)
    assert all(tensor.grad is None for tensor in leaves)
    return [found.get(tensor) for tensor in leaves]


@dataclasses.dataclass
class Box:
    content: object


@rpc.functions.async_execution
def square_later(tensor):
    return rpc.rpc_async("w2", echo, (tensor,)).then(lambda first: rpc.rpc_sync("w0", torch.square, (first.wait(),)))


async def square_when_awaited(tensor):
    return (await rpc.rpc_async("w2", echo, (tensor,))).square()


SQUARES = {
    "rpc_sync": lambda x: rpc.rpc_sync("w1", torch.square, (x,)),
    "rpc_async": lambda x: rpc.rpc_async("w1", torch.square, kwargs={"input": x}).wait(),
    "remote": lambda x: rpc.remote("w1", torch.square, (x,)).to_here(),
    "proxies": lambda x: rpc.remote("w1", echo, (x,)).remote().square().rpc_sync().clone(),
    "an RRef of the caller": lambda x: rpc.rpc_sync("w1", lambda r: r.to_here().square(), (rpc.RRef(x),)),
    "itself": lambda x: rpc.rpc_sync("w0", torch.square, (x,)),
    "nested": lambda x: rpc.rpc_sync("w1", rpc.rpc_sync, ("w2", rpc.rpc_sync, ("w0", torch.square, (x,)))),
    "callbacks": lambda x: rpc.rpc_sync("w1", square_later, (x,)),
    "async def": lambda x: rpc.rpc_sync("w1", square_when_awaited, (x,)),
    "containers": lambda x: rpc.rpc_sync("w1", lambda b: {1: Box(b.content[0] ** 2)}, (Box([x]),))[1].content,
    "a closure": lambda x: rpc.rpc_sync("w1", lambda: x * x),
    "changed in place": lambda x: rpc.rpc_sync("w1", lambda y: y.mul_(2), (x * x,)).div_(2),
}


def test_gradients_flow_through_every_kind_of_call():
    def main():
        for name, square in SQUARES.items():
            for x in leaf(1, 2, 3), nn.Parameter(leaf(1, 2, 3)):
                (gradient,) = gradients(lambda: square(x).sum(), x)  # noqa: B023
                assert gradient.tolist() == [2, 4, 6], name

    on_first(3, main)


def test_a_chain_of_calls_deeper_than_the_pool_finishes():
    def bounce(x, left):
        return x * 1.01 if not left else rpc.rpc_sync(left % 2, bounce, (x * 1.01, left - 1))

    def main():
        x = leaf(1)
        return gradients(lambda: bounce(x, 199).sum(), x)[0].item()

    assert on_first(2, main, num_worker_threads=1) == pytest.approx(1.01**200)


def test_a_result_that_is_unused_or_used_in_part_is_fine_and_its_graph_stays_whole():
    def main():
        x, y = leaf(1, 2), leaf(3, 4)
        with autograd.context() as context_id:
            rpc.rpc_sync("w2", counted, (x, "unused"))
            first, second = rpc.rpc_sync("w1", lambda a, b: (a * a, counted(b * b, "second")), (x, y))
            autograd.backward(context_id, [first.sum()])
            assert set(autograd.get_gradients(context_id)) == {x} and not all_counts(3)
            autograd.backward(context_id, [second.sum()])
            assert [autograd.get_gradients(context_id)[t].tolist() for t in (x, y)] == [[2, 4], [6, 8]]

    on_first(3, main)


def test_each_node_and_hook_of_a_diamond_runs_once_with_the_whole_gradient():
    def main():
        x, seen = leaf(1, 2), []
        x.register_hook(lambda gradient: seen.append(("leaf", gradient.tolist())))
        x.register_post_accumulate_grad_hook(lambda tensor: seen.append(("after", tensor.grad.tolist())))

        def loss():
            top = counted(x * 2, "top")
            top.register_hook(lambda gradient: seen.append(("top", gradient.tolist())))
            shared = rpc.remote("w1", counted, (top, "shared"))
            left = rpc.rpc_sync("w2", lambda rref: rref.to_here() * 10, (shared,))
            return (left + shared.to_here() * 100 + top).sum()

        assert gradients(loss, x)[0].tolist() == [222, 222]
        assert seen == [("top", [111, 111]), ("leaf", [222, 222]), ("after", [222, 222])]
        assert all_counts(3) == {"top": 1, "shared": 1}

    on_first(3, main)


def test_the_pass_asks_about_a_long_graph_and_foresees_a_short_one_on_the_same_worker():
    def scaled(tensor, times):
        for _ in range(times):
            tensor = tensor * 1.01
        return counted(tensor, times)

    def main():
        x = leaf(1)

        def loss():
            short = rpc.rpc_sync("w1", scaled, (x, 1))
            long = rpc.rpc_sync("w1", scaled, (rpc.rpc_sync("w2", scaled, (short, 2)), 100))
            assert len(_contexts.current().dependencies) == 2
            return (rpc.rpc_sync("w1", scaled, (long, 3)) + short).sum()

        assert gradients(loss, x)[0].item() == pytest.approx(1.01**106 + 1.01)
        assert all_counts(3) == {1: 1, 2: 1, 3: 1, 100: 1}

    on_first(3, main)


def test_gradients_add_up_in_a_context_and_a_freed_graph_is_an_error():
    def main():
        x = leaf(1, 2)
        with autograd.context() as context_id:
            loss = rpc.rpc_sync("w1", torch.square, (x,)).sum()
            autograd.backward(context_id, [loss], retain_graph=True)
            first = autograd.get_gradients(context_id)[x]
            autograd.backward(context_id, [loss])
            assert (first.tolist(), autograd.get_gradients(context_id)[x].tolist()) == ([2, 4], [4, 8])
            with pytest.raises(shoal.Error, match="backward through the graph a second time"):
                autograd.backward(context_id, [loss])

    on_first(2, main)


def test_no_two_gradients_share_memory():
    def main():
        x, y = leaf(1, 2), leaf(3, 4)
        first, second = gradients(lambda: (rpc.rpc_sync("w1", echo, (x + y,)) * 3).sum(), x, y)
        first.zero_()
        return second.tolist()

    assert on_first(2, main) == [3, 3]


def test_concurrent_passes_over_shared_parameters_do_not_mix():
    def main():
        remote = rpc.remote("w1", seeded, (0, nn.Linear, 3, 3))
        weight, local = rpc.remote("w1", lambda r: r.local_value().weight, (remote,)), leaf(1, 2, 3)

        def train(seed):
            x = torch.randn(3, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
            reference = seeded(0, nn.Linear, 3, 3)
            expected = torch.autograd.grad(reference(reference(x * local)).sum(), [local, reference.weight])
            with autograd.context() as context_id:
                forward = remote.rpc_sync().forward
                autograd.backward(context_id, [forward(forward(x * local)).sum()])
                same((autograd.get_gradients(context_id)[local], gradient_of(context_id, weight)), expected)

        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            list(pool.map(train, range(200)))

    on_first(2, main, num_worker_threads=2)


def test_sparse_gradients_stay_sparse_and_add_to_dense_ones():
    def main():
        table, ids = seeded(0, nn.Embedding, 10, 2, sparse=True), torch.tensor([1, 7, 1])
        (expected,) = torch.autograd.grad(table(ids).square().sum(), table.weight)

        def looked_up():
            return rpc.rpc_sync("w1", table, (ids,)).square().sum()

        (gradient,) = gradients(looked_up, table.weight)
        assert gradient.is_sparse
        same(gradient.to_dense(), expected.to_dense())
        with autograd.context() as context_id:
            autograd.backward(context_id, [looked_up()])
            autograd.backward(context_id, [table.weight.sum()])
            same(autograd.get_gradients(context_id)[table.weight], expected.to_dense() + 1)

    on_first(2, main)


def test_a_function_that_gives_no_gradient_leaves_none():
    class Blocking(torch.autograd.Function):
        forward = staticmethod(lambda ctx, a, b: a + b)
        backward = staticmethod(lambda ctx, gradient: (gradient, None))

    def main():
        x, y = leaf(1), leaf(2)
        return gradients(lambda: Blocking.apply(*rpc.rpc_sync("w1", echo, ((x, y),))).sum(), x, y)

    assert on_first(2, main) == [torch.ones(1), None]


@functools.cache
def block(worker):
    return seeded(worker, nn.Linear, 3, 3), leaf(1, 2, 3)


def checkpointed(x, worker, reentrant, call):
    """A block with a parameter, a plain leaf and a call inside."""

    def inside(x):
        layer, scale = block(worker)
        counts["forward"] += 1
        return call(2, torch.sin, (layer(x).tanh() * scale,)).square()

    return checkpoint(inside, x, use_reentrant=reentrant)


def block_gradients(context_id, worker):
    layer, scale = block(worker)
    assert layer.weight.grad is None and scale.grad is None
    return [autograd.get_gradients(context_id)[tensor] for tensor in (layer.weight, scale)]


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_works_on_any_worker_and_around_a_call(reentrant):
    def loss(x, call):
        return call(1, checkpointed, (checkpointed(x, 0, reentrant, call), 1, reentrant, call)).sum()

    def main():
        x = leaf(0.1, 0.2, 0.3)
        with autograd.context() as context_id:
            autograd.backward(context_id, [loss(x, rpc.rpc_sync)])
            actual = [rpc.rpc_sync(worker, block_gradients, (context_id, worker)) for worker in (0, 1)]
            found = autograd.get_gradients(context_id)
        assert all_counts(3) == {"forward": 4} and len(found) == 4
        loss(x, lambda _, function, args: function(*args)).backward()
        same(found[x], x.grad)
        same(actual, [[block(worker)[0].weight.grad, block(worker)[1].grad] for worker in (0, 1)])

    on_first(3, main)


def test_no_grad_reaches_the_callee_and_cuts_the_graph():
    def main():
        x = leaf(1, 2)
        with autograd.context() as context_id:
            tracked = rpc.remote("w1", torch.square, (x,))
            with torch.no_grad():
                assert not rpc.rpc_sync("w1", rpc.rpc_sync, ("w0", torch.is_grad_enabled))
                kept = rpc.remote("w1", torch.square, (x,))
                cut = [rpc.rpc_async("w1", echo, (x,)).wait(), tracked.to_here()]
            assert not any(tensor.requires_grad for tensor in [*cut, kept.to_here()])
            assert rpc.rpc_sync("w1", torch.is_grad_enabled)
            autograd.backward(context_id, [(kept.to_here() * x).sum()])
            return autograd.get_gradients(context_id)[x].tolist()

    assert on_first(2, main) == [1, 4]


def test_a_module_sent_inside_a_context_has_leaf_parameters_that_train_where_they_land():
    def main():
        with autograd.context():
            remote = rpc.remote("w1", echo, (seeded(0, nn.Linear, 2, 1),))
            weight = rpc.remote("w1", lambda r: r.local_value().weight, (remote,))
            assert isinstance(weight.to_here(), nn.Parameter)
        with autograd.context() as context_id:
            autograd.backward(context_id, [remote.rpc_sync().forward(leaf(1, 2)).sum()])
            return gradient_of(context_id, weight).tolist()

    assert on_first(2, main) == [[1, 2]]


def test_an_rref_starts_the_pass_on_its_owner():
    def main():
        x = leaf(1, 2)
        with autograd.context() as context_id:
            rpc.remote("w1", lambda t: t.square().sum(), (x,)).backward(context_id)
            rpc.RRef(rpc.rpc_sync("w1", torch.sum, (x,))).backward(context_id)
            return autograd.get_gradients(context_id)[x].tolist()

    assert on_first(2, main) == [3, 5]


def test_a_local_backward_beside_a_context_still_fills_grad():
    def main():
        x = leaf(1, 2)
        with autograd.context() as context_id:
            squared = x * x
            autograd.backward(context_id, [rpc.rpc_sync("w1", torch.sum, (squared,))], retain_graph=True)
            (squared * 10).sum().backward()
            return autograd.get_gradients(context_id)[x].tolist(), x.grad.tolist()

    assert on_first(2, main) == ([2, 4], [20, 40])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_tensor_that_gradients_cannot_follow_is_refused():
    def main():
        nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], requires_grad=True)
        with autograd.context(), pytest.raises(TypeError, match="Gradients cannot follow a nested tensor"):
            rpc.rpc_sync("w1", echo, (nested,))

    on_first(2, main)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_result_that_gradients_cannot_follow_is_refused_unless_none_are_wanted():
    def nested():
        return torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], requires_grad=True)

    def main():
        with autograd.context():
            kept = rpc.remote("w1", nested)
            for fetch in lambda: rpc.rpc_sync("w1", nested), kept.to_here:
                with pytest.raises(TypeError, match="Gradients cannot follow a nested tensor"):
                    fetch()
                with torch.no_grad():
                    assert fetch().is_nested

    on_first(2, main)


def note_threads():
    counts["threads"] = ctypes.CDLL("libgomp.so.1").omp_get_max_threads()  # asking torch would set it


def test_a_pass_computes_with_as_many_threads_as_torch_was_told():
    def main():
        rpc.rpc_sync("w1", torch.set_num_threads, (3,))
        gradients(lambda: rpc.rpc_sync("w1", counted, (leaf(1), "", note_threads)).sum())
        return all_counts(2)["threads"]

    assert on_first(2, main) == 3
