"""Killed ranks, full disks and damaged files."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from torch.distributed.checkpoint import CheckpointException

import shoal
from shoal import checkpoint
from tests.checkpoint.support import (
    MANIFEST,
    assert_same,
    both_backends,
    contents,
    error_of,
    files,
    flip,
    shards,
)
from tests.support.ranks import Job, run_ranks, wait_until

EFFECTS = {"write", "fsync", "replace", "remove", "unlink", "rmdir"}


def version(number, length=1000):
    return {"a": torch.full((length,), number), "b": torch.full((length,), -number), "number": number}


def die_at(moment):
    """Kills this process just before its call to the file system with that number."""
    calls = itertools.count()

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in EFFECTS and next(calls) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_kill_at_any_moment_leaves_the_old_checkpoint_or_the_new(tmp_path, victim):
    def rank_main(rank):
        save = checkpoint.save
        if rank == victim:
            die_at(moment)
        save(version(2), checkpoint_id=tmp_path)
        sys.setprofile(None)

    seen = []
    for moment in itertools.count():  # noqa: B007
        checkpoint.save(version(1), checkpoint_id=tmp_path)
        assert len(files(tmp_path)) == 2  # it cleared what the killed save left
        with Job(2, rank_main, backend="shoal") as job:
            outcomes = job.outcomes()
        state = contents(tmp_path)
        assert_same(state, version(state["number"]))
        seen.append(state["number"])
        if outcomes[victim].returned:
            break
        error = outcomes[1 - victim].error
        if outcomes[1 - victim].returned:
            assert seen[-1] == 2
        else:
            assert isinstance(error, shoal.PeerLost) and error.ranks == [victim], outcomes
    assert seen == sorted(seen) and seen.count(1) >= 4 and seen.count(2) >= (3 if victim == 0 else 1)


def test_a_manager_killed_at_any_moment_still_has_a_step(tmp_path):
    def rank_main(rank):
        manager = checkpoint.Manager(tmp_path / str(moment), keep_last=1)
        die_at(moment)
        manager.save(2, version(2))
        sys.setprofile(None)

    checkpoint.Manager(tmp_path / "first").save(1, version(1))
    seen = []
    for moment in itertools.count():
        root = tmp_path / str(moment)
        shutil.copytree(tmp_path / "first", root)
        with Job(1, rank_main) as job:
            finished = job.outcomes()[0].returned
        manager, state = checkpoint.Manager(root, keep_last=1), version(0)
        seen.append(manager.restore(state))
        assert_same(state, version(seen[-1]))
        manager.save(3, version(3))
        assert files(root) == ["step-00000003"]
        if finished:
            break
    assert seen == sorted(seen) and seen.count(1) >= 5 and seen.count(2) >= 3


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path]).returncode:
        pytest.skip("cannot mount a small file system")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize("too_much", [version(2, 100_000), {"text": "x" * 2_000_000}], ids=["shard", "manifest"])
def test_a_full_disk_fails_on_all_ranks_and_leaves_the_old_checkpoint_alone(small_disk, too_much):
    checkpoint.save(version(1), checkpoint_id=small_disk)
    before = files(small_disk)
    errors = run_ranks(2, lambda rank: error_of(checkpoint.save, too_much, checkpoint_id=small_disk), backend="gloo")
    for error in errors:
        assert isinstance(error, OSError) and error.errno == errno.ENOSPC and str(small_disk) in str(error)
    assert files(small_disk) == before
    assert_same(contents(small_disk), version(1))


def test_a_flip_of_any_byte_of_any_file_is_found(tmp_path):
    checkpoint.save(version(1, 2), checkpoint_id=tmp_path)
    for path in tmp_path.iterdir():
        for offset in range(path.stat().st_size):
            flip(path, offset)
            with pytest.raises(shoal.CorruptCheckpoint, match=path.name):
                contents(tmp_path)
            flip(path, offset)
    assert_same(contents(tmp_path), version(1, 2))


@both_backends
def test_damage_that_one_rank_finds_is_raised_on_all_with_the_file_and_key(tmp_path, backend):
    def rank_main(rank):
        state = {f"w{rank}": torch.ones(100)}
        errors = []
        for damage in (flip, lambda path: os.truncate(path, 200), os.remove):
            checkpoint.save(state, checkpoint_id=tmp_path)
            name = shards(tmp_path)[1].name
            torch.distributed.barrier()
            if rank == 1:
                damage(tmp_path / name)
            errors.append((name, error_of(checkpoint.load, state, checkpoint_id=tmp_path)))
        return errors

    for errors in run_ranks(2, rank_main, backend=backend):
        for name, error in errors:
            assert isinstance(error, shoal.CorruptCheckpoint) and isinstance(error, CheckpointException)
            assert name in str(error) and "'w1'" in str(error) and list(error.failures) == [1]


@pytest.mark.parametrize("content", [b"", b"[]", b"{}", b"\xff\xfe", b"[" * 100_000])
def test_a_manifest_that_is_no_manifest_is_corrupt(tmp_path, content):
    (tmp_path / MANIFEST).write_bytes(content)
    with pytest.raises(shoal.CorruptCheckpoint, match=MANIFEST):
        contents(tmp_path)


@both_backends
def test_an_exception_in_one_ranks_object_is_raised_on_all_and_the_group_goes_on(tmp_path, backend):
    class Faulty:
        def __init__(self, fault):
            self.fault = fault

        def state_dict(self):
            return {"n": 1 // (self.fault != "save")}

        def load_state_dict(self, state):
            return 1 // (self.fault != "load")

    def rank_main(rank):
        errors = [error_of(checkpoint.save, {"x": Faulty(rank and "save")}, checkpoint_id=tmp_path)]
        checkpoint.save({"x": Faulty(None)}, checkpoint_id=tmp_path)
        return [*errors, error_of(checkpoint.load, {"x": Faulty(rank and "load")}, checkpoint_id=tmp_path)]

    for error in itertools.chain(*run_ranks(2, rank_main, backend=backend)):
        assert isinstance(error, shoal.Error) and str(error).startswith("rank 1: ZeroDivisionError")


def test_ranks_that_do_not_share_the_storage_are_told_so(tmp_path):
    def rank_main(rank):
        os.chdir(tmp_path / str(rank))
        return error_of(checkpoint.save, {"n": 1}, checkpoint_id="ckpt")

    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
    for error in run_ranks(2, rank_main, backend="gloo"):
        assert "cannot see what ranks [1] wrote" in str(error)
    assert not list(tmp_path.glob("*/ckpt/*"))


def test_a_second_writer_of_a_folder_is_refused_while_the_first_runs(tmp_path):
    def stop_in_mid_save(rank):
        save = checkpoint.save
        sys.setprofile(
            lambda _, event, f: event == "c_call" and f is os.replace and signal.raise_signal(signal.SIGSTOP)
        )
        save(version(1), checkpoint_id=tmp_path)

    with Job(1, stop_in_mid_save) as job:
        wait_until(lambda: psutil.Process(job.processes[0].pid).status() == psutil.STATUS_STOPPED)
        with pytest.raises(shoal.Error, match="another save is writing"):
            checkpoint.save(version(2), checkpoint_id=tmp_path)
        job.signal(0, signal.SIGCONT)
        job.results()
    assert_same(contents(tmp_path), version(1))


def test_a_folder_is_free_as_soon_as_any_rank_returns_from_its_save(tmp_path):
    folder, saved_again = tmp_path / "ckpt", tmp_path / "saved again"

    def hold_back(frame, event, value):
        """The leader stays in the round that commits, after it has told the others."""
        if event == "return" and frame.f_code.co_name == "round" and (folder / MANIFEST).exists():
            wait_until(saved_again.exists)

    def run(rank):
        save = checkpoint.save
        sys.setprofile(None if rank else hold_back)
        save(version(1), checkpoint_id=folder)
        if rank:
            try:
                save(version(2), checkpoint_id=folder, no_dist=True)
            finally:
                saved_again.touch()

    run_ranks(2, run, backend="shoal")
    assert_same(contents(folder), version(2))
