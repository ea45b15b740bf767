"""What is particular to etcd://. See also test_linearizability.py and test_etcd_access.py."""

import contextlib
import json
import time

import pytest
import torch.distributed as dist

import shoal
from tests.store.proxy import Proxy
from tests.support.ranks import free_port


def test_keys_lie_in_version_1_of_the_layout_and_outlive_their_clients(etcd):
    with shoal.open_store(f"etcd://{etcd.address}/layout") as store:
        store.set("written", "by shoal")
    assert etcd.etcdctl("get", "--prefix", "/shoal/v1/layout/") == "/shoal/v1/layout//keys/written\nby shoal\n"
    etcd.etcdctl("put", "/shoal/v1/layout//keys/read", "from etcdctl")
    with shoal.open_store(f"etcd://{etcd.address}/layout") as store:
        assert store.multi_get(["written", "read"]) == [b"by shoal", b"from etcdctl"]


def test_stores_with_different_names_share_no_keys(etcd):
    for name in ("a/keys", "a", "ab"):
        with shoal.open_store(f"etcd://{etcd.address}/{name}") as store:
            store.set(name, "")
            assert store.list_keys() == [name]


def test_a_dead_member_is_passed_over_and_a_dead_cluster_is_a_timeout_that_names_each(etcd):
    dead = f"127.0.0.1:{free_port()}"
    with shoal.open_store(f"etcd://{dead},{etcd.address}/dead") as store:
        assert (store.add("n", 1), store.host, store.port) == (1, "127.0.0.1", etcd.ports[0])
    with pytest.raises(dist.DistNetworkError, match=f"{dead}: Connection refused"):
        shoal.open_store(f"etcd://{dead}", 0.1)


def test_more_than_fits_in_one_of_etcds_messages_arrives_whole(etcd):
    keys, values = list("abcde"), [bytes([index]) * (1 << 20) for index in range(5)]
    with shoal.open_store(f"etcd://{etcd.address}/large") as store:
        behind = store.watch(timeout=20)
        store.multi_set(keys, values)
        assert store.multi_get(keys) == values
        for watch in (behind, store.watch(timeout=20)):
            assert [next(watch) for _ in keys] == list(zip(keys, values, strict=True))


@pytest.fixture
def cut_off(etcd, request):
    """A client, and a context in which a watch of "w/" is disconnected, and at whose end etcd is compacted."""
    name = request.node.name
    with (
        Proxy(etcd.ports[0]) as proxy,
        shoal.open_store(f"etcd://{etcd.address}/{name}", 60) as store,
        shoal.open_store(f"etcd://127.0.0.1:{proxy.port}/{name}", 60) as far,
    ):
        store.multi_set(["w/a", "w/b"], ["1", "2"])
        watch = far.watch("w/", timeout=60)
        store.delete_key("w/b")
        assert [next(watch) for _ in range(3)] == [("w/a", b"1"), ("w/b", b"2"), ("w/b", None)]

        @contextlib.contextmanager
        def outage():
            proxy.cut_all()
            yield watch
            compact(etcd, store)

        yield store, outage


def compact(etcd, store):
    store.set("elsewhere", "")
    store.set("elsewhere", "")
    revision = json.loads(etcd.etcdctl("get", "any", "--write-out=json"))["header"]["revision"]
    assert "compacted" in etcd.etcdctl("compact", str(revision))


def test_a_quiet_watch_survives_compactions_and_reconnects(cut_off, caplog):
    store, outage = cut_off
    for turn in (b"first", b"second"):
        with outage() as watch:
            store.queue_push("w/queue", "is not watched")
        store.set("w/c", turn)
        store.delete_key("w/c")
        assert [next(watch), next(watch)] == [("w/c", turn), ("w/c", None)]
    assert caplog.text.count("goes on after a compaction") == 2


@pytest.mark.parametrize("change", [("set", "w/a", "1"), ("set", "w/new", ""), ("delete_key", "w/a")], ids=" ".join)
def test_a_watch_whose_changes_were_compacted_says_that_it_missed_them(cut_off, change):
    store, outage = cut_off
    with outage() as watch:
        getattr(store, change[0])(*change[1:])
    with pytest.raises(dist.DistStoreError, match="missed changes"):
        next(watch)


def test_a_watch_that_has_not_been_read_yet_loses_nothing_to_a_compaction(etcd):
    with shoal.open_store(f"etcd://{etcd.address}/unread") as store, store.watch("w/", timeout=60) as watch:
        time.sleep(0.3)  # etcd sends what lies in the past only every 0.1 s
        store.set("w/brief", "")
        store.delete_key("w/brief")
        compact(etcd, store)
        assert [next(watch), next(watch)] == [("w/brief", b""), ("w/brief", None)]
