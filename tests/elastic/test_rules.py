"""The parts that do no I/O: the order of samples, who holds what, and the roll call."""

import collections
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.checkpoint._manifest import DTYPES
from shoal.checkpoint._plan import Extras, Holdings
from shoal.elastic import _layout
from shoal.elastic._batches import Batches, Order
from shoal.elastic._copies import Stamp
from shoal.elastic._layout import Need
from shoal.elastic._roll_call import History, Holding, Report, decide

ORDER = [[0, 2], [4, 1], [3], [0, 4], [2, 1], [3]]
HOSTS = st.lists(st.sampled_from("abcd"), min_size=2, max_size=9)


@given(st.integers(1, 40), st.integers(1, 12), st.integers(0, 2**64 - 1), st.booleans(), st.randoms())
def test_each_sample_counts_once_an_epoch_and_equally_however_the_world_changes(samples, batch, seed, shuffle, chance):
    order = Order(samples, batch, 2, seed, shuffle, drop_last=False)
    expected = [each.tolist() for each in order.batches_from(0)]
    for step, whole in enumerate(expected):
        size, weights = chance.randint(1, 6), collections.Counter()
        for rank in range(size):
            batches = Batches(order, rank, size, lambda _, step=step: step)
            share, *rest = batches
            assert len(batches) == len(expected) == step + 1 + len(rest)
            weights.update({sample: batches.weight(step) / len(share) / size for sample in share})
        assert weights == pytest.approx(dict.fromkeys(whole, 1 / len(whole)))
    seen = list(itertools.chain(*expected))
    assert sorted(seen[:samples]) == sorted(seen[samples:]) == list(range(samples))


def test_the_order_is_the_same_in_every_release_and_differs_by_epoch_and_seed():
    def order(seed, **options):
        return [each.tolist() for each in Order(5, 2, 2, seed, **{"shuffle": True, **options}).batches_from(0)]

    assert order(0, drop_last=False) == ORDER
    assert order(0, drop_last=True) == [batch for batch in ORDER if len(batch) == 2] != order(1, drop_last=True)
    assert order(0, shuffle=False, drop_last=True) == [[0, 1], [2, 3]] * 2


@given(HOSTS)
def test_each_rank_holds_for_one_other_on_another_host_unless_its_host_has_the_majority(hosts):
    holders = _layout.holders(hosts)
    assert sorted(holders) == list(range(len(hosts)))
    for rank, holder in enumerate(holders):
        assert holder != rank and (hosts[holder] != hosts[rank] or 2 * hosts.count(hosts[rank]) > len(hosts))


@given(HOSTS, st.data())
def test_no_part_is_lost_with_one_rank_or_a_minority_host_and_pieces_lie_aligned_and_apart(hosts, data):
    ranks = range(len(hosts))
    tensors = st.tuples(
        st.sets(st.sampled_from(ranks), min_size=1), st.sampled_from(sorted(DTYPES)), st.integers(1, 70)
    )
    tensors = data.draw(st.lists(tensors, max_size=6))
    sections = [
        (
            Holdings([], {}, {}),
            Holdings(
                [
                    (str(n), (n,), False, dtype, (length,), False, False, [(((0,), (length,)), n, None)], Extras())
                    for n, (owners, dtype, length) in enumerate(tensors)
                    if rank in owners
                ],
                {},
                {},
            ),
        )
        for rank in ranks
    ]
    layouts, needs = _layout.plan(sections, hosts)
    holders = _layout.holders(hosts)

    def is_left(number, alive):
        return any(
            r in alive or (str(number) in layouts[r].sent_keys and holders[r] in alive) for r in tensors[number][0]
        )

    minorities = [{r for r in ranks if hosts[r] == host} for host in hosts if 2 * hosts.count(host) <= len(hosts)]
    for lost in [*({rank} for rank in ranks), *minorities]:
        assert all(is_left(number, set(ranks) - lost) for number in range(len(tensors)))
    alive = data.draw(st.sets(st.sampled_from(ranks)))
    missing = _layout.missing(needs, alive, [rank for rank in ranks if holders[rank] in alive])
    assert bool(missing) != all(is_left(number, alive) for number in range(len(tensors)))
    for layout in layouts:
        end = 0
        for number, offset in sorted(layout.offsets.items(), key=lambda pair: pair[1]):
            itemsize = DTYPES[tensors[number][1]][0]
            assert offset >= end and offset % itemsize == 0
            end = offset + itemsize * tensors[number][2]
            assert end <= (layout.sent_size if str(number) in layout.sent_keys else layout.size)


def test_ranks_whose_shards_of_a_tensor_are_empty_are_not_needed_for_it():
    def holdings(*boxes):
        offers = [(box, 0, None) for box in boxes]
        return Holdings([], {}, {}), Holdings(
            [("a", ("a",), False, "int8", (1,), False, False, offers, Extras())], {}, {}
        )

    _, needs = _layout.plan([holdings(((0,), (1,))), holdings(), holdings()], "aaa")
    assert not _layout.missing(needs, own=[0], held=[])


def survivor(rank, *generations):
    """Of three ranks with a shard each. A generation is its step, whether its held copy came, and its confirmation."""
    needs = [Need(frozenset([each]), True) for each in range(3)]
    held = (rank - 1) % 3
    return Report(
        History(False), [Holding(Stamp(n, 0), needs, rank, held if came else None, ok) for n, came, ok in generations]
    )


def test_the_newest_whole_step_is_restored_and_the_confirmed_one_is_kept_in_reserve():
    old = (4, True, True)
    decision = decide([survivor(1, old, (5, True, False)), survivor(2, old, (5, False, False))])
    assert (decision.stamp.step, decision.reserve.step, decision.survivors) == (5, 4, {1, 2})
    assert decide([survivor(1, old, (5, False, False)), survivor(2, old, (5, True, False))]).stamp.step == 4
    assert decide([survivor(1, old, (5, True, False)), survivor(2, (4, True, False))]).stamp.step == 4


def test_a_replacement_from_another_call_of_run_is_found_out():
    assert [decide([Report(History(), run=1), Report(History(), run=n)]).is_of_several_runs for n in (0, 1)] == [1, 0]


def test_training_starts_afresh_only_if_a_rank_knows_that_it_never_began():
    def loss(*knowledge):
        return decide([Report(History(each)) for each in knowledge]).loss

    assert not loss(True, None)
    assert loss(None, None) == loss(True, False) == "all the ranks that had the state are lost"
