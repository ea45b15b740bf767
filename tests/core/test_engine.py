"""The engine without torch, from many threads. `make sanitize` runs these under the sanitizers too."""

import itertools
import time

import numpy as np
import pytest

from shoal._collectives.plan import Builder, buffer
from shoal._core import engine
from tests.core.members import in_threads, run_members

COUNTS = [0, 1, 33, 9000, 150_001]


@pytest.fixture(params=["auto", "tcp"])
def transport(request, monkeypatch):
    monkeypatch.setenv("SHOAL_TRANSPORT", request.param)


@pytest.mark.parametrize("size", [2, 5])
def test_every_collective_is_right(transport, size):
    def run(member):
        rank = member.rank
        for count in COUNTS[:-1] if size > 2 else COUNTS:
            member.total(count)
            blocks = [[np.arange(count) + 10 * sender + to for to in range(size)] for sender in range(size)]
            own, outputs = blocks[rank], [np.empty(count, np.int64) for _ in range(size)]
            column = [row[rank] for row in blocks]
            assert member.run("all_to_all", [count] * 2 * size, own + outputs) == 0
            assert np.array_equal(outputs, column)
            assert member.run("all_gather", [count] * size, own[:1] + outputs) == 0
            assert np.array_equal(outputs, [row[0] for row in blocks])
            assert member.run("reduce_scatter", [count] * size, outputs[:1] + own) == 0
            assert np.array_equal(outputs[0], sum(column))
            assert member.run("scatter", [count], outputs[:1] + own, root=1) == 0
            assert member.run("gather", [count], own[1:2] + outputs, root=0) == 0
            assert np.array_equal(outputs[0], own[1] if rank == 0 else column[1])
            assert member.run("reduce", [count], own[:1], root=1) == 0
            assert member.run("broadcast", [count], own[:1], root=1) == 0
            assert np.array_equal(own[0], np.arange(count) * size + 10 * sum(range(size)))

    run_members(size, run)


@pytest.mark.parametrize("waiting", range(6))
def test_reductions_are_right_however_many_slots_hold_sends_that_wait(waiting):
    """Past a few, the link takes back all that it has lent: also the slots that a reduction has just refilled."""

    def run(member):
        other, count = 1 - member.rank, 100_001
        sent = [np.full(2000, tag) for tag in range(waiting)]
        assert all(member.wait(member.send(x, other, tag)) == 0 for tag, x in enumerate(sent))
        blocks = [[np.arange(count) * (1 + sender) + to for to in range(2)] for sender in range(2)]
        assert member.run("reduce_scatter", [count] * 2, [part := np.empty(count, np.int64), *blocks[member.rank]]) == 0
        assert np.array_equal(part, blocks[0][member.rank] + blocks[1][member.rank])
        assert member.run("all_reduce", [count], [whole := blocks[member.rank][0].copy()]) == 0
        assert np.array_equal(whole, blocks[0][0] + blocks[1][0])
        for tag, x in enumerate(sent):
            assert member.wait(member.recv(received := np.empty_like(x), other, tag)) == 0
            assert np.array_equal(received, x)

    run_members(2, run)


def test_threads_share_the_engine_for_collectives_transfers_messages_and_questions(transport):
    def collectives(member):
        for count in COUNTS * 3:
            member.total(count)

    def polled(member):
        arrays = [np.ones(count, np.int64) for count in COUNTS * 2]
        ops = [member.start("all_reduce", [len(x)], [x]) for x in arrays]
        while ops[-1].outcome == engine.PENDING:
            member.engine.poll()
            time.sleep(0.0005)
        assert all((x == 3).all() for x in arrays)

    def transfers(member):
        for tag, count in enumerate(COUNTS * 3):
            sent, received = np.full(count, tag), np.empty(count, np.int64)
            ops = member.send(sent, (member.rank + 1) % 3, tag), member.recv(received, engine.ANY_RANK, tag)
            assert [member.wait(op) for op in ops] == [0, 0]
            assert np.array_equal(sent, received)

    def messages(member):
        for count in COUNTS * 3:
            member.engine.send_message(member.roster.peers[member.rank - 1].index, 7, b"head", [np.arange(count), b""])
        parts = [member.engine.receive_message(7, 60)[2][0] for _ in COUNTS * 3]
        assert sorted(map(bytes, parts)) == sorted(np.arange(count).tobytes() for count in COUNTS * 3)

    def questions(member):
        for _ in range(30):
            assert all(record.outcome == engine.PENDING for record in member.engine.pending())
            member.engine.history(50), member.engine.silences(), member.engine.threads()
            time.sleep(0.002)

    def run(member):
        jobs = [collectives, collectives, polled, transfers, messages, questions]
        in_threads(len(jobs), lambda number: jobs[number](member.subgroup(1 + number)))

    run_members(3, run)


def test_the_engines_own_thread_finishes_ops_and_announces_each_once(transport):
    def run(member):
        arrays = [np.ones(count, np.int64) for count in COUNTS * 4]
        if member.rank:
            assert member.wait(member.recv(np.empty(0, np.int64), 0)) == 0
        ops = [member.start("all_reduce", [len(x)], [x]) for x in arrays]
        if member.rank:
            return member.wait(ops[-1])
        go, announced = member.send(arrays[0], 1), []
        while ops[-1].id not in announced:
            announced += member.engine.take_finished()
        assert [number for number in announced if number != go.id] == [op.id for op in ops]
        assert all((x == 2).all() for x in arrays)

    run_members(2, run)


def test_a_channel_that_ends_in_mid_transfer_leaves_its_buffers_and_the_other_channels_alone(transport):
    def run(member):
        other = 1 - member.rank
        for turn in range(1, 13):
            doomed, arrays = member.subgroup(turn), [np.ones(400_000, np.int64) for _ in range(3)]
            ops = [
                doomed.start("all_reduce", [400_000], arrays[:1]),
                doomed.send(arrays[1], other),
                doomed.recv(arrays[2], other),
            ]
            time.sleep(0.0003 * turn * member.rank)
            member.engine.fail_channel(doomed.id, 9) if turn % 2 else member.engine.close_channel(doomed.id)
            assert {op.outcome for op in ops} <= {0, 9 if turn % 2 else engine.CLOSED}
            for x in arrays:
                x[:] = -1
            member.total(20_000)
            assert all((x == -1).all() for x in arrays)

    run_members(2, run)


def test_ranks_that_disagree_all_fail(transport):
    def run(member):
        x = np.ones(50_000 + (member.rank == 2), np.int64)
        assert member.run("all_reduce", [len(x)], [x]) != 0
        return member.log.fault.kind, member.log.fault.ranks

    assert run_members(3, run) == [("Mismatch", [2])] * 3


def test_a_link_that_ends_under_waiting_threads_fails_them_all(transport):
    def run(member):
        groups = [member.subgroup(1 + number) for number in range(3)]
        member.total(1)

        def use(number):
            x = np.zeros(60_000, np.int64)
            for turn in itertools.count():
                if (member.rank, number, turn) == (1, 0, 5):
                    member.engine.disconnect(member.roster.peers[0].index)
                if groups[number].run("all_reduce", [len(x)], [x]):
                    return groups[number].log.fault.kind

        return in_threads(3, use)

    assert run_members(2, run) == [["PeerLost"] * 3] * 2


def test_closing_the_engine_wakes_all_who_wait_in_it():
    core, dtype = engine.Engine(), engine.Dtype("uint8/1", 1)
    core.open_channel(1, [0])
    op = core.recv(1, 0, 0, dtype, 0, 0)

    def close():
        while sum(len(record.waiters) for record in core.pending()) < 2:
            time.sleep(0.001)
        core.close()

    waits = [lambda: core.wait(op, 60)] * 2 + [lambda: core.receive_message(7, 60), close]
    assert in_threads(4, lambda number: waits[number]()) == [engine.CLOSED, engine.CLOSED, None, None]


@pytest.mark.parametrize("path", engine.vector_paths())
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float16", "float32", "int64", "complex128"])
def test_a_kernel_keeps_within_buffers_of_any_length(path, dtype):
    core = engine.Engine()
    core.open_channel(1, [0])
    for count, sources in itertools.product([1, 15, 65, 2049], [2, 3]):
        arrays, builder = [(np.arange(count) % 50).astype(dtype) for _ in range(sources)], Builder()
        builder.step(buffer(0), map(buffer, range(sources)), arrays[0].nbytes, 1 << 16)
        plan = engine.Plan("", 0, [], builder.plan(1 << 16).body, 1 << 16, 1, False, 0, (dtype, "sum", path))
        assert core.run(1, plan, tuple(x.ctypes.data for x in arrays)) == 0
        assert np.array_equal(arrays[0], arrays[1] * sources)
    core.close()


def test_a_collective_records_the_site_that_it_is_given():
    def run(member):
        earlier = eval(compile("engine.Caller()", "train.py", "eval"))
        ops = [member.engine.start(*member._arguments("barrier", (), (), -1), caller) for caller in (earlier, None)]
        assert [member.wait(op) for op in ops] == [0, 0]
        return [record.site.rpartition(":")[0] for record in member.engine.history(2)]

    assert run_members(2, run) == [["train.py", __file__]] * 2
