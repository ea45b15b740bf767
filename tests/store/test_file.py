"""file://: what happens to the file between jobs, and to a file that is not as it should be."""

import contextlib
import fcntl
import itertools
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

import shoal
from shoal._store.urls import open_url
from tests.support.ranks import Job, run_ranks

SAMPLE = Path(__file__).parent / "samples" / "version-1.store"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


def keys_at(path):
    with shoal.open_store(f"file://{path}") as store:
        return store.list_keys()


@pytest.mark.parametrize(
    "crash",
    [lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: 1 / 0, lambda: sys.exit(1)],
    ids=["kill", "raise", "exit"],
)
def test_a_file_left_by_a_crashed_job_does_not_poison_the_next(path, crash):
    def job(rank):
        store = shoal.open_store(f"file://{path}?world_size=2")
        store.set(f"stale {rank}", "")
        store.barrier("both", 2)
        if rank == 1:
            crash()

    with Job(2, job) as crashed:
        for process in crashed.processes:
            process.join(30)
    assert b"stale 1" in path.read_bytes()
    assert keys_at(path) == []


def test_a_rank_that_dies_does_not_wipe_the_keys_of_a_job_that_lives(path):
    with shoal.open_store(f"file://{path}") as survivor:
        survivor.set("k", "v")
        with Job(1, lambda _: shoal.open_store(f"file://{path}") and os._exit(1)) as job:
            job.outcomes()
        assert keys_at(path) == ["k"]


def test_keys_wait_for_a_late_rank_and_the_last_of_the_world_removes_the_file(path):
    url = f"file://{path}?world_size=2"
    run_ranks(1, lambda _: shoal.open_store(url).set("k", "early"))
    assert path.stat().st_mode & 0o777 == 0o600
    with shoal.open_store(url, 1) as late:
        assert late.get("k") == b"early"
    assert not path.exists()


def test_a_write_that_was_cut_short_never_happened(path):
    with shoal.open_store(f"file://{path}") as store:
        store.set("whole", "")
        start = path.stat().st_size
        store.multi_set(["torn", "too"], ["x", "y"])
        contents = path.read_bytes()
        for end in range(start, len(contents)):
            (copy := path.with_name(f"copy{end}")).write_bytes(contents[:end])
            with open_url(f"file://{copy}", guest=True) as reader:
                assert reader.list_keys() == ["whole"]


def test_ctrl_c_while_a_client_catches_up_loses_it_no_key(path):
    keys = [str(number) for number in range(100_000)]

    def interrupted(rank):
        signal.signal(signal.SIGVTALRM, signal.default_int_handler)
        with open_url(f"file://{path}") as reader, open_url(f"file://{path}") as writer:
            writer.multi_set(keys, keys)
            for turn in itertools.count():  # later each time, so that it comes in every part of the reading
                with contextlib.suppress(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_VIRTUAL, 0.01 * 1.3**turn)
                    count = reader.num_keys()
                    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
                    return count, turn > 0

    assert run_ranks(1, interrupted) == [(len(keys), True)]


def test_a_full_disk_is_an_error_that_loses_nothing(path):
    def fill(rank):
        store = shoal.open_store(f"file://{path}")
        store.set("k", "before")
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        with pytest.raises(dist.DistStoreError, match="Cannot write .* was not applied"):
            store.set("k", bytes(8192))
        store.append("k", " and after")
        return store.get("k")

    assert run_ranks(1, fill) == [b"before and after"]


def test_damage_is_an_error_to_a_living_job_and_a_fresh_start_for_the_next(path):
    with shoal.open_store(f"file://{path}") as store:
        store.set("k", "value")
        path.write_bytes(path.read_bytes().replace(b"value", b"vague"))
        with pytest.raises(dist.DistStoreError, match="is damaged at byte"):
            keys_at(path)
    assert keys_at(path) == []


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [(b"my thesis", "something other than"), (b"shoal file store, version 2\n", "another version")],
)
def test_a_file_that_is_not_ours_is_refused_and_kept(path, contents, complaint):
    path.write_bytes(contents)
    with pytest.raises(dist.DistError, match=complaint):
        keys_at(path)
    assert path.read_bytes() == contents


def test_a_missing_folder_and_a_removed_file_are_errors(path):
    with pytest.raises(dist.DistError, match="no such file or directory"):
        keys_at(path / "deeper")
    with shoal.open_store(f"file://{path}") as store:
        path.unlink()
        with pytest.raises(dist.DistError, match="was removed"):
            store.set("k", "v")


def test_a_lock_that_is_never_released_is_a_timeout(path):
    with shoal.open_store(f"file://{path}", 0.1) as store, open(path, "r+b") as holder:
        fcntl.lockf(holder, fcntl.LOCK_EX, 1)
        with pytest.raises(shoal.Timeout, match="keeps .* locked"):
            store.add("n", 1)


def test_the_sample_of_version_1_can_be_read(path):
    shutil.copy(SAMPLE, path)
    with shoal.open_store(f"file://{path}") as store:
        assert store.list_keys() == ["count", "text"]
        assert (store.multi_get(["count", "text"]), store.queue_pop("queue")) == ([b"3", b"ab"], b"second")
