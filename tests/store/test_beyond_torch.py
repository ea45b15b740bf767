"""What all of shoal's stores do and torch's do not."""

import functools
import gc
import itertools
import os
import signal
import sys
import threading
import time
from concurrent.futures import wait

import pytest
import torch
import torch.distributed as dist

import shoal
from shoal._store.urls import open_url
from tests.support.ranks import Job, run_ranks

across_processes = pytest.mark.parametrize("kind", ["shoal", "file", "etcd"])


def test_a_watch_gives_the_keys_that_are_there_and_then_every_change(store, connect):
    store.multi_set(["w/b", "w/a", "other"], ["2", "1", "0"])
    with connect().watch("w/", timeout=30) as watch:
        store.add("w/a", 1)
        store.set("elsewhere", "x")
        store.queue_push("w/queue", "x")
        store.append("w/b", "0")
        store.compare_set("w/b", "mismatch", "x")
        store.set("w/c", "")
        store.delete_key("w/c")
        existing = [("w/a", b"1"), ("w/b", b"2")]
        changes = [("w/a", b"2"), ("w/b", b"20"), ("w/c", b""), ("w/c", None)]
        assert list(itertools.islice(watch, 6)) == existing + changes


def test_a_silent_watch_times_out_and_can_go_on(store):
    watch = store.watch("w", timeout=0.3)
    with pytest.raises(shoal.Timeout, match="No key under 'w' changed"):
        next(watch)
    store.set("w", "1")
    assert next(watch) == ("w", b"1")


def test_closing_a_watch_ends_the_thread_that_waits_in_it(store, pool):
    watch = store.watch()
    reading = pool.submit(list, watch)
    assert not wait([reading], 0.05).done
    watch.close()
    assert reading.result(10) == []


def test_closing_a_store_ends_its_waits_and_refuses_more_calls(store, pool):
    getting = pool.submit(store.get, "never")
    assert not wait([getting], 0.05).done
    store.close()
    assert "closed" in str(getting.exception(10))
    with pytest.raises(dist.DistStoreError, match="closed"):
        store.set("k", "v")


def test_ephemeral_keys_go_with_the_last_clone_of_their_client(store, connect):
    owner = connect()
    clone = owner.clone()
    for key in ("gone", "counted", "adopted"):
        owner.set(key, "1", ephemeral=True)
    owner.compare_set("lock", "", "mine", ephemeral=True)
    store.add("counted", 1)
    store.set("adopted", "2")
    owner.close()
    assert store.num_keys() == 4
    clone.close()
    assert store.list_keys() == ["adopted"]


@across_processes
def test_an_ephemeral_key_vanishes_when_its_client_is_killed_though_its_forked_child_lives(url, store):
    def owner(rank):
        mine = shoal.open_store(url)
        mine.set("alive", "yes", ephemeral=True)
        if not os.fork():
            mine.set("child", str(os.getpid()))
            mine.get("child may leave")
            os._exit(0)
        signal.pause()

    with Job(1, owner) as job, store.watch("alive", timeout=30) as watch:
        store.wait(["child"])
        assert next(watch) == ("alive", b"yes")
        job.signal(0)
        assert next(watch) == ("alive", None)
        store.set("child may leave", "")


def test_a_timeout_names_the_missing_keys(store):
    store.set("present", "")
    with pytest.raises(shoal.Timeout, match="after 0.05 s: .* still lacks 'first', 'second'\\. "):
        store.wait(["first", "present", "second"], 0.05)
    store.set_timeout(0.05)
    with pytest.raises(shoal.Timeout, match="'k19' and 80 more"):
        store.multi_get([f"k{index}" for index in range(100)])


def test_a_barriers_timeout_says_how_many_came(store):
    with pytest.raises(shoal.Timeout, match="1 of 3 clients reached 'b'"):
        store.barrier("b", 3, 0.05)


def test_a_blocked_get_does_not_block_the_clients_other_threads(store, pool):
    gets = [pool.submit(store.get, f"k{index}") for index in range(4)]
    assert not wait(gets, 0.05).done
    for index in reversed(range(4)):
        store.set(f"k{index}", str(index))
        assert gets[index].result(10) == b"%d" % index


def test_rivals_for_a_queue_get_each_item_once(store, connect, pool):
    pops = [pool.submit(lambda client: [client.queue_pop("q") for _ in range(5)], connect()) for _ in range(4)]
    for item in range(20):
        store.queue_push("q", str(item))
    assert sorted(int(item) for pop in pops for item in pop.result(30)) == list(range(20))


WAITS = {
    "get": lambda store: store.get("never"),
    "wait": lambda store: store.wait(["never"]),
    "pop": lambda store: store.queue_pop("queue"),
    "barrier": lambda store: store.barrier("b", 2),
    "watch": lambda store: next(store.watch("never")),
    "prefixed": lambda store: dist.PrefixStore("p", store).get("never"),
}


def test_ctrl_c_ends_any_wait_and_leaves_the_store_usable(url):
    def interrupted(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        store = shoal.open_store(url)
        for name, block in WAITS.items():
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
                block(store)
            store.set(name, name)
            assert store.get(name) == name.encode()
        store.queue_push("queue", "item")
        return store.queue_pop("queue")

    assert run_ranks(1, interrupted, timeout=20) == [b"item"]


def test_a_signal_handlers_timeout_error_ends_a_wait_too(url):
    def alarmed(rank):
        def ring(*_):
            raise TimeoutError("the alarm")

        store = shoal.open_store(url)
        signal.signal(signal.SIGALRM, ring)
        with pytest.raises(TimeoutError, match="the alarm"):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            store.get("never")

    run_ranks(1, alarmed, timeout=20)


def test_a_refused_change_leaves_the_key_as_it_was(store):
    store.multi_set(["text", "top"], ["12 apples", str(2**63 - 1)])
    with pytest.raises(dist.DistStoreError, match="'text': its value is not a whole number"):
        store.add("text", 1)
    with pytest.raises(dist.DistStoreError, match="does not fit in 64 bits"):
        store.add("top", 1)
    with pytest.raises(dist.DistStoreError, match="2 keys and 1 values"):
        store.multi_set(["text", "top"], ["x"])
    assert store.multi_get(["text", "top"]) == [b"12 apples", b"%d" % (2**63 - 1)]


def test_input_past_a_limit_is_refused_with_the_limit(kind, store):
    store.set("k" * 8192, "fits")
    with pytest.raises(ValueError, match="The limit is 8,192"):
        store.check(["short", "k" * 8193])
    with pytest.raises(ValueError, match="The limit is 131,072"):
        store.multi_get(["k"] * 131_073)
    limit = 1 << 20 if kind == "etcd" else 128 << 20
    with pytest.raises(ValueError, match=f"is {limit:,}"):
        store.set("k", bytes(limit + 1))
    store.set("k", "x")
    with pytest.raises(ValueError, match=f"would pass {limit:,} bytes"):
        store.append("k", bytes(limit))
    assert store.get("k") == b"x"


def test_a_large_value_comes_back_whole(kind, store, connect):
    value = os.urandom(1 << 20) * (1 if kind == "etcd" else 64)
    store.set("large", value)
    assert connect().get("large") == value


def test_a_store_that_only_torchs_cpp_holds_stays_alive(url):
    prefixed = dist.PrefixStore("p", shoal.open_store(url))
    gc.collect()
    assert prefixed.add("n", 2) == 2
    prefixed.underlying_store.close()


@across_processes
@pytest.mark.parametrize("backend", ["gloo", "shoal"])
def test_a_process_group_meets_through_it(url, backend):
    def train(rank):
        dist.init_process_group(backend, store=shoal.open_store(url), rank=rank, world_size=3)
        gc.collect()
        pair = dist.new_group([0, 2])
        total = torch.tensor(rank + 1)
        dist.all_reduce(total)
        if rank != 1:
            dist.all_reduce(total, group=pair)
        dist.destroy_process_group()
        return total.item()

    assert run_ranks(3, train) == [12, 6, 12]


def test_gloo_meets_through_a_memory_store(pool):
    def reduce(rank):
        group = dist.ProcessGroupGloo(shoal.open_store("memory://gloo"), rank, 2)
        total = torch.tensor([rank + 1])
        group.allreduce([total]).wait()
        return group, total.item()

    assert [total for _, total in pool.map(reduce, range(2))] == [3, 3]


def test_a_named_memory_store_lasts_while_it_is_open_and_an_unnamed_one_is_private():
    with shoal.open_store("memory://named") as first, shoal.open_store("memory://") as private:
        first.set("k", "v")
        private.set("k", "v")
        with shoal.open_store("memory://named") as second, shoal.open_store("memory://") as other:
            assert (second.list_keys(), other.list_keys()) == (["k"], [])
    with shoal.open_store("memory://named") as later:
        assert later.list_keys() == []


@pytest.fixture
def at_once(pool):
    """Makes one call on each of several threads, which take turns as often as Python lets them."""

    def run(calls):
        start = threading.Barrier(len(calls))
        return list(pool.map(lambda call: (start.wait(), call())[1], calls))

    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield run
    sys.setswitchinterval(interval_s)


def test_threads_that_open_one_memory_store_at_once_share_it(at_once):
    for _ in range(2000):
        stores = at_once([lambda: open_url("memory://raced")] * 4)
        assert [store.add("n", 1) for store in stores] == [1, 2, 3, 4]
        for store in stores:
            store.close()


def test_clones_that_close_at_once_end_their_client_once(at_once):
    for _ in range(20):
        stores = [open_url("memory://") for _ in range(2000)]
        clones = [store.clone() for store in stores]
        at_once([functools.partial(close_in_pairs, stores, clones), functools.partial(close_in_pairs, clones, stores)])


def close_in_pairs(firsts, seconds):
    for first, second in zip(firsts, seconds, strict=True):
        first.close()
        second.close()


@pytest.mark.parametrize("kind", ["shoal", "memory"])
def test_a_watch_that_falls_far_behind_says_so(store):
    watch = store.watch()
    value = bytes(8 << 20)
    for _ in range(33):
        store.set("k", value)
    with pytest.raises(dist.DistStoreError, match="fell too far behind"):
        next(watch)


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        ("tcp://127.0.0.1:1", "not the URL of a store"),
        ("/tmp/store", "not the URL of a store"),
        ("file://relative/path", "file:///path"),
        ("shoal://127.0.0.1", "needs a host and a port"),
        ("shoal://127.0.0.1:70000", "needs a host and a port"),
        ("shoal://::1:80", "needs a host and a port"),
        ("etcd:///name", "needs a host and a port"),
        ("etcd://127.0.0.1:1?ttl=soon", "ttl must be a whole number"),
        ("file:///no/such?worldsize=2", "takes world_size"),
    ],
)
def test_a_bad_url_is_explained(bad, complaint):
    with pytest.raises(ValueError, match=complaint):
        shoal.open_store(bad)


@pytest.mark.parametrize("kind", ["shoal", "memory"])
def test_a_blocked_client_and_its_store_use_no_cpu(url):
    def idle(rank):
        with shoal.open_store(url, 0.5) as store, pytest.raises(shoal.Timeout):
            before = time.process_time()
            store.get("never")
        return time.process_time() - before

    assert run_ranks(1, idle)[0] < 0.1


def test_an_ephemeral_key_outlasts_its_clients_silence(kind, store, connect):
    connect().set("alive", "", ephemeral=True)
    with store.watch("alive", timeout=3 if kind == "etcd" else 0.1) as watch, pytest.raises(shoal.Timeout):
        assert next(watch) == ("alive", b"")
        next(watch)
    assert store.check(["alive"])
