"""Commits on stores with every kind of rename, under kills, and beside a second writer that no lock keeps out."""

import base64
import contextlib
import errno
import fcntl
import io
import itertools
import os
import random
import signal
import stat
import sys
import threading

import fsspec
import pytest
import torch
from fsspec.implementations.dbfs import DatabricksException, DatabricksFileSystem

import shoal
from shoal import checkpoint
from shoal.checkpoint._storage import open_folder
from tests.checkpoint.support import MANIFEST, assert_same, contents, files
from tests.support.ranks import Job

URL = "test://ckpt"
KINDS = ["replaces", "returns false", "raises", "copies", "no rename"]


def version(number):
    return {"w": torch.full((4,), number), "number": number}


def number_in(place, **options):
    """Which version the folder holds, whole, or None."""
    try:
        state = contents(place, **options)
    except FileNotFoundError:
        return None
    assert_same(state, version(state["number"]))
    return state["number"]


class Store(fsspec.AbstractFileSystem):
    """Files in a dict. `before` is called ahead of each request, and a file is visible while it is being written."""

    protocol = "test"
    cachable = False

    def __init__(self, files, before=lambda request: None):
        super().__init__()
        self.files, self.before = files, before

    def ls(self, path, detail=True):
        self.before("list")
        return [{"name": name, "size": len(content), "type": "file"} for name, content in self.files.items()]

    def info(self, path):
        return {"name": path, "size": len(self.cat_file(path)), "type": "file"}

    def cat_file(self, path):
        self.before("read")
        if path not in self.files:
            raise OSError(errno.ENOENT, path)
        return self.files[path]

    def rm_file(self, path):
        self.before("delete")
        del self.files[path]

    def _open(self, path, mode, **_):
        if mode == "rb":
            return io.BytesIO(self.cat_file(path))
        self.before("create")
        self.files[path] = b""
        store = self

        class Upload(io.BytesIO):
            def __exit__(self, *_):
                store.before("write")
                if path in store.files:
                    store.files[path] = self.getvalue()

        return Upload()


def install(kind):
    class Renaming(Store):
        def mv(self, old, new):
            self.before("rename")
            if kind == "replaces" or (old in self.files and new not in self.files):
                self.files[new] = self.files.pop(old)
            elif kind == "raises":
                raise RuntimeError("the name is taken, or the file is gone")

    class Copying(Store):
        def cp_file(self, old, new):
            self.before("copy")
            self.files[new] = self.files[old]

    fsspec.register_implementation("test", {"copies": Copying, "no rename": Store}.get(kind, Renaming), clobber=True)


def save(number, stored, before=lambda request: None):
    options = {"files": stored, "before": before}
    checkpoint.save(version(number), checkpoint_id=URL, storage_options=options)


def held(stored):
    return number_in(URL, storage_options={"files": stored})


def shard_count(names):
    return sum(name.endswith(".safetensors") for name in names)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("old", [None, 1])
def test_a_kill_at_any_request_of_a_save_and_of_the_next_leaves_a_whole_checkpoint(kind, old):
    def moments(number, stored):
        """What is stored ahead of each request, and at the end."""
        seen = []
        save(number, stored, lambda request: dict(stored) in seen[-1:] or seen.append(dict(stored)))
        assert shard_count(stored) == 1 and f"ckpt/{MANIFEST}" in stored and len(stored) <= 3
        return [*seen, stored]

    def check(states, first, last):
        numbers = list(map(held, states))
        assert [number for number, _ in itertools.groupby(numbers)] == [first, last]

    install(kind)
    stored = {}
    if old:
        save(old, stored)
    check(killed := moments(2, stored), old, 2)
    for remains in killed:
        first, later = held(remains), moments(3, dict(remains))
        assert {held(state) for state in later} <= {first, 2, 3} and held(later[-1]) == 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_request_that_fails_leaves_a_whole_checkpoint_and_a_save_that_returns_is_stored(kind):
    install(kind)
    for moment in itertools.count():
        stored, requests = {}, itertools.count()

        def fail(request):
            if next(requests) == moment:  # noqa: B023
                raise ConnectionError("lost")

        save(1, stored)
        try:
            save(2, stored, fail)
            assert held(stored) == 2
        except shoal.Error:
            assert held(stored) in (1, 2)
        if next(requests) <= moment:
            break
    assert moment > 10


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("second_finishes", [False, True])
def test_a_save_that_another_overtakes_at_any_request_leaves_a_whole_checkpoint(kind, second_finishes):
    class Killed(BaseException):
        pass

    def overtake(request):
        def die_before_writing(request):
            if request == "create" and not second_finishes:
                raise Killed

        if next(requests) == moment:
            with contextlib.suppress(Killed):
                save(3, stored, die_before_writing)

    install(kind)
    for moment in itertools.count():
        save(1, stored := {})
        requests = itertools.count()
        try:
            save(2, stored, overtake)
        except shoal.Error as error:
            assert "another save is writing" in str(error)
        assert held(stored) is not None
        if next(requests) <= moment:
            break


def race(count, write, choose, check):
    """Runs `write(writer, pause)` in threads, one at a time. Returns the writers that did not raise."""
    turns, paused = [threading.Semaphore(0) for _ in range(count)], threading.Semaphore(0)
    running, succeeded, crashes = list(range(count)), [], []

    def run(writer):
        turns[writer].acquire()
        try:
            write(writer, lambda *_: (paused.release(), turns[writer].acquire()))
            succeeded.append(writer)
        except Exception as error:
            crashes.extend([] if isinstance(error, shoal.Error) else [error])
        running.remove(writer)
        paused.release()

    for writer in running:
        threading.Thread(target=run, args=[writer], daemon=True).start()
    while running:
        writer = choose.choice(running)
        for _ in range(choose.choice([1, 2, choose.randrange(1, 30), 100])):
            if writer in running:
                turns[writer].release()
                assert paused.acquire(timeout=60)
                check()
    assert not crashes
    return succeeded


def race_in_store(kind, seed, writers=2):
    choose, stored, last = random.Random(seed), {}, {}
    for _ in range(choose.randrange(3)):
        save(9, stored)
    must_hold = bool(stored)

    def check():
        if stored != last:
            last.clear()
            last.update(stored)
            assert held(stored) is not None or not must_hold, seed

    def write(writer, pause):
        nonlocal must_hold
        save(writer, stored, pause)
        must_hold = True

    race(writers, write, choose, check)
    assert held(stored) in range(writers), seed
    save(8, stored)
    assert held(stored) == 8 and shard_count(stored) == 1, seed


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seeds", [25, pytest.param(1500, marks=pytest.mark.long)])
def test_two_writers_leave_a_whole_checkpoint_at_every_moment(kind, seeds):
    install(kind)
    for seed in range(seeds):
        race_in_store(kind, seed)


@pytest.mark.parametrize("refusal", [None, errno.ENOLCK], ids=["lock holds on one host", "no locks"])
def test_writers_on_a_disk_with_no_working_lock_leave_a_whole_checkpoint(tmp_path, monkeypatch, refusal):
    def flock(*_):
        if refusal:
            raise OSError(refusal, "no locks")

    def write(writer, pause):
        calls = (os.fsync, os.replace, os.remove, os.scandir, open)
        sys.setprofile(lambda _, event, function: event == "c_call" and function in calls and pause())
        try:
            checkpoint.save(version(writer), checkpoint_id=tmp_path)
        finally:
            sys.setprofile(None)

    def check():
        assert number_in(tmp_path) is not None

    monkeypatch.setattr(fcntl, "flock", flock)
    for seed in range(6):
        checkpoint.save(version(9), checkpoint_id=tmp_path)
        assert len(files(tmp_path)) == 2
        assert race(3, write, random.Random(seed), check)
        assert number_in(tmp_path) in range(3)


def test_the_lock_is_one_that_nfs_passes_to_its_server(tmp_path, monkeypatch):
    locked = []

    def flock(descriptor, _):
        writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        locked.append(writable and stat.S_ISREG(os.fstat(descriptor).st_mode))

    monkeypatch.setattr(fcntl, "flock", flock)
    checkpoint.save(version(1), checkpoint_id=tmp_path)
    assert locked == [True] and len(files(tmp_path)) == 2


def test_a_commit_that_the_store_drops_is_an_error_and_deletes_nothing():
    class Dropping(Store):
        def mv(self, old, new):
            self.files.setdefault(new, self.files.pop(old))

    fsspec.register_implementation("test", Dropping, clobber=True)
    save(1, stored := {})
    with pytest.raises(shoal.Error, match="does not read back"):
        save(2, stored)
    assert held(stored) == 1 and shard_count(stored) == 2  # the store may yet show the new manifest


def test_a_store_that_cannot_be_listed_can_be_read():
    def refuse_listings(request):
        if request == "list":
            raise RuntimeError("403")

    install("replaces")
    save(1, stored := {})
    assert number_in(URL, storage_options={"files": stored, "before": refuse_listings}) == 1


def mount_without_rename(patch, deletes):
    """Makes the local disk answer as Mountpoint for S3 does."""

    def refuse(number):
        def call(*_):
            raise OSError(number, os.strerror(number))

        return call

    patch(os, "replace", refuse(errno.ENOSYS))
    if not deletes:
        patch(os, "remove", refuse(errno.EPERM))


def test_a_manager_on_a_mount_without_rename_survives_a_kill_at_any_moment(tmp_path):
    def rank_main(rank):
        mount_without_rename(setattr, deletes=True)
        manager, calls = checkpoint.Manager(tmp_path / str(moment), keep_last=1), itertools.count()
        manager.save(1, version(1))

        def die(frame, event, function):
            if event == "c_call" and function.__name__ in ("write", "remove") and next(calls) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.setprofile(die)
        manager.save(1, version(2))
        sys.setprofile(None)

    seen = []
    for moment in itertools.count():
        with Job(1, rank_main) as job:
            finished = job.outcomes()[0].returned
        manager, state = checkpoint.Manager(tmp_path / str(moment), keep_last=1), version(0)
        assert manager.restore(state) == 1
        seen.append(state["number"])
        assert_same(state, version(seen[-1]))
        manager.save(2, state)
        assert files(tmp_path / str(moment)) == ["step-00000002"]
        if finished:
            break
    assert seen == sorted(seen) and seen.count(1) >= 3 and seen.count(2) >= 3


def test_a_write_once_mount_takes_new_folders_and_refuses_an_old_one_before_the_upload(tmp_path, monkeypatch):
    mount_without_rename(monkeypatch.setattr, deletes=False)
    checkpoint.save(version(1), checkpoint_id=tmp_path)
    with pytest.raises(PermissionError, match="--allow-delete"):
        checkpoint.save(version(2), checkpoint_id=tmp_path)
    assert number_in(tmp_path) == 1 and shard_count(files(tmp_path)) == 1


def test_a_bucket_that_forbids_deletes_still_takes_saves(caplog):
    class NoDeletes(Store):
        def rm_file(self, path):
            raise PermissionError(path)

        def cp_file(self, old, new):
            self.files[new] = self.files[old]

    fsspec.register_implementation("test", NoDeletes, clobber=True)
    stored = {}
    for number in range(3):
        save(number, stored)
        assert held(stored) == number
    assert "could not delete" in caplog.text


def test_fsspecs_own_dbfs_client_saves_twice(monkeypatch):
    stored = {}

    def api(self, method, endpoint, json):
        path = json.get("path") or json.get("handle") or json["source_path"]
        if endpoint == "list":
            names = [name for name in stored if path in (name, os.path.dirname(name))]
            if names:
                return {"files": [{"path": n, "is_dir": False, "file_size": len(stored[n])} for n in names]}
        if endpoint == "create":
            stored[path] = b""
        if path not in stored and endpoint != "mkdirs":
            raise DatabricksException("RESOURCE_DOES_NOT_EXIST", path)
        if endpoint == "add-block":
            stored[path] += base64.b64decode(json["data"])
        elif endpoint == "read":
            return {"data": base64.b64encode(stored[path][json["offset"] :][: json["length"]])}
        elif endpoint == "delete":
            del stored[path]
        elif endpoint == "move":
            if json["destination_path"] in stored:
                raise DatabricksException("RESOURCE_ALREADY_EXISTS", path)
            stored[json["destination_path"]] = stored.pop(path)
        return {"handle": path}

    monkeypatch.setattr(DatabricksFileSystem, "_send_to_api", api)
    options = {"instance": "127.0.0.1", "token": "none"}
    for number in range(2):
        checkpoint.save(version(number), checkpoint_id="dbfs:///ckpt", storage_options=options)
        assert number_in("dbfs:///ckpt", storage_options=options) == number and shard_count(stored) == 1


@pytest.mark.parametrize("url", ["memory://", "simplecache::memory://", "filecache::memory://", "simplecache::file://"])
def test_a_cache_in_the_url_does_not_hide_a_new_manifest(tmp_path, url):
    for number in range(3):
        checkpoint.save(version(number), checkpoint_id=f"{url}{tmp_path}")
        assert number_in(f"{url}{tmp_path}") == number


@pytest.mark.parametrize("kind", KINDS)
def test_any_store_can_replace_a_file(kind):
    install(kind)
    folder = open_folder(URL, {"files": (stored := {})})
    for content in (b"old", b"new"):
        folder.replace("file", [content], 3, "draft")
        assert stored == {"ckpt/file": content}
