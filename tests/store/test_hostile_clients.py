"""The server against clients that are slow, broken or not of the job."""

import contextlib
import os
import random
import resource
import socket
import struct
import threading

import psutil
import pytest

from shoal._net import handshake
from shoal._store import base, errors, wire
from shoal._store.client import Client
from shoal._store.server import Server
from tests.store import raw
from tests.support.ranks import Job, free_port


@pytest.fixture
def server():
    with Server(secret=raw.SECRET) as running:
        yield running


@pytest.fixture
def client(server):
    with Client.of(server, 10, raw.SECRET) as connected:
        yield connected


def test_clients_that_stall_at_any_stage_delay_nobody(server, client):
    client.set("large", bytes(32 << 20))
    with contextlib.ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(raw.greeted(server.port)[0])
            stack.enter_context(raw.greeted(server.port)[0]).sendall(b"half a hello")
            stack.enter_context(raw.admitted(server.port)).sendall(raw.request(wire.SET, b"k", b"value")[:-2])
            stack.enter_context(raw.admitted(server.port)).sendall(raw.request(wire.GET, b"large"))  # never reads
        assert [client.add("n", 1) for _ in range(100)] == list(range(1, 101))
        assert not client.check(["k"])


def test_a_claimed_size_and_an_unread_reply_cost_the_server_no_memory(server, client):
    client.set("large", bytes(32 << 20))
    claim = raw.request(wire.SET, b"k", b"")[:-4] + struct.pack("<I", base.MAX_VALUE_BYTES) + b"x"
    before = psutil.Process().memory_info().rss
    with contextlib.ExitStack() as stack:
        for message in [claim, raw.request(wire.GET, b"large")] * 20:
            stack.enter_context(raw.admitted(server.port)).sendall(message)
        client.add("n", 1)
        assert psutil.Process().memory_info().rss - before < 100 << 20


def test_a_slow_reader_gets_the_value_as_it_was_when_it_asked(server, client):
    client.set("k", bytes(16 << 20))
    with raw.admitted(server.port) as slow, slow.makefile("rb") as stream:
        slow.sendall(raw.request(wire.GET, b"k"))
        (length,) = struct.unpack("<16xI", stream.read(20))
        client.append("k", b"more" * (8 << 20))
        assert stream.read(length) == bytes(16 << 20)


def test_a_request_may_arrive_a_byte_at_a_time(server, client):
    with raw.admitted(server.port) as slow:
        slow.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in raw.request(wire.SET, b"k", b"slow", b"", b"!"):
            assert not client.check(["k"])
            slow.sendall(bytes([byte]))
        assert client.multi_get(["k", ""]) == [b"slow", b"!"]


@pytest.mark.parametrize(
    "message",
    [
        raw.request(99),
        raw.request(wire.ADD),
        raw.request(wire.SET, b"k"),
        raw.request(wire.SET, b"k" * 8193, b""),
        raw.request(wire.SET, b"k", b"")[:-4] + struct.pack("<I", base.MAX_VALUE_BYTES + 1),
        wire.REQUEST.pack(wire.GET, base.MAX_CALL_KEYS + 1, 1, 0, 0),
        raw.request(wire.SET, b"k", b"v") * 2,
    ],
    ids=["op", "no key", "no value", "long key", "long value", "many keys", "two at once"],
)
def test_a_malformed_request_ends_its_connection_and_changes_nothing(server, client, message):
    with raw.admitted(server.port) as connection:
        connection.sendall(message)
        assert raw.rest(connection) == b""
    assert client.num_keys() == 0


def test_nothing_is_parsed_before_the_proof(server, client):
    recorded, greeting = raw.greeted(server.port)
    with recorded:
        hellos = [raw.hello(greeting), bytes(105), b""]  # a replay, a guess, and none
    for hello in hellos:
        connection, _ = raw.greeted(server.port)
        with connection:
            connection.sendall(hello + raw.request(wire.SET, b"k", b"v" * 100))
            assert not any(raw.rest(connection))
    assert client.num_keys() == 0


def test_a_proof_covers_every_byte_of_the_hello(server):
    for at in range(105):
        connection, greeting = raw.greeted(server.port)
        with connection:
            hello = bytearray(raw.hello(greeting))
            hello[at] ^= 1
            connection.sendall(hello)
            assert raw.rest(connection) == bytes(32)


def test_a_proof_that_was_made_for_another_service_is_refused(server):
    connection, greeting = raw.greeted(server.port)
    with connection:
        answer = handshake.Answer(wire.GREETING.pack(b"shoal\0\0\1", *greeting[1:]), raw.SECRET, bytes(33))
        connection.sendall(wire.MAGIC + answer.data[8:])
        assert raw.rest(connection) == bytes(32)


@pytest.mark.parametrize(("magic", "what"), [(b"shoalkv\1", "another version"), (b"SSH-2.0-", "something else")])
def test_a_client_says_what_answers_in_place_of_its_store(magic, what):
    def greet():
        with listener.accept()[0] as connection:
            connection.sendall(magic + bytes(65))
            raw.rest(connection)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (greeter := threading.Thread(target=greet)).start()
        with pytest.raises(errors.Refused, match=what):
            Client(*listener.getsockname(), 10)
        greeter.join()


@pytest.mark.parametrize("length", [1, 55, 56, 63, 64, 65, 119, 120, 1000])
def test_the_servers_hmac_agrees_with_pythons_for_any_length_of_secret(length):
    secret = random.Random(length).randbytes(length)
    with Server(secret=secret) as server, Client.of(server, 10, secret) as client:
        assert client.add("n", 1) == 1
        with pytest.raises(errors.Refused, match="another secret"):
            Client.of(server, 10, secret + b"x")


def test_a_request_that_lingers_on_a_replaced_connection_is_never_applied(server, client):
    slot = os.urandom(16)
    late = raw.request(wire.SET, b"k", b"stale", sequence=1)
    with raw.admitted(server.port, slot=slot) as old:
        old.sendall(late[:-1])
        with raw.admitted(server.port, slot=slot), contextlib.suppress(OSError):
            old.sendall(late[-1:])
            raw.rest(old)
    assert not client.check(["k"])


def test_unproven_that_take_every_descriptor_do_not_lock_the_job_out():
    port = free_port()

    def host(rank):
        with Server(port=port, secret=raw.SECRET) as server, Client.of(server, 60, raw.SECRET) as own:
            limit = psutil.Process().num_fds() + 30
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
            own.set("ready", "")
            return own.get("through")

    with Job(1, host) as job, contextlib.ExitStack() as stack:
        stack.enter_context(Client("127.0.0.1", port, 30, raw.SECRET)).get("ready")
        for _ in range(100):
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        stack.enter_context(Client("127.0.0.1", port, 10, raw.SECRET))
        with contextlib.suppress(errors.StoreUnreachable):  # the host may leave before it has answered
            stack.enter_context(Client("127.0.0.1", port, 10, raw.SECRET)).set("through", "yes")
        assert job.results() == [b"yes"]


def random_request(rng, sequence):
    op = rng.randrange(wire.LEAVE + 2)
    counts = {wire.SET: 4, wire.GET: 3, wire.COMPARE_SET: 3, wire.APPEND: 2, wire.PUSH: 2, wire.WAIT: 2}
    counts |= dict.fromkeys([wire.COUNT, wire.LIST, wire.EVENTS, wire.HOLD, wire.LEAVE], 0)
    words = [b"", b"a", b"b", b"1", b"-9223372036854775808", b"\xff", rng.randbytes(rng.randrange(400))]
    extremes = [0, 0, 1, 2, -1, 2**63 - 1, -(2**63)]
    message = bytearray(
        raw.request(
            op,
            *rng.choices(words, k=counts.get(op, 1)),
            sequence=rng.choice([rng.getrandbits(64), 0, 1]) if rng.random() < 0.05 else sequence,
            number=rng.choice(extremes),
            timeout_ms=rng.choice(extremes),
        )
    )
    if rng.random() < 0.25:
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(message))
            message[at : at + rng.randint(0, 4)] = rng.randbytes(rng.randint(0, 4))
    return message


@pytest.mark.parametrize("count", [6000, pytest.param(300_000, marks=pytest.mark.long)])
def test_the_server_survives_seeded_random_and_damaged_requests(server, client, count):
    rng = random.Random(count)
    client.set("the canary", "sings")
    slots = [rng.randbytes(16) for _ in range(8)]
    connections = {}
    answered = 0
    for sequence in range(count):
        if sequence % 50 == 0:
            slots = [*slots[1:], rng.randbytes(16)]
            if stale := connections.pop(next(iter(connections.keys() - set(slots)), None), None):
                stale.close()
        slot = rng.choice(slots)
        if slot not in connections:
            connections[slot] = raw.admitted(server.port, slot=slot)
            connections[slot].setblocking(False)
        try:
            with contextlib.suppress(BlockingIOError):
                if not connections[slot].recv(1 << 20):
                    raise ConnectionResetError
                answered += 1
            connections[slot].send(random_request(rng, sequence))
        except OSError:
            connections.pop(slot).close()
        assert client.get("the canary") == b"sings"
    for connection in connections.values():
        connection.close()
    assert answered > count / 10
    assert "the canary" in client.list_keys()
