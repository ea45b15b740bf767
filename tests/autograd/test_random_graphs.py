"""Random programs over three workers give the gradients of one process, and run each node as often."""

import collections
import functools
import random

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shoal import autograd, rpc
from tests.autograd.tools import all_counts, counted, counts, same
from tests.rpc.workers import on_first

WORKERS, WEIGHTS = 3, 2
OPERATIONS = {
    "add": lambda a, b: [a + b],
    "mul": lambda a, b: [torch.tanh(a) * b],
    "halves": lambda a, b: [half.repeat(2) for half in (a - b).chunk(2)],
    "detach": lambda a, b: [a.detach() * b],
    "in place": lambda a, b: [a.clone().mul_(2).add_(b)],
    "constant": lambda a, b: [a.detach() + 1],
}

WAYS = ["sync", "async", "remote", "fetched twice"] * 2 + ["no_grad"]


def draw_program(chance, depth):
    """A list of steps, and the places of the results. Each step adds values, and place 0 is the latest."""

    def places(count):
        return [chance.choice([0, 0, 1, 1, 2, 3, chance.randrange(30)]) for _ in range(count)]

    def step():
        kind = chance.choice(["weight", "operation", "operation"] + ["call"] * depth)
        if kind == "weight":
            return kind, chance.randrange(WEIGHTS)
        if kind == "operation":
            return chance.choice(sorted(OPERATIONS)), *places(2)
        arguments = places(chance.randint(1, 3))
        return (
            kind,
            chance.choice(WAYS),
            chance.randrange(WORKERS),
            arguments,
            draw_program(chance, depth - 1),
        )

    steps = [step() for _ in range(chance.randint(2, 3 + 2 * depth))]
    # It ends by mixing in a weight, so that a loss seldom depends on its own worker alone.
    ending = [("add", 0, chance.randint(1, 4)), ("weight", chance.randrange(WEIGHTS)), ("mul", 0, 1)]
    return steps + ending, places(chance.randint(1, 3))


@functools.cache
def weight(worker, number):
    generator = torch.Generator().manual_seed(10 * worker + number)
    tensor = torch.randn(4, dtype=torch.float64, generator=generator)
    tensor = torch.nn.Parameter(tensor) if number else tensor.requires_grad_()
    tensor.register_hook(lambda _: counts.update([f"weight {worker} {number}"]))
    return tensor


def evaluate(program, inputs, worker, spread, path):
    steps, results = program
    values = list(inputs["values"])

    def at(place):
        return values[-1 - place % len(values)]

    for number, (kind, *details) in enumerate(steps):
        name = f"{path}/{number}"
        if kind == "weight":
            values.append(weight(worker, *details))
        elif kind == "call":
            way, callee, arguments, inner = details
            call = inner, {"values": [at(place) for place in arguments]}, callee, spread, name
            values += (call_remotely if spread else call_here)(way, callee, call)
        else:
            values += [counted(value, name) for value in OPERATIONS[kind](*map(at, details))]
    return [at(place) for place in results]


def call_remotely(way, callee, call):
    if way == "no_grad":
        with torch.no_grad():
            return [value.detach() for value in rpc.rpc_sync(callee, evaluate, call)]
    if way == "sync":
        return rpc.rpc_sync(callee, evaluate, call)
    if way == "async":
        return rpc.rpc_async(callee, evaluate, call).wait()
    rref = rpc.remote(callee, evaluate, call)
    return rref.to_here() if way == "remote" else rref.to_here() + rref.to_here()


def call_here(way, callee, call):
    values = evaluate(*call)
    if way == "no_grad":
        return [value.detach() for value in values]
    return values + values if way == "fetched twice" else values


def loss_of(program, spread):
    results = evaluate(program, {"values": [weight(0, 0), weight(0, 1)]}, 0, spread, "")
    return sum((number + 1) * result.sin().sum() for number, result in enumerate(results)) + weight(0, 0).sum()


def gradients_here(context_id):
    try:
        gradients = autograd.get_gradients(context_id)
    except RuntimeError:
        gradients = {}
    tensors = [weight(rpc.get_worker_info().id, number) for number in range(WEIGHTS)]
    assert all(tensor.grad is None for tensor in tensors)
    return [gradients.get(tensor) for tensor in tensors]


def seeded():
    """pytest's profile does not reach a worker."""
    return settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


def clear_counts(size):
    for worker in range(size):
        rpc.rpc_sync(worker, clear_own_counts)


def clear_own_counts():
    counts.clear()


def test_random_graphs_have_the_gradients_of_one_process():
    def main():
        everything = [weight(worker, number) for worker in range(WORKERS) for number in range(WEIGHTS)]
        reached = collections.Counter()

        @settings(seeded(), max_examples=80)
        @given(st.integers(0, 1 << 32))
        def check(seed):
            program = draw_program(random.Random(seed), depth=3)
            clear_counts(WORKERS)
            expected = torch.autograd.grad(local := loss_of(program, False), everything, allow_unused=True)
            expected_counts = all_counts(1)
            clear_counts(WORKERS)
            with autograd.context() as context_id:
                autograd.backward(context_id, [loss := loss_of(program, True)])
                actual = [g for w in range(WORKERS) for g in rpc.rpc_sync(w, gradients_here, (context_id,))]
            same(loss, local)
            same(actual, list(expected))
            assert all_counts(WORKERS) == expected_counts
            reached[len({n // WEIGHTS for n, gradient in enumerate(actual) if gradient is not None})] += 1

        check()
        return reached

    reached = on_first(WORKERS, main)
    assert reached[2] >= 10 and reached[3] >= 10, f"too few of the graphs span workers: {reached}"
