"""The store's native server and client, from many threads. `make sanitize` runs these too."""

import itertools
import socket

import pytest

from shoal._store.client import Client
from shoal._store.server import Server
from tests.core.members import in_threads


@pytest.mark.parametrize("tcp_only", [False, True])
def test_many_clients_use_every_call_at_once(tcp_only):
    def use(number):
        with (
            Client("127.0.0.1", server.port, 60, b"secret", tcp_only=tcp_only) as store,
            store.watch("turn/") as watch,
        ):
            store.barrier("watching", 6)
            for turn in range(20):
                store.set(f"turn/{turn}/{number}", bytes(turn**4), ephemeral=turn % 2 == 0)
                assert len(store.get(f"turn/{turn}/{(number + 1) % 6}")) == turn**4
                store.add("count", 1)
                store.append("log", b"x")
                store.compare_set("first", "", str(number))
                store.queue_push("queue", b"item")
                assert store.queue_pop("queue") == b"item"
            assert len(list(itertools.islice(watch, 120))) == 120
            store.barrier("done", 6)
            store.delete_key(f"turn/1/{number}")
            assert "count" in store.list_keys()
            return store.add("count", 0), len(store.get("log")), store.get("first")

    with Server(secret=b"secret") as server:
        (result,) = set(in_threads(6, use))
    assert result[:2] == (120, 120)


def test_clients_that_time_out_or_hang_up_in_mid_request_harm_nobody():
    def use(number):
        for turn in range(10):
            with socket.create_connection(("127.0.0.1", server.port)) as stranger:
                stranger.sendall(bytes(range(turn * number)))
            with Client.of(server) as store:
                with pytest.raises(RuntimeError):
                    store.wait(["never"], 0.002)
                store.add("count", 1)

    with Server() as server, Client.of(server) as store:
        in_threads(4, use)
        assert store.get("count") == b"40"


def test_a_server_that_stops_ends_the_waits_of_its_clients():
    def use(number):
        with Client.of(server) as store:
            if number == 0:
                store.wait([f"here {other}" for other in (1, 2, 3)])
                return server.close()
            with pytest.raises(RuntimeError):
                store.set(f"here {number}", "")
                store.get("never")

    with Server() as server:
        in_threads(4, use)
