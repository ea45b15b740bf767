"""A process that outlives many peers keeps next to nothing of them."""

import ctypes
import gc

from shoal._core import engine
from shoal._mesh.node import Node
from tests.support.ranks import wait_until


class Mallinfo(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2)]


def heap_bytes():
    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = Mallinfo
    return mallinfo().in_use


def test_the_engine_frees_a_peer_that_has_gone():
    core = engine.Engine()
    before = heap_bytes()
    for _ in range(10_000):
        core.disconnect(core.add_peer())
        core.take_events()
    assert heap_bytes() - before < 10_000 * 100
    core.send_message(1, 7, b"to nobody")
    assert core.delivered(1) and core.queued_bytes(1) == 0
    core.close()


def test_a_node_forgets_the_peers_that_have_left_unless_something_still_refers_to_them():
    def visit():
        visitor = Node()
        visitor.connect(visitor.peers.add(host.me.info, None))
        peer = wait_until(lambda: host.peers.find(visitor.me.id))
        wait_until(lambda: peer.link == "up")
        visitor.close()
        wait_until(lambda: peer.departure)
        return peer

    host = Node()
    try:
        first, second_id = visit(), visit().id
        for _ in range(40):
            last_id = visit().id
        gc.collect()
        assert host.peers.find(first.id) is first is host.liveness.departed[0]
        assert host.peers.find(last_id).departure.kind == "exited"
        assert host.peers.find(second_id) is None
        assert len(host.peers.others()) < 20
    finally:
        host.close()
