import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta

import fsspec
import pytest
import torch
import torch.distributed as dist
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

import shoal
from shoal import checkpoint
from shoal._lifecycle import exits
from tests.checkpoint.support import assert_same, both_backends, contents, error_of, gathered, train, trainer
from tests.support.ranks import Job, run_ranks


def hold_background_writes():
    """Stops other threads at their first fsync, until the event that this returns is set."""
    go = threading.Event()
    threading.setprofile(lambda _, event, function: event == "c_call" and function is os.fsync and go.wait())
    return go


@both_backends
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_training_goes_on_beside_a_save_and_does_not_change_it(tmp_path, backend, layout):
    def rank_main(rank):
        state = train(trainer(0, layout))
        before, go = gathered(state), hold_background_writes()
        future = checkpoint.async_save(state, checkpoint_id=tmp_path)
        train(state, 3)
        assert not future.done()
        go.set()
        train(state, 10)
        future.result()
        return before

    before = run_ranks(2, rank_main, backend=backend)[0]
    assert_same(gathered(contents(tmp_path)), before)


def test_saves_in_a_row_each_keep_their_own_snapshot_and_a_load_waits(tmp_path):
    sizes = [1000, 1000, 5000, 10, 0]
    weights = torch.zeros(5000)
    for number, size in enumerate(sizes):
        checkpoint.async_save({"w": weights.fill_(number)[:size]}, checkpoint_id=tmp_path / str(number))
    for number, size in reversed(list(enumerate(sizes))):
        assert_same(contents(tmp_path / str(number)), {"w": torch.full((size,), float(number))})


def test_two_threads_that_save_at_once_each_keep_their_own_snapshot(tmp_path):
    together = threading.Barrier(2, timeout=30)

    class Weights:
        def __init__(self, number):
            self.state = {"w": torch.full((1 << 20,), number)}

        def state_dict(self):
            together.wait()
            return self.state

    def save(number):
        checkpoint.async_save(Weights(number), checkpoint_id=tmp_path / str(number)).result()

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(save, range(6)))
    assert [contents(tmp_path / str(number))["w"].unique().tolist() for number in range(6)] == [[n] for n in range(6)]


@both_backends
def test_exit_waits_for_the_save_even_after_the_default_group_is_destroyed(tmp_path, backend):
    def rank_main(rank):
        go = hold_background_writes()
        checkpoint.async_save({f"w{rank}": torch.ones(9)}, checkpoint_id=tmp_path)
        dist.destroy_process_group()
        threading._register_atexit(go.set)

    run_ranks(2, rank_main, backend=backend)
    assert list(contents(tmp_path)) == ["w0", "w1"]


def test_a_snapshot_of_any_length_and_alignment_is_exact(tmp_path):
    noise = torch.randint(0, 256, (70_000,), dtype=torch.uint8)
    state = {f"{at}+{n}": noise[at : at + n] for at in (0, 1, 17) for n in (1, 16383, 16384, 16385, 65_599)}
    run_ranks(1, lambda rank: checkpoint.async_save(state, checkpoint_id=tmp_path).result())
    assert_same(contents(tmp_path), state)


def test_a_failure_on_one_rank_reaches_every_future(tmp_path):
    def rank_main(rank):
        return error_of(checkpoint.async_save({"f": (lambda: 1) if rank else 1}, checkpoint_id=tmp_path).result)

    for error in run_ranks(2, rank_main, backend="gloo"):
        assert "rank 1: key 'f' cannot be saved" in str(error)


def test_a_failure_is_logged_even_if_nobody_asks(tmp_path, caplog):
    (tmp_path / "file").touch()
    future = checkpoint.async_save({"n": 1}, checkpoint_id=tmp_path / "file" / "ckpt")
    assert isinstance(future.exception(), OSError) and "background save" in caplog.text


def test_a_rank_that_dies_in_mid_save_is_named(tmp_path):
    def rank_main(rank):
        if rank == 1:
            threading.setprofile(
                lambda _, event, function: function is os.fsync and os.kill(os.getpid(), signal.SIGKILL)
            )
        return error_of(checkpoint.async_save({"w": torch.ones(9)}, checkpoint_id=tmp_path).result)

    with Job(2, rank_main, backend="gloo") as job:
        (error,) = job.results([0])
    assert isinstance(error, shoal.PeerLost) and error.ranks == [1]
    with pytest.raises(FileNotFoundError):
        contents(tmp_path)


@both_backends
def test_a_rank_that_died_before_the_save_does_not_hold_up_the_others_exit(tmp_path, backend):
    def rank_main(rank):
        if rank == 1:
            dist.recv(torch.zeros(1), 0)
            os.kill(os.getpid(), signal.SIGKILL)
        dist.isend(torch.zeros(1), 1).wait()
        return error_of(lambda: checkpoint.async_save({"n": 1}, checkpoint_id=tmp_path).result())

    with Job(2, rank_main, backend=backend) as job:
        assert isinstance(job.results([0], timeout=20)[0], RuntimeError)


@both_backends
@pytest.mark.parametrize("ending", [ValueError("bug"), SystemExit(2)], ids=["raises", "exits"])
@pytest.mark.parametrize("failing", [[0], [1], [0, 1]], ids=str)
def test_a_rank_that_fails_after_async_save_still_finishes_it(tmp_path, backend, ending, failing):
    def rank_main(rank):
        go = hold_background_writes()
        checkpoint.async_save({f"w{rank}": torch.ones(9)}, checkpoint_id=tmp_path)
        exits.at_exit(exits.Stage.SAVES, go.set)
        try:
            if rank in failing:
                raise ending
        finally:
            if isinstance(ending, SystemExit):
                dist.destroy_process_group()

    with Job(2, rank_main, backend=backend) as job:
        assert exit_codes(job) == [int(rank in failing) for rank in range(2)]
    assert list(contents(tmp_path)) == ["w0", "w1"]


def exit_codes(job):
    for process in job.processes:
        process.join(60)
    return [process.exitcode for process in job.processes]


def refuse_new_threads():
    """As Python 3.12.1 does from the moment that the script ends."""

    def start(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    threading.Thread.start = start


def hold_background_thread():
    go = threading.Event()
    threading.setprofile(lambda *_: threading.current_thread().name == "shoal-checkpoint" and go.wait())
    return go


@both_backends
def test_a_save_needs_no_new_thread_once_async_save_has_returned(tmp_path, backend):
    def rank_main(rank):
        go = hold_background_thread()
        checkpoint.async_save({f"w{rank}": torch.ones(9)}, checkpoint_id=tmp_path)
        refuse_new_threads()
        go.set()

    run_ranks(2, rank_main, backend=backend)
    assert list(contents(tmp_path)) == ["w0", "w1"]


def test_nor_does_a_store_whose_client_works_in_an_executor(tmp_path):
    def rank_main(rank):
        class Threaded(AsyncFileSystemWrapper):
            def __init__(self, **options):
                super().__init__(fsspec.filesystem("file"), asynchronous=False)
                self._open = self.sync_fs._open

        fsspec.register_implementation("threaded", Threaded)
        Threaded._strip_protocol = classmethod(lambda _, path: path.removeprefix("threaded://"))
        go = hold_background_thread()
        checkpoint.async_save({"n": 1}, checkpoint_id=f"threaded://{tmp_path}")
        refuse_new_threads()
        go.set()

    run_ranks(1, rank_main)
    assert contents(tmp_path) == {"n": 1}


def test_with_no_thread_to_be_had_async_save_saves_at_once(tmp_path):
    def rank_main(rank):
        refuse_new_threads()
        return checkpoint.async_save({"n": 1}, checkpoint_id=tmp_path).done()

    assert run_ranks(2, rank_main, backend="shoal") == [True, True] and contents(tmp_path) == {"n": 1}


@both_backends
@pytest.mark.parametrize("absent", ["from the start", "in mid-save"])
def test_a_save_waits_for_a_rank_no_longer_than_its_groups_timeout(tmp_path, backend, absent):
    def rank_main(rank):
        group = dist.new_group(timeout=timedelta(seconds=2))  # that of the default group is ten minutes
        if rank == 0:
            return checkpoint.async_save({"n": 1}, checkpoint_id=tmp_path, process_group=group).exception()
        if absent == "in mid-save":
            hold_background_writes()
            checkpoint.async_save({"n": 1}, checkpoint_id=tmp_path, process_group=group)
        time.sleep(600)

    with Job(2, rank_main, backend=backend, group_timeout=600) as job:
        (error,) = job.results([0], timeout=40)
    assert isinstance(error, shoal.Timeout) or "Timed out" in str(error)


@both_backends
def test_a_failure_that_nobody_asks_about_fails_every_rank_at_exit(tmp_path, backend):
    def rank_main(rank):
        checkpoint.async_save({"f": (lambda: 1) if rank else 1}, checkpoint_id=tmp_path)
        checkpoint.save({"n": 1}, checkpoint_id=tmp_path)

    with Job(2, rank_main, backend=backend) as job:
        assert [outcome.returned for outcome in job.outcomes()] == [True, True] and exit_codes(job) == [1, 1]


@pytest.mark.parametrize("regroups", [False, True])
def test_a_save_that_lost_a_rank_fails_the_exit_unless_the_job_recovers(tmp_path, regroups):
    def rank_main(rank):
        manager = checkpoint.Manager(tmp_path)
        dist.barrier()
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        wait([manager.async_save(1, {"n": 1})])
        if regroups:
            shoal.regroup()
            assert manager.restore({"n": 0}) is None

    with Job(3, rank_main, backend="shoal") as job:
        for outcome in job.outcomes([0, 1]):
            assert outcome.returned, outcome.traceback
        assert exit_codes(job)[:2] == [int(not regroups)] * 2
