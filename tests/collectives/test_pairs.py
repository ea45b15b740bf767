"""The plans of two ranks."""

import itertools

import pytest

from shoal._collectives.simulator import prove
from shoal._collectives.symbolic import Flaw
from shoal._collectives.topology import SMALL_BYTES, Topology
from shoal._signature import Signature

SIZES = [0, 5, SMALL_BYTES, SMALL_BYTES + 1, 20 * SMALL_BYTES + 3]
TOPOLOGIES = [Topology.of([0, 0]), Topology.of([0, 1])]


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_an_all_to_all_is_right_if_the_ranks_agree_and_ends_on_neither_if_they_do_not(topology):
    for sent, expected, back, own in itertools.product(SIZES, SIZES, SIZES, [3, SIZES[-1]]):
        counts = (own, sent, own, back), (back, 1, expected, 1)
        calls = [Signature("all_to_all", "uint8", 1, each) for each in counts]
        if sent == expected:
            prove(topology, calls, slow=own % 2)
        else:
            with pytest.raises(Flaw, match="ranks 0-1 would wait"):
                prove(topology, calls)


@pytest.mark.parametrize(
    "kind", ["all_reduce", "broadcast", "reduce", "gather", "scatter", "all_gather", "reduce_scatter", "all_to_all"]
)
def test_small_data_takes_one_round(kind):
    blocks = {"all_gather": 2, "reduce_scatter": 2, "all_to_all": 4}.get(kind, 1)
    call = Signature(kind, "uint8", 1, (64 << 10,) * blocks, root=0)
    assert [cost.rounds for cost in prove(TOPOLOGIES[0], [call] * 2)] == [1, 1]
