"""The simulator proves every plan, and finds the flaw in a broken one."""

import dataclasses
import gc
import random
import subprocess
import sys

import pytest
from msgspec.structs import replace

from shoal._collectives import costs, host_costs
from shoal._collectives.plan import PEER, Builder, buffer, peer, scratch
from shoal._collectives.planner import make_plan
from shoal._collectives.simulator import prove
from shoal._collectives.symbolic import Flaw
from shoal._collectives.topology import Topology
from shoal._signature import Signature

WITH_ONE_BLOCK = ["barrier", "all_reduce", "broadcast", "reduce", "gather", "scatter"]
WITH_A_BLOCK_FOR_EACH = ["all_gather", "reduce_scatter", "all_to_all"]
KINDS = WITH_ONE_BLOCK + WITH_A_BLOCK_FOR_EACH
LAYOUTS = ["one host", "a host each", "pairs", "uneven", "two sockets"]
AMOUNTS = ["nothing", "little", "a pass", "many passes"]


@pytest.fixture(autouse=True)
def _without_collections():
    """The collector would walk the millions of steps again and again."""
    gc.disable()
    yield
    gc.enable()


def topology_of(layout, size):
    chance = random.Random(size)
    if layout == "uneven":
        weights = [chance.uniform(1, 4) for _ in range(max(2, size // chance.randint(3, 6)))]
        hosts = chance.choices(range(len(weights)), weights, k=size)
        nodes = chance.choices([0, 1, None], [4, 4, 1], k=size) if size % 2 else ()
        return Topology.of(hosts, nodes, (rank for rank in range(size) if hosts[rank] % 3 == 1))
    if layout == "two sockets":
        return Topology.of([0] * size, (2 * rank // size for rank in range(size)))
    return Topology.of(rank // {"one host": size, "a host each": 1, "pairs": 2}[layout] for rank in range(size))


def calls_of(kind, topology, amount, chance):
    size = topology.size
    op = chance.choice(["sum", "avg"]) if "reduce" in kind else ""
    root = chance.randrange(size) if kind in ("broadcast", "reduce", "gather", "scatter") else -1
    dtype, itemsize = chance.choice([("float64", 8), ("bfloat16", 2)])

    def call(counts):
        return Signature(kind, dtype, itemsize, tuple(counts), op, root)

    if kind == "barrier":
        return [Signature(kind)] * size
    large = make_plan(topology, 0, call([1 << 30] * {"all_to_all": 2 * size}.get(kind, size)))
    most = {
        "nothing": 0,
        "little": 9,
        "a pass": large.stride // itemsize,
        "many passes": (large.lanes + 1) * large.stride // itemsize + 3,
    }[amount]

    def some():
        return chance.choice([0, most, chance.randint(0, most)])

    if kind == "all_to_all":
        table = [[some() for _ in range(size)] for _ in range(size)]
        return [call([*table[rank], *(row[rank] for row in table)]) for rank in range(size)]
    return [call([most] if kind in WITH_ONE_BLOCK else [most, *(some() for _ in range(size - 1))])] * size


def check(kind, layout, size, amount):
    chance, topology = random.Random(f"{kind} {layout} {size} {amount}"), topology_of(layout, size)
    try:
        calls = calls_of(kind, topology, amount, chance)
        prove(topology, calls, slow=chance.choice([0, chance.randrange(size)]), in_place=chance.random() < 0.5)
    except Flaw as flaw:
        flaw.add_note(f"{kind} of {amount} on {topology}")
        raise


@pytest.mark.parametrize("kind", KINDS)
def test_every_plan_is_right_for_1_to_64_ranks(kind):
    for size in range(1, 65):
        if size < 7:
            for layout in LAYOUTS:
                for amount in AMOUNTS:
                    check(kind, layout, size, amount)
        else:  # the layouts and amounts take turns here, and the long test has them all
            amounts = AMOUNTS[1:] if size < 20 else AMOUNTS[1:3]
            check(
                kind,
                LAYOUTS[size % 5] if size % 3 == 0 else "uneven",
                size,
                amounts[size // 3 % len(amounts)],
            )


@pytest.mark.parametrize("kind", WITH_ONE_BLOCK)
def test_a_plan_with_one_block_is_right_for_1024_ranks_on_uneven_hosts(kind):
    check(kind, "uneven", 1024, "little" if kind == "all_reduce" else "a pass")


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_plan_is_right_for_7_to_64_ranks_in_every_layout_and_amount(kind, layout):
    for size in range(7, 65):
        for amount in AMOUNTS:
            check(kind, layout, size, amount)


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", ["uneven", "a host each"])
def test_every_plan_is_right_for_1024_ranks(kind, layout):
    for amount in ["little", "many passes" if kind in WITH_ONE_BLOCK else "a pass"]:
        check(kind, layout, 1024, amount)


@pytest.mark.parametrize("size", [2, 3, 11])
def test_no_rank_returns_from_an_all_to_all_in_which_one_pair_disagrees(size):
    calls = [Signature("all_to_all", "uint8", 1, (5,) * 2 * size)] * size
    calls[0] = replace(calls[0], counts=(5, 6, *calls[0].counts[2:]))
    with pytest.raises(Flaw, match=f"ranks 0-{size - 1} would wait"):
        prove(topology_of("pairs", size), calls)


def each_step(change):
    def broken(plan):
        return dataclasses.replace(plan, body=[[change(step) for step in stage] for stage in plan.body])

    return broken


def with_body(change):
    return lambda plan: dataclasses.replace(plan, body=change(plan.body))


def in_two_steps(_):
    builder = Builder()
    for other in 1, 2:
        builder.step(peer(other), [buffer(0)], 64, 64)
    for other in 1, 2:
        builder.next_stage()
        builder.step(buffer(0), [buffer(0), peer(other)], 64, 64)
    return builder.plan(64)


def local(place):
    return scratch(0) if place.where != PEER else place


SMALL = Signature("all_reduce", "float32", 4, (16,), "avg")
LARGE = Signature("all_reduce", "float32", 4, (1 << 20,), "sum")
BROADCAST = Signature("broadcast", "float32", 4, (1 << 22,), root=1)
# The flaw, the call, what is done to a plan, and whether that is done on all ranks or on rank 0.
BREAKAGES = [
    ("ranks 0-2 would wait for ever", SMALL, with_body(lambda body: body[::-1]), True),
    ("ranks 1-2 would wait for ever", SMALL, with_body(lambda body: body[1:]), False),
    ("rank 0 never takes a chunk", SMALL, with_body(lambda body: body[:1]), False),
    ("would wait for ever", SMALL, each_step(lambda s: s._replace(nbytes=60)), False),
    ("the same chunk twice", SMALL, with_body(lambda body: [body[0] * 2, *body[1:]]), True),
    ("depend on each other", SMALL, with_body(lambda body: [body[0] + body[1]]), False),
    ("different bits", SMALL, each_step(lambda s: s._replace(sources=s.sources[::-1])), False),
    ("rank 0 is wrong from byte 0", SMALL, each_step(lambda s: s._replace(divisor=1)), False),
    ("is wrong from byte 60", SMALL, each_step(lambda s: s._replace(nbytes=60)), True),
    ("a part of an element", SMALL, each_step(lambda s: s._replace(nbytes=62)), True),
    (
        "reaches byte 72 of a buffer of 64",
        SMALL,
        each_step(
            lambda s: s._replace(target=buffer(0, 64), nbytes=8) if s.target.where != PEER else s._replace(nbytes=8)
        ),
        True,
    ),
    (
        "counts a rank twice",
        SMALL,
        with_body(lambda body: [*body, [body[1][0]._replace(sources=(buffer(0),) * 2)]]),
        False,
    ),
    (
        "nothing has written",
        SMALL,
        each_step(lambda s: s._replace(sources=tuple(map(local, s.sources)))),
        False,
    ),
    (
        "rounded more than once",
        replace(SMALL, dtype="float16", itemsize=2, counts=(32,), op="sum"),
        in_two_steps,
        False,
    ),
    (
        "reaches into the next pass",
        LARGE,
        lambda plan: dataclasses.replace(plan, stride=plan.stride - 64),
        True,
    ),
    ("is wrong from byte", LARGE, lambda plan: dataclasses.replace(plan, stride=plan.stride + 64), True),
    ("has not asked for", BROADCAST, lambda plan: dataclasses.replace(plan, paced=False), True),
    (
        "before it has heard from all",
        replace(BROADCAST, counts=(1 << 16,)),
        lambda plan: dataclasses.replace(plan, opening=[], paced=False),
        True,
    ),
]


@pytest.mark.parametrize(("flaw", "call", "damage", "everywhere"), BREAKAGES, ids=[row[0] for row in BREAKAGES])
def test_the_simulator_finds_the_flaw_in_a_broken_plan(flaw, call, damage, everywhere):
    topology = topology_of("one host", 3)
    plans = [make_plan(topology, rank, call) for rank in range(3)]
    prove(topology, [call] * 3, plans)
    with pytest.raises(Flaw, match=flaw):
        prove(
            topology,
            [call] * 3,
            [damage(p) if everywhere or rank == 0 else p for rank, p in enumerate(plans)],
        )


@pytest.mark.parametrize("size", [16, 128, pytest.param(1024, marks=[pytest.mark.long, pytest.mark.timeout(900)])])
def test_the_costs_read_from_a_few_plans_are_those_of_the_whole_simulation(size):
    topology = Topology.of(rank // 8 for rank in range(size))
    for call in costs.examples(size).values():
        call = replace(call, counts=tuple(-(-count // 32) for count in call.counts))
        assert costs.estimate(topology, call) == costs.worst(prove(topology, [call] * size)), call.kind


def test_an_all_reduce_of_16384_ranks_takes_few_rounds_and_connections_and_sends_the_data_twice():
    cost = costs.estimate(Topology.of(rank // 8 for rank in range(16384)), costs.examples(16384)["all_reduce 64 MiB"])
    assert cost.rounds <= 2 * 14
    assert cost.connections <= 3 * 14
    assert cost.sent_bytes == pytest.approx(2 * (64 << 20), rel=0.01)


@pytest.mark.long
def test_the_simulator_prints_the_costs_of_large_jobs():
    text = subprocess.check_output([sys.executable, "-m", "shoal._collectives.simulator"], text=True)
    assert text.startswith(host_costs.report())
    assert text.count("\n  1,024 ") == text.count("\n  16,384 ") == len(costs.examples(8))
