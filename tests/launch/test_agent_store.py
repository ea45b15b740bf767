"""The store that the launcher offers at MASTER_PORT, with torch's own server as the reference."""

import contextlib
import os
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from tests.launch.launchers import Launchers
from tests.support.ranks import wait_until

HELLO = b"\0" + struct.pack("=I", 0x3C85F7CE)

KEY, VALUE = st.sampled_from("abc"), st.sampled_from([b"", b"1", b"\0\xff", b"x" * 100_000])
KEYS = st.lists(KEY, min_size=1, max_size=3, unique=True)
CALLS = st.one_of(
    st.tuples(st.sampled_from(["set", "append"]), KEY, VALUE),
    st.tuples(st.sampled_from(["get", "delete_key"]), KEY),
    st.tuples(st.sampled_from(["check", "wait", "multi_get"]), KEYS),
    st.tuples(st.just("compare_set"), KEY, VALUE, VALUE),
    st.tuples(st.just("multi_set"), st.just(["a", "b"]), st.tuples(VALUE, VALUE)),
    st.tuples(st.just("add"), st.just("counter"), st.integers(-(2**40), 2**40)),
    st.tuples(st.just("queue_push"), st.just("queue"), VALUE),
    st.sampled_from([("queue_pop", "queue", False), ("queue_len", "queue"), ("check", ["queue"])]),
    st.sampled_from([("num_keys",), ("list_keys",), ("get", "counter")]),
)
ALL_REDUCE = """
    import torch, torch.distributed as dist
    dist.init_process_group(%r)
    total = torch.tensor([rank + 1])
    dist.all_reduce(total)
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with contextlib.closing(Launchers(tmp_path_factory.mktemp("store"))) as launchers:
        started = launchers.run("", "print([int(os.environ['MASTER_PORT'])]); time.sleep(600)")
        [started.port] = started.expect("]\n").values()[0]
        yield started


@pytest.fixture(scope="module")
def reference():
    return dist.TCPStore("::", 0, is_master=True)


def client(port):
    """At "::", which is loopback without a question to the name server."""
    return dist.TCPStore("::", port, timeout=timedelta(seconds=30))


def outcome(store, name, *arguments):
    try:
        result = getattr(store, name)(*arguments)
    except dist.DistError as error:
        return type(error)
    return sorted(result) if name == "list_keys" else result


def test_it_answers_torchs_client_as_torchs_server_does(job, reference):
    ours, theirs = client(job.port), client(reference.port)

    @given(st.lists(CALLS, min_size=8, max_size=25))
    def compare(calls):
        for store in (ours, theirs):
            for key in store.list_keys():
                store.delete_key(key)
        for name, *arguments in calls:
            awaited = arguments if name == "get" else arguments[0] if name in ("wait", "multi_get") else []
            if theirs.check(awaited):
                assert outcome(ours, name, *arguments) == outcome(theirs, name, *arguments)

    compare()


def test_a_client_goes_on_after_a_wait_has_timed_out(job):
    store = client(job.port)
    with pytest.raises(dist.DistStoreError, match="timeout"):
        store.wait(["late"], timedelta(seconds=0.01))
    store.set("late", "now")
    assert store.get("late") == b"now"


@pytest.mark.skipif(not hasattr(dist.TCPStore, "barrier"), reason="the stores of this torch have no barrier")
def test_waits_barriers_and_queues_wake_their_clients(job):
    def take_part(number):
        store = client(job.port)
        store.set(f"here{number}", "")
        store.wait([f"here{other}" for other in range(4)])
        store.add("before", 1)
        store.barrier("barrier", 4)
        return store.add("before", 0), store.queue_pop("work")

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(take_part, range(4))
        store = client(job.port)
        wait_until(lambda: store.check(["barrier"]) and store.get("barrier") == b"4")
        for item in "abcd":
            store.queue_push("work", item)
        assert sorted(results) == [(4, item) for item in (b"a", b"b", b"c", b"d")]


@pytest.mark.parametrize(
    "garbage",
    [b"GET / HTTP/1.1\r\n\r\n", b"\0oops", HELLO + b"\xee", HELLO + b"\1" + struct.pack("=q", 1 << 60)],
)
def test_bad_input_closes_that_connection_and_the_store_goes_on(job, garbage):
    with socket.create_connection(("127.0.0.1", job.port)) as stalled:
        stalled.sendall(HELLO + b"\1\5")
        with socket.create_connection(("127.0.0.1", job.port), timeout=10) as connection:
            connection.sendall(garbage)
            with contextlib.suppress(ConnectionResetError):
                assert connection.recv(100) == b""
        assert client(job.port).add("still works", 1) > 0
    assert "Traceback" not in job.err


def test_another_user_is_not_admitted(job):
    if os.geteuid() != 0:
        pytest.skip("only root can act as another user")
    ping = f"""if True:
        import contextlib, encodings.idna, os, socket, sys
        os.setuid(int(sys.argv[1]))
        with socket.create_connection(("127.0.0.1", {job.port})) as connection, contextlib.suppress(OSError):
            connection.sendall({HELLO!r} + b"\\x0dpong")
            print(connection.recv(4).decode(), end="")
    """
    answers = [subprocess.check_output([sys.executable, "-c", ping, user]) for user in ("0", "65534")]
    assert answers == [b"pong", b""]


def test_another_user_who_hangs_up_at_once_is_not_admitted_either(job):
    if os.geteuid() != 0:
        pytest.skip("only root can act as another user")
    request = HELLO + b"\1" + struct.pack("=q9sq", 9, b"/stranger", 0)  # torch adds the slash
    set_and_reset = f"""if True:
        import encodings.idna, os, socket, struct
        os.setuid(65534)
        with socket.create_connection(("127.0.0.1", {job.port})) as connection:
            connection.sendall({request!r})
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    """
    [supervisor] = psutil.Process(job.process.pid).children()
    supervisor.suspend()  # so that the connection has gone before the launcher looks at it
    try:
        subprocess.run([sys.executable, "-c", set_and_reset], check=True)
    finally:
        supervisor.resume()
    assert not client(job.port).check(["stranger"])


def test_a_gloo_job_restarts_on_an_empty_store_and_listens_on_loopback_alone(launchers):
    source = f"""{ALL_REDUCE % "gloo"}
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        if rank == 1:
            dist.destroy_process_group()
            wait_for("noticed")
            raise ValueError("the cause")
        import atexit
        atexit.register(Path("noticed").touch)
        dist.barrier()
    print(json.dumps([total.item(), os.getpid()]))
    wait_for("go")
    if rank == 1:
        wait_for("rank 0 has ended")
        store = dist.distributed_c10d._get_default_store()
        print("the store says", store.add("alive", 1))
    """
    job = launchers.run("-n 2 --max-restarts 1", source).expect("[3, ", 2)
    sockets = [one for process in psutil.Process(job.process.pid).children(True) for one in process.net_connections()]
    assert {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN} - {"::1"} == {"127.0.0.1"}
    (launchers.folder / "go").touch()
    wait_until(lambda: not psutil.pid_exists(job.values()[0][1]))
    (launchers.folder / "rank 0 has ended").touch()
    assert "[1] the store says 1" in job.succeeded().out
    assert job.err.count("Traceback") == 1
    assert job.err.endswith("ValueError: the cause\nshoal: restart 1 of 1\n")


def test_a_shoal_job_names_the_killed_rank_and_not_those_that_lost_it(launchers):
    source = f"""{ALL_REDUCE % "shoal"}
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()
    """
    job = launchers.run("-n 3", source)
    assert job.code == 137
    assert "shoal: later, ranks 0, 2 raised shoal.PeerLost\nshoal: rank 1 (pid" in job.err
    assert "the job's last operations are in" in job.err
    assert "Traceback" not in job.err
