"""Garbage on the sockets of a running job, and in the engine's frames."""

import asyncio
import contextlib
import ctypes
import os
import pickle
import random
import select
import socket
import struct
import time

import psutil
import pytest
import torch.distributed as dist

from shoal._core import engine as core
from shoal._diagnosis.reports import Query
from shoal._diagnosis.survey import request_report
from shoal._mesh import connection
from shoal._mesh.peer import PeerInfo
from tests.faults.trials import Trial, mark, marked, waits
from tests.faults.workloads import WORKLOADS

SECRET = b"the job's secret"
FIRST_KIND, MESSAGE, HEARTBEAT = 0x73680001, 0x73680009, 0x7368000A
CHANNEL = PORT = 5


def framed(data):
    return len(data).to_bytes(4, "little") + data


GOOD_REQUEST = framed(b'{"service": "Query", "body": {}}')
REQUESTS = [
    random.Random(0).randbytes(5000),
    b"GET / HTTP/1.1\r\n\r\n",
    b"\xff\xff\xff\xff",
    GOOD_REQUEST[:-5],
    framed(b"\xff\xfe"),
    framed(b"[1]"),
    framed(b"[" * 100_000),
    framed(b"{}"),
    framed(b'{"service": [], "body": {}}'),
    framed(b'{"service": "nothing", "body": {}}'),
    framed(b'{"service": "LinkRequest", "body": {"dialer": 3}}'),
    framed(b'{"service": "Query", "body": {"history": -1}}'),
    framed(b'{"service": "Query", "body": {"history": 1e400, "unknown": 1}}'),
]


@contextlib.contextmanager
def working_job():
    """Yields rank 1's PeerInfo. Whatever happens meanwhile, the job must go on without complaint."""

    def work(rank):
        run = WORKLOADS["blocking"](rank, 2, [])
        if rank == 1:
            peer_info = dist.group.WORLD.impl.node.me.info
            with open(f"{os.environ['TMPDIR']}/peer_info", "wb") as file:
                pickle.dump(peer_info, file)
            mark("listening")
        run(1)
        marked("abused")
        run(2)

    with Trial(work, "tcp", 2, env={"SHOAL_SECRET": SECRET.decode()}) as trial:
        trial.marked("listening")
        yield pickle.loads((trial.folder / "peer_info").read_bytes())
        trial.mark("abused")
        trial.results()
        assert not trial.warnings()


def answer_to(sock, data):
    """What comes back until the other side closes."""
    answer = b""
    with sock, contextlib.suppress(ConnectionError):
        sock.settimeout(30)
        sock.sendall(data)
        with contextlib.suppress(OSError):  # the other side may have reset the connection by now
            sock.shutdown(socket.SHUT_WR)
        while piece := sock.recv(4096):
            answer += piece
    return answer


def dial(peer_info: PeerInfo, secret, local=False):
    async def connect():
        return (await connection.dial(peer_info, secret, local=local)).socket

    return asyncio.run(connect())


@waits(1)
@pytest.mark.parametrize("local", [True, False], ids=["unix", "tcp"])
def test_a_bad_request_closes_its_connection_and_the_job_goes_on(local):
    with working_job() as peer_info:
        for request in REQUESTS:
            assert answer_to(dial(peer_info, SECRET, local), request) == b""
        assert b'"rank": 1' in answer_to(dial(peer_info, SECRET, local), GOOD_REQUEST)


@waits(1)
def test_a_stranger_gets_a_challenge_and_nothing_else():
    with working_job() as peer_info:
        for data in (*REQUESTS, b"shoal\0\0\1", b"shoal\0\0\1" + bytes(64) + REQUESTS[3]):
            answer = answer_to(socket.create_connection((peer_info.addresses[0], peer_info.port)), data)
            assert not answer[56:].strip(b"\0")
        for secret in (b"", b"a guess"):
            with pytest.raises(connection.WrongSecret):
                dial(peer_info, secret)


@waits(1)
def test_a_huge_stated_length_is_refused_without_waiting_for_the_bytes():
    with working_job() as peer_info, dial(peer_info, SECRET) as sock:
        sock.settimeout(10)
        sock.sendall(b"\xff\xff\xff\x7f")
        assert sock.recv(1) == b""


@waits(1)
def test_strangers_that_say_nothing_do_not_keep_a_member_out():
    async def ask(peer_info):
        with await connection.dial(peer_info, SECRET, local=False) as member:
            return await request_report(member, Query())

    with working_job() as peer_info, contextlib.ExitStack() as strangers:
        for _ in range(300):
            strangers.enter_context(socket.create_connection((peer_info.addresses[0], peer_info.port)))
        assert asyncio.run(ask(peer_info)).rank == 1


@waits(1)
def test_another_user_is_not_admitted():
    def ask_as_nobody(peer_info):
        os.setuid(65534)
        sock = socket.socket(socket.AF_UNIX)
        sock.connect(f"\0{connection.UNIX_PREFIX}{peer_info.id}")
        return answer_to(sock, GOOD_REQUEST)

    if os.geteuid():
        pytest.skip("only root can become another user")
    with working_job() as peer_info, Trial(lambda _: ask_as_nobody(peer_info), size=1, init=False) as stranger:
        assert stranger.outcomes()[0].value == b""


@waits(1)
@pytest.mark.parametrize(("links", "expected"), [("shared", set()), ("tcp", {"127.0.0.1"})])
def test_a_job_on_one_host_listens_on_no_network(links, expected):
    def work(rank):
        return {c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}

    with Trial(work, links, 2) as trial:
        assert trial.results() == [expected] * 2


def frame(kind, payload=b"", channel=0, number=0, signature=0, label=0, total=0, offset=0, size=None):
    size = len(payload) if size is None else size
    return struct.pack("<II6Q8x", kind, size, channel, number, signature, label, total, offset) + payload


def message(text):
    body = struct.pack("<Q", len(text)) + text
    return frame(MESSAGE, body, PORT, label=1, total=len(body))


def plausible_frame(chance):
    """Mostly right, so that it gets past the first checks."""

    def number(usual):
        return usual if chance.random() < 0.85 else chance.choice((0, 1, 8, 64, 1 << 31, (1 << 63), (1 << 64) - 1))

    payload = chance.choice((b"", chance.randbytes(chance.choice((8, 64, 65, 9000))), message(b"hello")[64:]))
    fields = (CHANNEL, chance.randrange(3), 0, 1, len(payload), 0)
    kind = chance.randint(FIRST_KIND, HEARTBEAT + (chance.random() < 0.1))
    return frame(kind, payload, *map(number, fields), size=number(len(payload)) & 0xFFFFFFFF)


def feed(engine, data, peer=None):
    """Sends bytes over a new link and closes it. Returns why the engine says that it ended."""
    peer = engine.add_peer() if peer is None else peer
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            engine.attach_tcp(peer, theirs.fileno())
        with contextlib.suppress(ConnectionError):
            ours.sendall(data)
            ours.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + 30
        while select.select([engine.events_fd], [], [], max(0, deadline - time.monotonic()))[0]:
            for event in engine.take_events():
                if (event.type, event.peer) == ("ended", peer):
                    return event.text.decode()
    raise AssertionError("the link did not end")


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (bytes(64), "sent a frame of an unknown kind"),
        (frame(MESSAGE, size=0xFFFFFFFF, total=1 << 40), "sent a frame that is too long"),
        (frame(MESSAGE, bytes(8), label=1, total=1 << 62), "sent a message of an impossible size"),
        (frame(MESSAGE, b"\xff" * 8, label=1, total=100), "sent a message whose parts exceed it"),
        (message(b"hello")[:-1], ""),
    ],
    ids=["garbage", "huge frame", "huge message", "huge part", "cut frame"],
)
def test_a_bad_frame_ends_its_link_and_no_other(data, reason):
    engine = core.Engine()
    try:
        assert feed(engine, data) == reason
        assert engine.receive_message(PORT, 0) is None
        feed(engine, message(b"hello"))
        assert engine.receive_message(PORT, 10)[1] == b"hello"
    finally:
        engine.close()


def fuzz(seed):
    chance, reasons = random.Random(seed), set()
    for _ in range(400):
        engine, memory = core.Engine(), ctypes.create_string_buffer(b"\xaa" * 192, 192)
        peer = engine.add_peer()
        engine.open_channel(CHANNEL, [0, peer])
        engine.recv(CHANNEL, 1, 0, core.Dtype("uint8/1", 1), ctypes.addressof(memory) + 64, 64)
        data = bytearray(b"".join(plausible_frame(chance) for _ in range(chance.randint(1, 8))))
        for _ in range(chance.choice((0, 0, 1, 5))):
            data[chance.randrange(len(data))] = chance.randrange(256)
        reasons.add(feed(engine, data[: chance.choice((len(data), chance.randrange(len(data))))], peer))
        feed(engine, message(b"still here"))
        assert b"still here" in [found[1] for found in iter(lambda e=engine: e.receive_message(PORT, 0), None)]
        engine.close()
        assert memory.raw[:64] + memory.raw[128:] == b"\xaa" * 128
    return reasons


@waits(3)
def test_fuzzed_frames_neither_crash_the_engine_nor_write_outside_a_recv():
    with Trial(fuzz, size=2, init=False) as trial:
        assert len(set.union(*trial.results())) >= 7, "the fuzzer no longer reaches the parser's checks"
