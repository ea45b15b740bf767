"""Links within a host. A chunk for several peers is written once, and stays whole while any of them may read it."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shoal._collectives.plan import Builder, buffer, peer
from shoal._core import engine
from tests.core.engines import addresses, compile_plan, linked_engines

CHUNK = engine.SHARED_CHUNK_BYTES


def fan_out(size, rank, nbytes, *, paced):
    builder = Builder()
    for other in range(1, size) if rank == 0 else ():
        builder.step(peer(other), [buffer(0)], nbytes, CHUNK)
    if rank:
        builder.step(buffer(0), [peer(0)], nbytes, CHUNK)
    return compile_plan(builder.plan(CHUNK, 2, paced=paced))


def noise(nbytes, seed=0):
    return np.random.default_rng(seed).integers(0, 256, nbytes, np.uint8)


def resident_bytes(descriptor):
    return os.fstat(descriptor).st_blocks * 512


@pytest.mark.parametrize("readers", [1, 2, 5])
def test_only_data_for_several_readers_goes_over_the_board_whose_slots_are_used_again(readers):
    data = noise(3 * engine.BOARD_BYTES + 5000)
    with linked_engines(1 + readers, "shared", [1]) as engines:
        arrays = [data, *(np.zeros_like(data) for _ in range(readers))]
        plans = [fan_out(len(engines), rank, data.nbytes, paced=True) for rank in range(len(engines))]
        ops = [core.start(1, plan, addresses(x)) for core, plan, x in zip(engines, plans, arrays, strict=True)]
        assert [core.wait(op, 30) for core, op in zip(engines, ops, strict=True)] == [0] * len(engines)
        assert all(np.array_equal(x, data) for x in arrays)
        touched = resident_bytes(engines[0].presence_fd)
    assert touched < CHUNK if readers == 1 else CHUNK < touched < engine.BOARD_BYTES


@pytest.mark.parametrize("writer_leaves", [False, True])
def test_a_late_reader_gets_its_data_after_the_board_has_filled_up(writer_leaves):
    sent = [noise(CHUNK, seed) for seed in range(engine.BOARD_BYTES // CHUNK + 8)]
    with linked_engines(3, "shared", [1]) as engines:

        def run(rank, x):
            op = engines[rank].start(1, fan_out(3, rank, CHUNK, paced=False), addresses(x))
            assert engines[rank].wait(op, 30) == 0
            return x

        for data in sent:
            assert np.array_equal(run(0, data.copy()), run(1, np.zeros_like(data)))
        if writer_leaves:
            engines[0].close()
        for data in sent:
            assert np.array_equal(run(2, np.zeros_like(data)), data)


def test_slots_come_back_from_a_reader_that_leaves_without_reading():
    data, rounds = noise(CHUNK), engine.BOARD_BYTES // CHUNK - 4
    with linked_engines(4, "shared", [1]) as engines:

        def spread(size):
            for _ in range(rounds):
                for rank in range(3):
                    x = np.zeros_like(data) if rank else data
                    op = engines[rank].start(1, fan_out(size, rank, CHUNK, paced=False), addresses(x))
                    assert engines[rank].wait(op, 30) == 0
                    assert np.array_equal(x, data)

        spread(4)
        engines[3].close()
        while not any(event.type == "ended" for event in engines[0].take_events()):
            time.sleep(0.01)
        before = resident_bytes(engines[0].presence_fd)
        spread(3)
        assert rounds * CHUNK <= before == resident_bytes(engines[0].presence_fd)


@pytest.mark.parametrize("seed", range(3))
def test_links_of_a_large_host_carry_traffic_in_both_directions_with_their_few_slots(seed):
    assert engine.link_bytes(64) < engine.link_bytes(2) / 2
    chance, dtype = random.Random(seed), engine.Dtype("uint8", 1)
    messages = [(chance.randrange(2), noise(chance.choice([5000, 60_000, 700_000]), tag)) for tag in range(60)]
    with linked_engines(2, "shared", [1], ranks_on_host=64) as engines:
        sends = [
            (r, engines[r].send(1, 1 - r, tag, dtype, *addresses(x), x.nbytes)) for tag, (r, x) in enumerate(messages)
        ]
        for tag, (sender, data) in chance.sample(list(enumerate(messages)), len(messages)):
            core, x = engines[1 - sender], np.zeros_like(data)
            assert core.wait(core.recv(1, sender, tag, dtype, *addresses(x), x.nbytes), 30) == 0
            assert np.array_equal(x, data)
        assert all(engines[rank].wait(op, 30) == 0 for rank, op in sends)


@pytest.mark.parametrize("source", [0, engine.ANY_RANK])
def test_a_waiting_recv_gets_every_piece_of_a_slot_that_is_being_filled(source):
    chance, dtype = random.Random(1), engine.Dtype("uint8", 1)
    sizes = [chance.choice([1, 3000, 32 << 10, chance.randint(32 << 10, 3 * CHUNK)]) for _ in range(1500)]
    data = noise(3 * CHUNK + len(sizes))

    def play(rank):
        core, x = engines[rank], np.zeros(3 * CHUNK, np.uint8)
        for at, nbytes in enumerate(sizes):
            if at % 2 == rank:
                assert core.wait(core.send(1, 1 - rank, 0, dtype, *addresses(data[at:]), nbytes), 30) == 0
            else:
                assert core.wait(core.recv(1, source or 1 - rank, 0, dtype, *addresses(x), x.nbytes), 30) == 0
                assert np.array_equal(x[:nbytes], data[at : at + nbytes])

    with linked_engines(2, "shared", [1]) as engines, ThreadPoolExecutor(2) as pool:
        list(pool.map(play, range(2)))


@pytest.mark.parametrize(("offset", "tail"), [(0, 0), (1, 3), (63, 64), (17, 16 * 1024 + 70)])
def test_a_send_that_bypasses_the_cache_fills_exactly_its_destination(offset, tail):
    data, dtype = noise((12 << 20) + tail), engine.Dtype("uint8", 1)
    room = np.zeros(data.nbytes + 128, np.uint8)
    with linked_engines(2, "shared", [1]) as (sender, receiver):
        send = sender.send(1, 1, 0, dtype, *addresses(data), data.nbytes)
        assert receiver.wait(receiver.recv(1, 0, 0, dtype, *addresses(room[offset:]), data.nbytes), 30) == 0
        assert sender.wait(send, 30) == 0
    assert np.array_equal(room, np.pad(data, (offset, 128 - offset)))
