"""send and recv."""

import time

import pytest
import torch
import torch.distributed as dist

from tests.backend.tensors import assert_same, values
from tests.support.ranks import run_ranks

COUNTS = [0, 1, 16_384, 16_385, 700_001]  # on both sides of what goes without waiting for its recv


def message(number, count):
    return values(number, (count,), torch.int32)


def test_messages_with_one_tag_arrive_in_the_order_sent_whatever_their_sizes(every_pair):
    counts = [*COUNTS, *COUNTS[::-1]]

    def run(rank):
        tensors = [message(n if rank == 0 else 99, count) for n, count in enumerate(counts)]
        for work in [dist.isend(x, 1) if rank == 0 else dist.irecv(x, 0) for x in tensors]:
            work.wait()
        for n, x in enumerate(tensors):
            assert_same(x, message(n, len(x)))

    every_pair.run(run)


@pytest.mark.parametrize("count", [3, 100_000])
def test_tags_let_a_recv_pick_its_message(every_pair, count):
    tags = [0, 1, -7, 2**40]

    def run(rank):
        if rank == 0:
            for work in [dist.isend(message(n, count), 1, tag=tag) for n, tag in enumerate(tags)]:
                work.wait()
            return
        for n, tag in reversed(list(enumerate(tags))):
            dist.recv(x := message(99, count), 0, tag=tag)
            assert_same(x, message(n, count))

    every_pair.run(run)


@pytest.mark.parametrize("count", [3, 100_000])
def test_a_recv_from_any_source_tells_who_sent(every_link, count):
    def run(rank):
        senders = []
        for _ in range(1, dist.get_world_size()) if rank == 0 else ():
            senders.append(dist.recv(x := message(99, count), tag=4))
            assert_same(x, message(senders[-1], count))
        if rank:
            dist.send(message(rank, count), 0, tag=4)
        return sorted(senders)

    assert every_link.run(run)[0] == list(range(1, every_link.size))


def test_in_a_subgroup_a_recv_names_the_global_rank_and_takes_no_message_of_another_group(trio):
    def run(rank):
        group = dist.new_group([1, 2])
        if rank == 2:
            dist.send(torch.tensor([1]), 1)
            dist.send(torch.tensor([2]), 1, group)
        elif rank == 1:
            assert (dist.recv(x := torch.tensor([0]), group=group), x.item()) == (2, 2)
            assert (dist.recv(x), x.item()) == (2, 1)
        dist.destroy_process_group(group)

    trio.run(run)


def test_batch_isend_irecv_trades_with_both_neighbours(every_link):
    def run(rank):
        size = dist.get_world_size()
        others = [(rank + 1) % size, (rank - 1) % size]
        inbox = [message(99, 200_000) for _ in others]
        operations = [dist.P2POp(dist.isend, message(rank, 200_000), other) for other in others]
        operations += [dist.P2POp(dist.irecv, x, other) for x, other in zip(inbox, others, strict=True)]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        for x, other in zip(inbox, others, strict=True):
            assert_same(x, message(other, 200_000))

    every_link.run(run)


def test_a_shorter_send_fills_the_start_of_the_tensor(pair):
    def run(rank):
        x = torch.zeros(4, 2)[:, 0]
        dist.send(torch.ones(2), 1) if rank == 0 else dist.recv(x, 0)
        return x.tolist()

    assert pair.run(run)[1] == [1, 1, 0, 0]


def test_thousands_of_sends_may_come_before_the_first_recv(every_pair):
    def run(rank):
        works = [dist.isend(torch.full((256,), n), 1) for n in range(3000)] if rank == 0 else []
        dist.barrier()
        for work in works:
            work.wait()
        for n in range(3000) if rank == 1 else ():
            dist.recv(x := torch.full((256,), -1), 0)
            assert x[-1] == n

    every_pair.run(run)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("destroy", [False, True], ids=["exit", "destroy"])
def test_a_send_that_is_pending_at_the_end_is_delivered(transport, destroy):
    def run(rank):
        if rank == 0:
            for count in COUNTS:
                dist.isend(message(1, count), 1)
        else:
            time.sleep(0.3)
            for count in COUNTS:
                dist.recv(x := message(99, count), 0)
                assert_same(x, message(1, count))
        if destroy:
            dist.destroy_process_group()

    run_ranks(2, run, backend="shoal", env={"SHOAL_TRANSPORT": transport})
