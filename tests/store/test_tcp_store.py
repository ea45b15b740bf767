"""shoal.TCPStore: its constructor, its host's life, its connections, and whom it admits."""

import ctypes
import gc
import inspect
import logging
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch.distributed as dist

import shoal
from shoal._bench.store_crowd import pass_barrier
from shoal._store import server as server_module
from shoal._store.client import Client
from shoal._store.server import Server
from tests.store import raw
from tests.store.proxy import Proxy
from tests.support.hosts import network
from tests.support.ranks import Job, free_port, run_ranks, wait_until

HOST = "127.0.0.1"


def listening_addresses(port):
    connections = psutil.Process().net_connections()
    return [entry.laddr.ip for entry in connections if entry.status == "LISTEN" and entry.laddr.port == port]


def test_the_constructor_has_torchs_arguments_in_torchs_order():
    torchs = re.findall(r"[(,] ?(\w+):", dist.TCPStore.__init__.__doc__.splitlines()[0])
    assert list(inspect.signature(shoal.TCPStore.__init__).parameters) == torchs


def test_the_host_waits_for_its_workers_and_counts_keys_as_torchs_does(pool):
    port = free_port()
    hosting = pool.submit(shoal.TCPStore, HOST, port, 3, True)
    with shoal.TCPStore(HOST, port, 3) as first:
        assert not hosting.done()
        with shoal.TCPStore(HOST, port, 3), hosting.result(10) as host:
            reference = dist.TCPStore("::1", 0, 1, True)
            assert (host.host, host.port) == (first.host, first.port) == (HOST, port)
            assert (host.num_keys(), host.list_keys()) == (reference.num_keys(), reference.list_keys())


def test_a_host_whose_workers_do_not_come_says_how_many_did_and_frees_its_port():
    port = free_port()
    with pytest.raises(dist.DistStoreError, match="1/2 clients joined"):
        shoal.TCPStore(HOST, port, 2, True, 0.1)
    assert not listening_addresses(port)


def test_a_port_in_use_is_a_network_error_unless_both_are_multi_tenant():
    with shoal.TCPStore(HOST, 0, is_master=True, multi_tenant=True) as first:
        with pytest.raises(dist.DistNetworkError, match=f"{first.port}: address already in use"):
            shoal.TCPStore(HOST, first.port, is_master=True)
        with shoal.TCPStore(HOST, first.port, is_master=True, multi_tenant=True) as second:
            second.set("k", "v")
        assert first.get("k") == b"v"


def test_a_dropped_host_gives_its_port_to_a_new_one_and_still_serves_its_clients():
    port = free_port()
    prefixed = dist.PrefixStore("old", shoal.TCPStore(HOST, port, is_master=True))
    gc.collect()
    prefixed.set("k", "v")
    with shoal.TCPStore(HOST, port, is_master=True) as new:
        assert (new.num_keys(), prefixed.get("k")) == (0, b"v")
    prefixed.underlying_store.close()


def test_it_takes_over_a_listening_socket():
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    with shoal.TCPStore(HOST, port, is_master=True, master_listen_fd=listener.detach()) as host:
        assert host.add("n", 1) == 1


def test_connecting_gives_up_after_its_timeout_and_says_why():
    with pytest.raises(dist.DistNetworkError, match="timed out after 0.1 s: connection refused") as caught:
        shoal.TCPStore(HOST, free_port(), timeout=0.1)
    assert isinstance(caught.value, shoal.Timeout)
    with socket.create_server((HOST, 0)) as silent, pytest.raises(shoal.Timeout, match="is silent"):
        shoal.TCPStore(HOST, silent.getsockname()[1], timeout=0.1)


def test_connecting_to_a_dead_end_or_an_unknown_name_honours_the_timeout_and_ctrl_c():
    def connect(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for host, reason in [(dead_end, "timed out"), ("no-such-name.invalid", "no-such-name.invalid")]:
            with pytest.raises(shoal.Timeout, match=f"after 0.2 s: .*{reason}"):
                shoal.TCPStore(host, 29500, timeout=0.2)
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
                shoal.TCPStore(host, 29500)

    with network(2) as net:
        net.unplug(1)
        dead_end = net.addresses[1]
        run_ranks(1, connect, hosts=net.names, timeout=20)


def test_a_signal_handlers_timeout_error_ends_the_wait_for_a_silent_server():
    def alarmed(rank):
        def ring(*_):
            raise TimeoutError("the alarm")

        signal.signal(signal.SIGALRM, ring)
        with socket.create_server((HOST, 0)) as silent, pytest.raises(TimeoutError, match="the alarm"):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            Client(HOST, silent.getsockname()[1], 3)

    run_ranks(1, alarmed, timeout=20)


def test_a_server_of_another_kind_is_refused_at_once(pool):
    with socket.create_server((HOST, 0)) as other:
        pool.submit(lambda: other.accept()[0].sendall(b"SSH-2.0-something\r\n"))
        with pytest.raises(dist.DistNetworkError, match="something else answers there"):
            shoal.TCPStore(HOST, other.getsockname()[1])


def test_an_add_whose_reply_is_lost_is_applied_once(server, monkeypatch):
    monkeypatch.setenv("SHOAL_TRANSPORT", "tcp")
    with Proxy(server.port) as proxy, shoal.TCPStore(HOST, proxy.port) as store:
        store.multi_set(["n", "text"], ["0", ""])
        for item in "ab":
            store.queue_push("q", item)
        for call, result in [
            (("add", "n", 1), 1),
            (("append", "text", "x"), None),
            (("queue_pop", "q"), b"a"),
        ]:
            proxy.swallow_next_reply = True
            assert getattr(store, call[0])(*call[1:]) == result
        assert (proxy.cuts, store.multi_get(["n", "text"]), store.queue_len("q")) == (3, [b"1", b"x"], 1)


def test_an_idle_client_keeps_its_ephemeral_keys_through_a_drop_and_a_dead_one_does_not(server, monkeypatch):
    monkeypatch.setenv("SHOAL_TRANSPORT", "tcp")
    with Proxy(server.port) as proxy, shoal.TCPStore(HOST, proxy.port) as idle, Client.of(server) as observer:
        idle.set("idle", "", ephemeral=True)
        proxy.cut_all()
        changes = observer.watch("", 20)
        with Proxy(server.port) as doomed:
            cut_off = shoal.TCPStore(HOST, doomed.port)
            cut_off.set("cut off", "", ephemeral=True)
        assert next(key for key, value in changes if value is None) == "cut off"
        assert observer.list_keys() == ["idle"]
        cut_off.close()


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_killed_host_is_an_error_in_a_blocked_get_though_its_forked_child_lives(monkeypatch, pool, transport):
    monkeypatch.setenv("SHOAL_TRANSPORT", transport)
    port = free_port()

    def host(rank):
        store = shoal.TCPStore(HOST, port, 2, True)
        if not (child := os.fork()):
            signal.pause()
        store.set("child", str(child))
        signal.pause()

    with Job(1, host) as job, shoal.TCPStore(HOST, port, 2) as store:
        child = int(store.get("child"))
        try:
            getting = pool.submit(store.get, "never")
            job.signal(0)
            with pytest.raises(dist.DistNetworkError, match="The process that hosted it has ended"):
                getting.result(20)
            Server(HOST, port).close()
        finally:
            os.kill(child, signal.SIGKILL)


def test_a_stopped_host_is_a_timeout():
    port = free_port()
    hosting_job = Job(1, lambda _: shoal.TCPStore(HOST, port, is_master=True).get("never"))
    with hosting_job as job, shoal.TCPStore(HOST, port) as store:
        store.set_timeout(0.1)
        job.signal(0, signal.SIGSTOP)
        wait_until(lambda: all(state == "T" for state in thread_states(job.processes[0].pid)))
        with pytest.raises(shoal.Timeout, match="does not answer.*may or may not have been applied"):
            store.add("n", 1)
        job.signal(0, signal.SIGCONT)
        store.set_timeout(10)
        assert store.add("other", 5) == 5


def thread_states(pid):
    for thread in os.listdir(f"/proc/{pid}/task"):
        with open(f"/proc/{pid}/task/{thread}/stat") as stat:
            yield stat.read().rpartition(") ")[2][0]


def test_a_client_does_not_mistake_a_new_server_for_the_one_that_it_knew(monkeypatch):
    monkeypatch.setenv("SHOAL_TRANSPORT", "tcp")
    with Server() as first:
        store = shoal.TCPStore(HOST, first.port)
    with Server(port=first.port), store, pytest.raises(dist.DistNetworkError, match="has been restarted"):
        store.add("n", 1)


def test_the_server_answers_while_its_host_holds_the_gil():
    port = free_port()

    def host(rank):
        store = shoal.TCPStore(HOST, port, is_master=True)
        store.set("holding", "")
        ctypes.PyDLL(None).pause()

    with Job(1, host), shoal.TCPStore(HOST, port, timeout=20) as store:
        store.get("holding")
        for total in range(1, 50):
            with shoal.TCPStore(HOST, port, timeout=20) as newcomer:
                assert newcomer.add("n", 1) == total


HOSTING = """
import sys
from shoal._store.hosting import Host
store = Host.start("127.0.0.1", int(sys.argv[1]), float(sys.argv[2]))
store.get("connected")
store.set("last words", "bye")
"""


def hosting(port, ending="", timeout_s=60):
    command = [sys.executable, "-c", HOSTING + ending, str(port), str(timeout_s)]
    return subprocess.Popen(command, stderr=subprocess.DEVNULL)


@pytest.mark.parametrize("ending", ["", "store.close()", "sys.exit(0)"])
def test_a_host_that_finishes_first_stays_until_its_clients_have_left(ending):
    port = free_port()
    with hosting(port, ending) as host, shoal.TCPStore(HOST, port) as store:
        store.set("connected", "")
        with pytest.raises(subprocess.TimeoutExpired):
            host.wait(0.3)
        assert store.get("last words") == b"bye"
        with Client(HOST, port, guest=True):
            store.close()
            assert host.wait(20) == 0


@pytest.mark.parametrize(("ending", "timeout_s", "code"), [("1/0", 60, 1), ("sys.exit(3)", 60, 3), ("", 1, 0)])
def test_a_host_does_not_stay_if_it_fails_or_nobody_calls_for_its_timeout(ending, timeout_s, code):
    port = free_port()
    with hosting(port, ending, timeout_s) as host, shoal.TCPStore(HOST, port) as store:
        set_and_forget(store, "connected")
        assert host.wait(20) == code


def set_and_forget(store, key):
    try:
        store.set(key, "")
    except dist.DistNetworkError as error:  # the host may leave before it has answered
        assert "has ended" in str(error)


def test_a_forked_host_also_stays_for_a_worker_that_has_yet_to_come():
    port = free_port()

    def host(rank):
        shoal.TCPStore(HOST, port, 2, True, wait_for_workers=False).set("k", "v")

    with Job(1, host) as job:
        assert job.outcomes()[0].returned
        job.processes[0].join(0.2)
        with shoal.TCPStore(HOST, port, 2, timeout=5) as late:
            assert late.get("k") == b"v"
        job.results()


def test_a_forked_process_keeps_its_store_until_its_other_threads_have_ended(server):
    port = server.port

    def work(rank):
        store = shoal.TCPStore(HOST, port)
        store.set("alive", "", ephemeral=True)

        def late():
            threading.main_thread().join()
            store.set("was alive", str(store.check(["alive"])))

        threading.Thread(target=late).start()

    run_ranks(1, work)
    with Client.of(server) as observer:
        assert (observer.list_keys(), observer.get("was alive")) == (["was alive"], b"True")


def test_ctrl_c_ends_a_hosts_wait_for_its_clients():
    port = free_port()
    ending = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    with hosting(port, ending) as host, shoal.TCPStore(HOST, port) as store:
        store.set("connected", "")
        store.get("last words")
        with pytest.raises(subprocess.TimeoutExpired):
            host.wait(0.3)
        host.send_signal(signal.SIGINT)
        host.wait(20)


def test_a_process_exits_cleanly_with_daemon_threads_in_the_store():
    script = """
import sys, threading, time
from shoal._store.hosting import Host
store = Host.start("127.0.0.1", 0, 60)
store.set("k", "", ephemeral=True)
def count():
    while True:
        store.add("n", 1)
for work in [count, count, lambda: store.get("never"), lambda: list(store.watch())]:
    threading.Thread(target=work, daemon=True).start()
store.get("n")
assert not {"torch", "numpy"} & sys.modules.keys()
"""
    for _ in range(3):
        run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=20)
        assert (run.returncode, run.stderr) == (0, "")


def test_ten_thousand_clients_pass_a_barrier():
    def host(rank):
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        with shoal.TCPStore(HOST, 0, is_master=True) as store:
            pass_barrier(store.port, 10_000)
            return store.get("crowd")

    assert run_ranks(1, host) == [b"10000"]


def test_with_no_secret_a_loopback_store_admits_its_own_user_alone():
    def stranger(rank):
        import encodings.idna  # noqa: F401 (another user may be unable to read Python's files)

        shoal.TCPStore(HOST, port).close()
        os.seteuid(65534)
        with pytest.raises(dist.DistNetworkError, match="admits only the user who runs it"):
            shoal.TCPStore(HOST, port)
        with socket.socket(socket.AF_UNIX) as unix:
            unix.connect(raw.wire.unix_address(raw.greeted(port)[1][1]))
            key = raw.wire.GREETING.unpack(unix.recv(100))[4]
        os.seteuid(0)
        return key

    with shoal.TCPStore("localhost", 0, is_master=True) as host:
        port = host.port
        assert listening_addresses(port) == [HOST]
        for guess in (b"", bytes(32)):
            connection, greeting = raw.greeted(port)
            with connection:
                connection.sendall(raw.hello(greeting, guess))
                assert not any(greeting[4] + raw.rest(connection))
        if os.geteuid():
            pytest.skip("only root can act as another user")
        assert run_ranks(1, stranger) == [bytes(32)]


def test_a_secret_must_be_the_same_on_both_sides(monkeypatch):
    monkeypatch.setenv("SHOAL_SECRET", "right")
    with shoal.TCPStore(HOST, 0, is_master=True) as host:
        shoal.TCPStore(HOST, host.port).close()
        for secret, complaint in [("wrong", "has another secret"), ("", "asks for a secret")]:
            monkeypatch.setenv("SHOAL_SECRET", secret)
            with pytest.raises(dist.DistNetworkError, match=f"{complaint}.*SHOAL_SECRET"):
                shoal.TCPStore(HOST, host.port)


def test_between_hosts_a_store_with_no_secret_warns_once_and_is_refused_by_a_client_that_has_one():
    def act(rank):
        warnings = []
        logging.getLogger("shoal").addFilter(lambda record: warnings.append(record.getMessage()))
        if rank == 0:
            server_module._warned = False
            shoal.TCPStore("a-name-that-does-not-resolve.invalid", 29501, is_master=True).close()
            shoal.TCPStore("a-name-that-does-not-resolve.invalid", 29500, is_master=True).get("done")
            return warnings
        store = shoal.TCPStore(address, 29500)
        os.environ["SHOAL_SECRET"] = "mine"
        with pytest.raises(dist.DistNetworkError, match="has no secret, so it cannot prove"):
            shoal.TCPStore(address, 29500)
        store.set("done", "")

    with network(2) as net:
        address = net.addresses[0]
        (warning,), _ = run_ranks(2, act, hosts=net.names)
    assert "admits anybody" in warning and "SHOAL_SECRET" in warning


@pytest.mark.long
def test_a_host_that_is_cut_off_loses_its_ephemeral_keys_and_rides_out_the_outage():
    def act(rank):
        store = shoal.TCPStore(net.addresses[0], 29500, 2, rank == 0)
        if rank == 1:
            store.set("alive", "", ephemeral=True)
            return store.get("back")
        with store.watch("alive") as watch:
            next(watch)
            time.sleep(0.2)
            net.unplug(1)
            assert next(watch) == ("alive", None)
        net.plug(1)
        store.set("back", "yes")
        return store.barrier("again", 2)

    def whole(rank):
        result = act(rank)
        if rank == 1:
            shoal.TCPStore(net.addresses[0], 29500).barrier("again", 2)
        return result

    with network(2) as net:
        variables = {"SHOAL_SECRET": "ours", "SHOAL_PEER_TIMEOUT": "2"}
        assert run_ranks(2, whole, hosts=net.names, env=variables) == [None, b"yes"]
