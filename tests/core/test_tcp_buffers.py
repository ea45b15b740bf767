"""A TCP link reads from an op's buffers and writes into them, and must stop doing so when the op fails."""

import contextlib
import socket
import time

import numpy as np
import pytest

from shoal._collectives.plan import Builder, buffer, peer
from shoal._core import engine
from tests.core.engines import addresses, compile_plan

NBYTES = 200_000
DTYPE = engine.Dtype("uint8", 1)
FAILED = 9


class Wire:
    """Two engines, whose bytes the test carries. The sockets' buffers are far smaller than a frame."""

    def __init__(self, closer):
        self.engines, self._ends, self._carried = [engine.Engine(), engine.Engine()], [], [b"", b""]
        for rank, core in enumerate(self.engines):
            closer.callback(core.close)
            theirs, ours = map(closer.enter_context, socket.socketpair())
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
            ours.setblocking(False)
            core.attach_tcp(core.add_peer(), theirs.fileno())
            self._ends.append(ours)
            for channel in 1, 2:
                core.open_channel(channel, [rank, 1 - rank])

    def carry_until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            for rank, end in enumerate(self._ends):
                with contextlib.suppress(BlockingIOError):
                    self._carried[rank] = self._carried[rank] or end.recv(4096)
                    self._carried[rank] = self._carried[rank][self._ends[1 - rank].send(self._carried[rank]) :]
                self.engines[1 - rank].poll()

    def finish(self, *ops):
        self.carry_until(lambda: all(op.outcome != engine.PENDING for op in ops))
        return [op.outcome for op in ops]


@pytest.fixture
def wire():
    with contextlib.ExitStack() as closer:
        yield Wire(closer)


def plan_of(*steps):
    builder = Builder()
    for target, source in steps:
        builder.step(target, [source], NBYTES, NBYTES)
        builder.next_stage()
    return compile_plan(builder.plan(NBYTES))


def start_transfer(wire, kind, channel):
    sent, received = np.full(NBYTES, 7, np.uint8), np.zeros(NBYTES, np.uint8)
    sender, receiver = wire.engines
    if kind == "collective":
        recv = receiver.start(channel, plan_of((buffer(0), peer(0))), addresses(received))
        return sent, received, sender.start(channel, plan_of((peer(1), buffer(0))), addresses(sent)), recv
    recv = receiver.recv(channel, 0, 0, DTYPE, *addresses(received), NBYTES)
    return sent, received, sender.send(channel, 1, 0, DTYPE, *addresses(sent), NBYTES), recv


def check_link_still_works(wire, kind):
    _, received, *ops = transfer = start_transfer(wire, kind, 2)
    assert wire.finish(*ops) == [0, 0]
    assert np.array_equal(received, transfer[0])


@pytest.mark.parametrize("kind", ["collective", "send"])
def test_a_receiver_that_fails_in_the_middle_of_a_frame_is_not_written_again(wire, kind):
    _sent, received, send, recv = start_transfer(wire, kind, 1)
    wire.carry_until(lambda: received[0])
    wire.engines[1].fail_channel(1, FAILED)
    assert not received[-1]
    received[:] = 0
    assert wire.finish(send, recv) == [0, FAILED]
    check_link_still_works(wire, kind)
    assert not received.any()


@pytest.mark.parametrize("kind", ["collective", "send"])
def test_a_sender_that_fails_in_the_middle_of_a_frame_is_not_read_again(wire, kind):
    sent, received, send, recv = start_transfer(wire, kind, 1)
    wire.carry_until(lambda: received[0])
    wire.engines[0].fail_channel(1, FAILED)
    sent[:] = 1
    assert wire.finish(send, recv) == [FAILED, 0]
    assert (received == 7).all()
    check_link_still_works(wire, kind)


def test_a_later_stage_overwrites_a_source_only_after_it_has_been_sent(wire):
    sent, other, received = (np.full(NBYTES, value, np.uint8) for value in (7, 1, 0))
    send = wire.engines[0].start(1, plan_of((peer(1), buffer(0)), (buffer(0), buffer(1))), addresses(sent, other))
    recv = wire.engines[1].start(1, plan_of((buffer(0), peer(0))), addresses(received))
    assert wire.finish(send, recv) == [0, 0]
    assert (received == 7).all() and (sent == 1).all()
