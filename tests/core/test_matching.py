"""Which send a recv gets."""

import random

import numpy as np
import pytest

from shoal._core import engine
from tests.core.engines import linked_engines

INT64 = engine.Dtype("int64", 1)


def flush(engines, sender):
    """Returns once rank 0 has all that the sender has sent."""
    ops = engines[sender].send(2, 0, 0, INT64, 0, 0), engines[0].recv(2, sender, 0, INT64, 0, 0)
    assert [engines[rank].wait(op, 60) for rank, op in zip((sender, 0), ops, strict=True)] == [0, 0]


@pytest.mark.parametrize("transport", ["shared", "tcp"])
@pytest.mark.parametrize("seed", range(4))
def test_each_send_and_recv_gets_the_oldest_match(transport, seed):
    """The reference searches two lists from their fronts."""
    choose = random.Random(seed).choice
    sends, recvs, pairs, kept = [], [], [], []
    with linked_engines(3, transport, [1, 2]) as engines:
        for number in range(400):
            tag, data = choose([-(2**63), -1, 0, 1, 2**63 - 1]), np.full(1, number)
            kept.append(data)
            if choose([True, False]):
                rank = choose([1, 2])
                engines[rank].send(1, 0, tag, INT64, data.ctypes.data, 8)
                flush(engines, rank)
                sends.append((tag, rank, number))
            else:
                rank = choose([1, 2, engine.ANY_RANK])
                recvs.append((tag, rank, data, engines[0].recv(1, rank, tag, INT64, data.ctypes.data, 8)))
            fitting = (
                (i, j)
                for i, send in enumerate(sends)
                for j, recv in enumerate(recvs)
                if send[0] == recv[0] and recv[1] in (send[1], engine.ANY_RANK)
            )
            if match := next(fitting, None):
                pairs.append((sends.pop(match[0]), recvs.pop(match[1])))
        assert len(pairs) > 100
        for (_, rank, number), (_, _, data, op) in pairs:
            assert (op.outcome, op.rank, data[0]) == (0, rank, number)
        assert all(op.outcome == engine.PENDING for *_, op in recvs)


def test_a_recv_that_has_failed_takes_no_send():
    with linked_engines(2, "shared", [1]) as (receiver, sender):
        first, second, sent = np.zeros(1, np.int64), np.zeros(1, np.int64), np.full(1, 7)
        failed = receiver.recv(1, engine.ANY_RANK, 0, INT64, first.ctypes.data, 8)
        later = receiver.recv(1, 1, 0, INT64, second.ctypes.data, 8)
        receiver.fail_op(failed.id, 9)
        sender.send(1, 0, 0, INT64, sent.ctypes.data, 8)
        assert (receiver.wait(later, 60), failed.outcome, first[0], second[0]) == (0, 9, 0, 7)


@pytest.mark.parametrize("transport", ["shared", "tcp"])
def test_sends_outlast_their_channels_failure_and_their_sender_only_if_asked(transport):
    with linked_engines(2, transport, [1, 2, 3]) as engines:
        receiver, sent, received = engines[0], np.arange(2000), np.zeros(2000, np.int64)
        for channel in (1, 3):
            engines[1].send(channel, 0, 0, INT64, sent.ctypes.data, sent.nbytes)
        flush(engines, 1)
        receiver.fail_channel(1, 9, keep_sends=True)
        receiver.fail_channel(3, 9)
        receiver.disconnect(1)
        assert "ended" in [event.type for event in receiver.take_events()]  # which frees the peer
        ops = [receiver.recv(channel, 1, 0, INT64, received.ctypes.data, received.nbytes) for channel in (3, 1, 1)]
        assert [op.outcome for op in ops] == [9, 0, 9]
        assert np.array_equal(received, sent)
