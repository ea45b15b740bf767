"""Recorded histories of concurrent clients, with connections cut at random."""

import contextlib
import signal

import pytest

import shoal
from tests.store.etcd_cluster import EtcdCluster
from tests.store.linearizability import Call, is_linearizable, record
from tests.store.proxy import Proxy
from tests.support.ranks import Job, run_ranks


def test_the_checker_tells_possible_histories_from_impossible_ones():
    def add(start, end, result):
        return Call(start, end, "add", "n", 1, result)

    assert is_linearizable([[add(0, 3, 2)], [add(1, 2, 1)]])
    assert not is_linearizable([[add(0, 1, 2)], [add(2, 3, 1)]]), "out of order"
    assert not is_linearizable([[add(0, 3, 1)], [add(1, 2, 3)]]), "applied twice"
    assert not is_linearizable([[add(0, 3, 1)], [add(1, 2, 1)]]), "lost"


@pytest.mark.parametrize("seed", range(3))
def test_shoal_is_linearizable_while_connections_are_cut(server, pool, monkeypatch, seed):
    monkeypatch.setenv("SHOAL_TRANSPORT", "tcp")
    with Proxy(server.port, cut_rate=0.05, seed=seed) as proxy, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(shoal.open_store(f"shoal://127.0.0.1:{proxy.port}")) for _ in range(3)]
        watch = stack.enter_context(clients[0].watch("counter", timeout=30))
        histories = list(pool.map(lambda n: record(clients[n % 3], f"{seed}-{n}", 100), range(5)))
        sums = sorted(call.result for history in histories for call in history if call.method == "add")
        assert [int(next(watch)[1]) for _ in sums] == sums
    assert proxy.cuts > 30
    assert is_linearizable(histories)


def test_etcd_is_linearizable_while_connections_are_cut(etcd, pool):
    with contextlib.ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(port, cut_rate=0.04, seed=port)) for port in etcd.ports]
        url = "etcd://" + ",".join(f"127.0.0.1:{proxy.port}" for proxy in proxies) + "/cut"
        clients = [stack.enter_context(shoal.open_store(url)) for _ in range(2)]
        watch = stack.enter_context(clients[0].watch("counter", timeout=30))
        histories = list(pool.map(lambda n: record(clients[n % 2], n, 40), range(4)))
        sums = sorted(call.result for history in histories for call in history if call.method == "add")
        assert [int(next(watch)[1]) for _ in sums] == sums
    assert sum(proxy.cuts for proxy in proxies) > 20
    assert is_linearizable(histories)


def test_a_file_is_linearizable_between_processes(tmp_path):
    def work(rank):
        store = shoal.open_store(f"file://{tmp_path}/store")
        store.barrier("start", 4)
        return record(store, rank, 200)

    assert is_linearizable(run_ranks(4, work))


def test_memory_is_linearizable_between_threads(pool):
    with shoal.open_store("memory://") as store:
        assert is_linearizable(list(pool.map(lambda seed: record(store, seed, 500), range(4))))


@pytest.mark.parametrize("fault", ["killed", pytest.param("stopped", marks=pytest.mark.long)])
def test_etcd_is_linearizable_and_loses_nothing_when_its_leader_fails_in_mid_run(tmp_path, pool, fault):
    with EtcdCluster(tmp_path) as cluster:
        leader = cluster.leader()

        def url(first):
            members = [cluster.ports[(first + offset) % 3] for offset in range(3)]
            return "etcd://" + ",".join(f"127.0.0.1:{port}" for port in members)

        urls = [url(first) for first in range(3)]
        with (
            shoal.open_store(urls[leader]) as store,
            store.watch("counter", timeout=30) as watch,
            Job(3, lambda rank: record(shoal.open_store(urls[rank]), rank, 80)) as job,
        ):
            store.set("alive", "", ephemeral=True)
            getting = pool.submit(store.get, "after")
            seen = [int(next(watch)[1]) for _ in range(12)]
            if fault == "killed":
                cluster.kill(leader)
            else:
                cluster.processes[leader].send_signal(signal.SIGSTOP)
            histories = job.results()
            sums = sorted(call.result for history in histories for call in history if call.method == "add")
            assert len(sums) > 2 * len(seen), "the leader failed too late to matter"
            assert seen + [int(next(watch)[1]) for _ in sums[len(seen) :]] == sums
            store.set("after", "the fault")
            assert getting.result(30) == b"the fault"
            assert store.check(["alive"])
            assert store.port != cluster.ports[leader]
    assert is_linearizable(histories)
