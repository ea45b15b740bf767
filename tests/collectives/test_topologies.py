"""Plans on made-up topologies: many ranks on a host, several NUMA nodes, and hosts of different sizes."""

import dataclasses
import math
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal._collectives import costs, host_costs
from shoal._collectives.host_costs import two_sockets
from shoal._collectives.plan import PEER
from shoal._collectives.planner import make_plan
from shoal._collectives.simulator import prove
from shoal._collectives.topology import Topology
from shoal._core import engine
from shoal._signature import Signature

ROOTED = ["broadcast", "reduce"]
WITH_BLOCKS = ["all_gather", "reduce_scatter"]
KINDS = ["all_reduce", *ROOTED, *WITH_BLOCKS]
MIB = 1 << 20


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


@st.composite
def topologies(draw):
    """Neighbouring ranks need not share a host or a NUMA node."""
    domains = st.dictionaries(st.sampled_from([None, 0, 1, 2, 3, 4]), st.sampled_from([1, 1, 2, 3, 5]), min_size=1)
    hosts = draw(st.lists(domains, min_size=1, max_size=3)) + [{0: 1}] * draw(st.sampled_from([0, 0, 0, 1, 9]))
    places = [(host, node) for host, nodes in enumerate(hosts) for node, ranks in nodes.items() for _ in range(ranks)]
    places, crowded = draw(st.permutations(places)), draw(st.sets(st.integers(0, 5)))
    ranks = [rank for rank, (host, _) in enumerate(places) if host in crowded]
    return Topology.of(*zip(*places, strict=True), ranks)


def call_of(kind, size, nbytes, dtype="float32", root=0):
    """`nbytes` is that of the whole tensor."""
    itemsize = 4 if dtype == "float32" else 2
    counts = (-(-nbytes // itemsize // size),) * size if kind in WITH_BLOCKS else (nbytes // itemsize,)
    return Signature(kind, dtype, itemsize, counts, "avg" if "reduce" in kind else "", root if kind in ROOTED else -1)


def traffic(topology, call):
    """The bytes from each rank to each."""
    sent = Counter()
    for rank in range(topology.size):
        plan = make_plan(topology, rank, call)
        for step in (step for stage in plan.body for step in stage if step.target.where == PEER):
            sent[rank, step.target.number] += costs.bytes_in_all_passes(step, plan.stride)
    return sent


@seeded(150)
@given(
    topologies(),
    st.sampled_from(KINDS),
    st.sampled_from([0, 4, 600, 3000, 18_000, 70_004, 700_004]),
    st.sampled_from(["float32", "bfloat16"]),
    st.data(),
)
def test_a_plan_is_right_on_any_topology(topology, kind, nbytes, dtype, data):
    ranks = st.integers(0, topology.size - 1)
    call = call_of(kind, topology.size, nbytes, dtype, data.draw(ranks))
    prove(topology, [call] * topology.size, slow=data.draw(ranks), in_place=data.draw(st.booleans()))


@seeded(60)
@given(st.lists(st.integers(0, 3), min_size=3, max_size=24), st.sampled_from(KINDS), st.data())
def test_large_data_enters_or_leaves_each_numa_node_once(nodes, kind, data):
    size = len(nodes)
    call = call_of(kind, size, 8 * MIB, root=data.draw(st.integers(0, size - 1)))
    directions = 2 if kind == "all_reduce" else 1
    crossing = host_costs.count(Topology.of([0] * size, nodes), call).crossing_bytes
    assert crossing == directions * (len(set(nodes)) - 1) * call.nbytes


def test_of_16_bit_floats_half_of_each_input_crosses_between_sockets_and_the_result_once():
    call = call_of("all_reduce", 16, 8 * MIB, "bfloat16")
    assert host_costs.count(two_sockets(16), call).crossing_bytes == (16 // 2 + 1) * call.nbytes


@pytest.mark.parametrize("kind", ["all_reduce", *WITH_BLOCKS])
@pytest.mark.parametrize("sizes", [(8, 8, 1), (1, 16), (8, 7, 3), (1, 8, 1, 1, 8), (*[4] * 9, 1)], ids=str)
def test_on_uneven_hosts_the_ranks_of_a_host_share_its_network_traffic(kind, sizes):
    hosts = [host for host, ranks in enumerate(sizes) for _ in range(ranks)]
    topology, load = Topology.of(hosts), Counter()
    call = call_of(kind, len(hosts), 8 * MIB)
    block = call.nbytes // len(hosts) if kind in WITH_BLOCKS else 0  # one is not divided among ranks
    for (sender, receiver), nbytes in traffic(topology, call).items():
        if hosts[sender] != hosts[receiver]:
            load.update({sender: nbytes, receiver: nbytes})
    for host in topology.hosts:
        loads = [load[rank] for rank in host]
        assert max(loads) <= 1.25 * sum(loads) / len(host) + block, loads


@pytest.mark.parametrize("kind", ["barrier", *KINDS])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_small_calls_take_logarithmic_depth_where_each_rank_has_a_core(kind, dtype):
    for size in 16, 64:
        call = Signature(kind) if kind == "barrier" else call_of(kind, size, 4, dtype, root=size - 1)
        for topology in two_sockets(size), Topology.of([0] * size):
            assert host_costs.count(topology, call).depth <= 4 * math.log2(size)


def test_a_crowded_host_keeps_the_star_and_the_other_hosts_their_trees():
    topology = Topology.of([0] * 16 + [1] * 16, [0, 1] * 16, crowded=range(16))
    pairs = traffic(topology, Signature("barrier"))
    assert {pair for pair in pairs if 0 < pair[0] < 16} == {(rank, 0) for rank in range(1, 16)}
    assert sum(sender == 16 for sender, _ in pairs) < 8


@pytest.mark.parametrize("kind", ROOTED)
@pytest.mark.parametrize("size", [3, 8, 21])
def test_a_small_rooted_call_takes_the_messages_of_a_barrier_and_no_more(kind, size):
    def messages(topology, call):
        plans = [make_plan(topology, rank, call) for rank in range(size)]
        return [sorted(s.target for t in (*p.opening, *p.body) for s in t if s.target.where == PEER) for p in plans]

    for topology in two_sockets(size), dataclasses.replace(two_sockets(size), crowded=frozenset(range(size))):
        for root in 0, size - 1:
            call = call_of(kind, size, 1024, root=root)
            assert messages(topology, call) == messages(topology, Signature("barrier"))


def test_the_depth_of_a_star_counts_every_message_of_its_leader():
    star = Topology.of([0] * 64, crowded=range(64))
    assert host_costs.count(star, Signature("barrier")).depth == 1 + 63 + 63 + 1


def test_a_broadcast_to_64_ranks_is_written_once_on_each_socket():
    call = call_of("broadcast", 64, 64 * MIB)
    assert host_costs.count(Topology.of([0] * 64), call).copied_bytes == 64 * MIB
    assert host_costs.count(two_sockets(64), call).copied_bytes == 2 * 64 * MIB  # the relay also keeps a copy


def test_with_64_ranks_on_two_sockets_the_buffers_of_a_rank_stay_under_64_mib():
    calls = [*host_costs.examples(64).values(), *(call_of(kind, 64, 16 << 30, "bfloat16") for kind in KINDS)]
    calls += [Signature(kind, "uint8", 1, (1 << 30,), root=5) for kind in ("gather", "scatter")]
    all_links = 63 * engine.link_bytes(64) // 2
    for call in calls:
        plans = [make_plan(two_sockets(64), rank, call) for rank in (0, 5, 32, 63)]
        assert all_links + engine.BOARD_BYTES + max(map(host_costs.bytes_in_flight, plans)) < 64 * MIB, call.kind
