"""torch's store interface, on shoal's four kinds and, as the reference, on torch's own stores."""

import itertools
from concurrent.futures import wait
from datetime import timedelta

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import shoal
from tests.store.conftest import KINDS

BRIEF = timedelta(milliseconds=50)
LONG = timedelta(seconds=30)

pytestmark = pytest.mark.parametrize("kind", [*KINDS, "shoal-tcp", "torch-tcp", "torch-hash"])


@pytest.fixture
def connect(kind, connect):
    if kind == "torch-hash":
        shared = dist.HashStore()
        shared.set_timeout(timedelta(seconds=2))
        return lambda: shared
    if kind.endswith("-tcp"):
        tcp_store = dist.TCPStore if kind == "torch-tcp" else shoal.TCPStore
        host = tcp_store("::1", 0, is_master=True)
        return lambda: tcp_store("::1", host.port, timeout=LONG)
    return connect


def assert_blocked(future):
    assert not wait([future], 0.03).done


def test_a_store_is_one_of_torchs(store):
    assert isinstance(store, dist.Store)
    assert store.has_extended_api()


@pytest.mark.parametrize("value", ["", "text", "żółć", b"\0\xff\n", bytearray(b"ab"), b"x" * 700_000], ids=len)
def test_get_returns_the_bytes_that_another_client_set(connect, value):
    connect().set("key", value)
    assert connect().get("key") == (value.encode() if isinstance(value, str) else value)


def test_any_text_is_a_key_of_its_own(store):
    keys = ["", "a", "a/", "a/b", "/a", "A", "a b", "a\0b", "é", "../a", "k" * 4000]
    for index, key in enumerate(keys):
        store.set(key, str(index))
    assert [int(store.get(key)) for key in keys] == list(range(len(keys)))
    assert sorted(store.list_keys()) == sorted(keys)
    assert store.get(b"a") == b"1"


def test_add_counts_from_zero_in_decimal_text(store):
    assert [store.add("n", amount) for amount in (0, 5, -7, 2**40)] == [0, 5, -2, 2**40 - 2]
    assert store.get("n") == str(2**40 - 2).encode()
    store.set("n", "-41")
    assert store.add("n", 1) == -40


def test_concurrent_adds_each_get_a_sum_of_their_own(connect, pool):
    sums = pool.map(lambda client: [client.add("n", 1) for _ in range(10)], [connect() for _ in range(4)])
    assert sorted(itertools.chain(*sums)) == list(range(1, 41))


def test_compare_set_changes_only_the_expected_value(store):
    assert store.compare_set("k", "absent", "new") == b"absent"
    assert not store.check(["k"])
    assert store.compare_set("k", "", "first") == b"first"
    assert store.compare_set("k", "", "second") == b"first"
    assert store.compare_set("k", "first", "") == b""
    assert store.compare_set("k", "other", "x") == b""
    assert store.compare_set("k", "", "third") == b"third"


def test_append_starts_or_extends_a_value(store):
    store.append("k", "ab")
    store.append("k", b"\0c")
    assert store.get("k") == b"ab\0c"


def test_delete_key_says_whether_there_was_one(store):
    store.multi_set(["a", "b"], ["1", "2"])
    assert (store.delete_key("a"), store.delete_key("a")) == (True, False)
    assert (store.num_keys(), store.list_keys()) == (1, ["b"])


def test_check_is_true_when_all_keys_exist(store):
    store.set("a", "")
    assert (store.check([]), store.check(["a"]), store.check(["a", "ab"])) == (True, True, False)


def test_multi_get_returns_what_multi_set_set_in_the_order_asked(store):
    keys = [f"k{index}" for index in range(300)]
    store.multi_set([*keys, "k0"], [*keys, "last"])
    assert store.multi_get([*keys[:0:-1], "k0", "k0"]) == [key.encode() for key in keys[:0:-1]] + [b"last"] * 2
    assert store.multi_get([]) == []


@pytest.mark.parametrize(
    "make", [("set", "1"), ("add", 1), ("append", "1"), ("compare_set", "", "1")], ids=lambda make: make[0]
)
def test_get_waits_for_any_call_that_makes_its_key(kind, connect, pool, make):
    getting = pool.submit(connect().get, "k")
    assert_blocked(getting)
    getattr(connect(), make[0])("k", *make[1:])
    if kind == "torch-hash":
        connect().set("other", "")  # torch's HashStore wakes nobody for an add
    assert getting.result(10) == b"1"


@pytest.mark.parametrize("method", ["wait", "multi_get"])
def test_a_wait_ends_with_the_last_of_its_keys(connect, pool, method):
    store = connect()
    waiting = pool.submit(getattr(connect(), method), ["a", "b"])
    store.set("b", "2")
    assert_blocked(waiting)
    store.set("a", "1")
    assert waiting.result(10) == (None if method == "wait" else [b"1", b"2"])


@pytest.mark.parametrize(
    "call",
    [("get", "k"), ("wait", ["k"]), ("multi_get", ["k"]), ("queue_pop", "k")],
    ids=lambda call: call[0],
)
def test_a_wait_times_out_and_leaves_the_store_usable(store, call):
    store.set_timeout(BRIEF)
    assert store.timeout == BRIEF
    with pytest.raises(dist.DistStoreError, match="(?i)wait timeout"):
        getattr(store, call[0])(call[1])
    store.set_timeout(LONG)
    store.set("k", "v")
    assert store.get("k") == b"v"


def test_wait_takes_a_timeout_of_its_own(store):
    with pytest.raises(dist.DistStoreError):
        store.wait(["k"], BRIEF)


def test_a_timeout_of_zero_is_none_except_on_a_tcp_store(kind, connect, pool):
    waiting = pool.submit(connect().wait, ["k"], timedelta(0))
    if kind.endswith("-tcp"):
        assert isinstance(waiting.exception(10), dist.DistStoreError)
        return
    assert_blocked(waiting)
    connect().set("k", "")
    waiting.result(10)


def test_a_queue_is_first_in_first_out(store):
    for item in ("b", "", "a", "b"):
        store.queue_push("q", item)
    store.queue_push("q2", "other")
    assert store.queue_len("q") == 4
    assert [store.queue_pop("q") for _ in range(4)] == [b"b", b"", b"a", b"b"]
    assert store.queue_len("q") == 0
    with pytest.raises(dist.QueueEmptyError):
        store.queue_pop("q", block=False)


def test_a_queue_with_items_is_a_key_to_check_and_wait_alone(store):
    store.queue_push("q", "item")
    store.wait(["q"])
    assert (store.check(["q"]), store.num_keys(), store.list_keys(), store.delete_key("q")) == (
        True,
        0,
        [],
        False,
    )
    store.queue_pop("q")
    assert not store.check(["q"])


def test_a_pop_waits_for_a_push(connect, pool):
    popping = pool.submit(connect().queue_pop, "q")
    assert_blocked(popping)
    connect().queue_push("q", "item")
    assert popping.result(10) == b"item"


def test_a_barrier_opens_for_the_last_client(connect, pool):
    if not hasattr(connect(), "barrier"):
        pytest.skip("the stores of this torch have no barrier")
    early = [pool.submit(connect().barrier, "b", 3) for _ in range(2)]
    assert_blocked(early[0])
    connect().barrier("b", 3)
    assert [future.result(10) for future in early] == [None, None]
    with pytest.raises(dist.DistStoreError, match="(?i)timeout"):
        connect().barrier("lonely", 2, BRIEF)


def test_a_clone_sees_the_same_keys(store):
    store.clone().set("k", "v")
    assert store.get("k") == b"v"


@pytest.mark.parametrize("call", [("set", "k", 1), ("set", 1, "v"), ("add", "k", "1"), ("wait", "k")], ids=str)
def test_an_argument_of_the_wrong_type_is_a_type_error(store, call):
    with pytest.raises(TypeError):
        getattr(store, call[0])(*call[1:])


def test_a_prefix_store_reaches_it(store):
    prefixed = dist.PrefixStore("p", store)
    prefixed.set("a", "1")
    prefixed.append("a", "0")
    prefixed.multi_set(["b", "c"], ["x", b"\xff"])
    prefixed.wait(["a", "b"])
    prefixed.wait(["c"], LONG)
    assert (prefixed.add("a", 1), prefixed.compare_set("b", "x", "y")) == (11, b"y")
    assert prefixed.clone().multi_get(["b", "c"]) == [b"y", b"\xff"]
    assert (prefixed.delete_key("c"), prefixed.check(["c"]), prefixed.num_keys()) == (True, False, 2)
    assert (prefixed.get("a"), store.get("p/a")) == (b"11", b"11")
    if hasattr(prefixed, "barrier"):  # torch 2.11 has none
        prefixed.barrier("barrier", 1)
    prefixed.set_timeout(BRIEF)
    with pytest.raises(dist.DistStoreError):
        prefixed.get("missing")


keys = st.sampled_from(["a", "ab", "b"])
digits = st.sampled_from(["0", "1", "7"])
calls = st.one_of(
    st.tuples(st.sampled_from(["set", "append", "queue_push"]), keys, digits),
    st.tuples(st.just("add"), keys, st.integers(-3, 3)),
    st.tuples(st.just("compare_set"), keys, st.just("") | digits, digits),
    st.tuples(st.sampled_from(["get", "delete_key", "queue_len", "queue_pop"]), keys),
    st.tuples(st.just("check"), st.lists(keys, max_size=2)),
    st.tuples(st.sampled_from(["num_keys", "list_keys"])),
)


def outcome(store, method, *arguments):
    if method == "get" and arguments[0] not in store.list_keys():
        return None
    try:
        result = getattr(store, method)(*arguments, *[False] * (method == "queue_pop"))
    except dist.QueueEmptyError:
        return "empty"
    return sorted(result) if method == "list_keys" else result


def test_any_series_of_calls_has_the_results_that_it_has_on_torchs_tcp_store(kind, store):
    reference = dist.TCPStore("::1", 0, is_master=True)

    @settings(max_examples=15 if kind == "etcd" else 40)
    @given(st.lists(calls, min_size=5, max_size=15))
    def compare(series):
        for call in [*series, ("delete_key", "a"), ("delete_key", "ab"), ("delete_key", "b")]:
            assert outcome(store, *call) == outcome(reference, *call), call

    compare()
