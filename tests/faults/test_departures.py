"""Ranks that die, leave or fall silent, and what is left afterwards."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import shoal
from tests.faults.trials import LARGE, Trial, join, line_of, mark, marked, waits
from tests.support.ranks import wait_until

both_links = pytest.mark.parametrize("links", ["shared", "tcp"])


@waits(1)
@both_links
def test_a_rank_that_exits_early_is_said_to_have_finished_after_its_last_collective(links):
    def work(rank):
        for _ in range(3 if rank == 1 else 4):
            dist.all_reduce(torch.ones(1))

    with Trial(work, links) as trial:
        for message in trial.errors(shoal.PeerLost, [1], [0, 2, 3]):
            assert 'finished after collective 3 of group "world"' in message
            assert line_of(work, "all_reduce") in message
        trial.results([1])


@waits(2)
@both_links
def test_a_rank_that_exits_when_nobody_needs_it_is_no_error(links):
    def work(rank):
        pair = dist.new_group([0, 1])
        dist.all_reduce(torch.ones(1))
        tensor = torch.full((3,), float(rank))
        if rank == 2:
            dist.send(tensor, 0)
        if rank < 2:
            marked("gone")
            if rank == 0:
                dist.recv(tensor, 2)
            time.sleep(0.5 * rank)
            dist.all_reduce(tensor, group=pair)
        return tensor.tolist()

    with Trial(work, links) as trial:
        trial.results([2, 3])
        trial.mark("gone")
        assert trial.results([0, 1]) == [[3, 3, 3]] * 2
        assert not trial.warnings()


@waits(4)
@pytest.mark.parametrize(("links", "raises"), [("shared", False), ("tcp", True)])
def test_a_rank_that_had_no_link_to_the_leaver_learns_how_it_left(links, raises):
    def work(rank):
        if rank == 13 and raises:
            raise ValueError("a bad batch")
        if rank == 6:
            marked("gone")
            dist.recv(torch.empty(1), 13)
        if rank != 13:
            marked("done")

    with Trial(work, links, LARGE) as trial:
        trial.exit_codes([13], 90)
        trial.mark("gone")
        (message,) = trial.errors(shoal.PeerLost, [13], [6])
    assert ("raised ValueError: a bad batch" if raises else "finished before the first collective") in message


@waits(1)
def test_a_recv_from_any_rank_fails_once_all_senders_have_left():
    with Trial(lambda rank: rank or dist.recv(torch.empty(1))) as trial:
        (outcome,) = trial.outcomes([0])
    assert isinstance(outcome.error, shoal.PeerLost)


@waits(1)
def test_the_first_cause_survives_a_neighbour_that_catches_the_error_and_exits_normally():
    def work(rank):
        pairs = [dist.new_group([first, first + 1]) for first in range(3)]
        if rank == 0:
            raise ValueError("a bad batch")
        try:
            dist.barrier(pairs[rank - 1])
            dist.barrier(pairs[rank])
        except shoal.PeerLost as error:
            return error.ranks, "a bad batch" in str(error)

    with Trial(work) as trial:
        assert trial.results([1, 2, 3]) == [([0], True)] * 3


@waits(1)
def test_a_rank_that_raised_is_blamed_and_not_one_that_a_launcher_killed_after_it():
    def work(rank):
        dist.barrier()
        if rank == 3:
            raise ValueError("a bad batch")
        marked("killed")
        dist.barrier()

    with Trial(work) as trial:
        trial.exit_codes([3])
        time.sleep(0.5)
        trial.signal(1)
        trial.exit_codes([1])
        trial.mark("killed")
        trial.errors(shoal.PeerLost, [3], [0, 2])


@waits(1)
@both_links
def test_a_death_is_seen_while_the_ranks_forked_child_lives_on(links):
    def work(rank):
        dist.barrier()
        if rank == 2:
            if os.fork() == 0:
                try:
                    mark("forked")
                    marked("seen")
                    mark("outlived")
                finally:
                    os._exit(0)
            marked("forked")
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()

    with Trial(work, links) as trial:
        messages = trial.errors(shoal.PeerLost, [2], [0, 1, 3])
        trial.mark("seen")
        trial.marked("outlived")
    assert all("killed or crashed" in message for message in messages)


@waits(12)
def test_a_script_that_raises_is_missed_although_a_thread_keeps_its_process_alive():
    script = (
        "import sys, threading, torch.distributed as dist, shoal\n"
        "dist.init_process_group('shoal', init_method=sys.argv[1], rank=1, world_size=2)\n"
        "threading.Thread(target=threading.Event().wait).start()\n"
        "raise ValueError('a bad batch')\n"
    )
    with Trial(lambda rank: (join(0, 2), dist.barrier()), size=1, init=False) as trial:
        command = [sys.executable, "-c", script, f"file://{trial.folder}/store"]
        with subprocess.Popen(command, env={**os.environ, "TMPDIR": str(trial.folder)}) as process:
            try:
                assert "raised ValueError: a bad batch" in trial.errors(shoal.PeerLost, [1])[0]
                assert process.poll() is None
            finally:
                process.kill()


@waits(14)
@pytest.mark.parametrize("links", ["shared", "tcp", "hosts"])
def test_a_silent_rank_gets_one_warning_after_ten_seconds_and_the_job_goes_on_when_it_returns(links):
    def work(rank):
        mark(f"ready-{rank}")
        marked("silent")
        tensor = torch.ones(100_000)
        dist.all_reduce(tensor)
        return tensor.unique().tolist()

    with Trial(work, links) as trial:
        for rank in range(4):
            trial.marked(f"ready-{rank}")
        began = time.monotonic()
        trial.network.unplug(2) if links == "hosts" else trial.signal(3, signal.SIGSTOP)
        trial.mark("silent")
        wait_until(lambda: trial.warnings("rank 3 (pid"), 50)
        assert time.monotonic() - began > 9
        time.sleep(1)
        trial.network.plug(2) if links == "hosts" else trial.signal(3, signal.SIGCONT)
        assert trial.results() == [[4]] * 4
        assert len(trial.warnings("rank 3 (pid")) == 1


@waits(28)
def test_a_network_that_returns_in_time_is_no_loss_although_tcp_retries_only_after_the_timeout():
    def work(rank):
        mark(f"ready-{rank}")
        marked("unplugged")
        dist.barrier()

    # TCP retries about 13 s and 26 s into an outage.
    with Trial(work, "hosts", env={"SHOAL_PEER_TIMEOUT": "22"}) as trial:
        for rank in range(4):
            trial.marked(f"ready-{rank}")
        trial.network.unplug(2)
        trial.mark("unplugged")
        time.sleep(15)
        trial.network.plug(2)
        trial.results()


@waits(5)
@both_links
def test_a_rank_that_returns_too_late_learns_that_it_was_given_up(links):
    def work(rank):
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(0.5)
        dist.barrier()

    with Trial(work, links, env={"SHOAL_PEER_TIMEOUT": "4"}) as trial:
        trial.errors(shoal.PeerLost, [1], [0, 2, 3])
        trial.signal(1, signal.SIGCONT)
        assert "gave this one up" in trial.errors(shoal.PeerLost, [1], [1])[0]


@waits(1)
@both_links
def test_after_an_error_all_works_and_later_calls_fail_with_it(links):
    def work(rank):
        dist.barrier()
        if rank == 3:
            for other in range(3):
                marked(f"posted-{other}")
            os.kill(os.getpid(), signal.SIGKILL)
        works = [dist.all_reduce(torch.ones(count), async_op=True) for count in (1, 1 << 20)]
        works += [dist.irecv(torch.empty(1), (rank + 1) % 3), dist.isend(torch.ones(1 << 20), 3)]
        future = works[0].get_future()
        mark(f"posted-{rank}")
        later = [dist.barrier, lambda: dist.send(torch.ones(1), (rank + 1) % 3)]
        for call in (*(work.wait for work in works), future.wait, *later):
            with pytest.raises(shoal.PeerLost) as caught:
                call()
            assert caught.value.ranks == [3]
        dist.destroy_process_group()
        return [thread.name for thread in threading.enumerate() if thread.name.startswith("shoal")]

    with Trial(work, links) as trial:
        assert trial.results([0, 1, 2]) == [[]] * 3


@waits(3)
@both_links
def test_nothing_writes_to_a_tensor_after_its_work_has_failed(links):
    def work(rank):
        tensor = torch.ones(1 << 22)
        dist.barrier()
        if rank == 0:
            works = [dist.irecv(tensor, 1), dist.all_reduce(tensor, async_op=True)]
            dist.group.WORLD.abort()
            for failed in works:
                with pytest.raises(shoal.Error):
                    failed.wait()
            tensor.fill_(7)
            mark("failed")
            marked("sent")
            return tensor.unique().tolist()
        marked("failed")
        with pytest.raises(shoal.PeerLost, match="aborted"):
            dist.send(tensor, 0) if rank == 1 else dist.all_reduce(tensor)

    with Trial(work, links) as trial:
        trial.results([1, 2, 3])
        trial.mark("sent")
        assert trial.results([0]) == [[7]]


@waits(1)
@both_links
def test_abort_from_another_thread_ends_a_wait_here_and_on_the_other_ranks(links):
    def work(rank):
        dist.barrier()
        if rank == 0:
            threading.Timer(0.3, dist.group.WORLD.abort).start()
            with pytest.raises(shoal.Error, match="aborted"):
                dist.recv(torch.empty(1), 1)
        else:
            dist.barrier()

    with Trial(work, links) as trial:
        trial.errors(shoal.PeerLost, [0], [1, 2, 3])
        trial.results([0])


@waits(2)
@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}, {"static_graph": True}], ids=str)
def test_peer_lost_can_be_caught_around_backward(options):
    def work(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4), **options)
        for step in range(5):
            loss = model(torch.ones(1, 4)).sum()
            if step == 4:
                mark(f"ready-{rank}")
                marked("killed" if rank != 1 else "never")
            try:
                loss.backward()
            except shoal.PeerLost as error:
                return step, error.ranks

    with Trial(work) as trial:
        for rank in range(4):
            trial.marked(f"ready-{rank}")
        trial.signal(1)
        trial.mark("killed")
        assert trial.results([0, 2, 3]) == [(4, [1])] * 3
