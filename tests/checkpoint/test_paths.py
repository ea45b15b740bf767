"""Paths mean what they mean to the operating system, and nothing is deleted through a link."""

import os

import fsspec
import pytest

import shoal
from shoal import checkpoint
from shoal.checkpoint import Manager
from tests.checkpoint.support import contents, files


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def restored(root, **options):
    state = {"n": None}
    return Manager(root).restore(state, **options), state["n"]


def link_step(target):
    os.makedirs("run", exist_ok=True)
    os.symlink(target, "run/step-00000005")


@pytest.mark.parametrize("root", ["run", "file://run", "simplecache::file://run"])
def test_a_linked_step_is_restored_but_never_pruned_cleared_or_overwritten(root):
    Manager("other").save(5, {"n": 5}, metric=0)
    open("other/step-00000005/shoal-0123456789abcdef-00000.safetensors", "w").close()  # of a save under way
    before = files("other/step-00000005")
    link_step("../other/step-00000005")
    assert restored(root) == (5, 5)
    manager = Manager(root, keep_last=1, keep_best=1)
    with pytest.raises(FileExistsError, match="is a link"):
        manager.save(5, {"n": 0})
    for step in (6, 7, 8):
        manager.save(step, {"n": step}, metric=step)
    assert files("run") == ["step-00000005", "step-00000006", "step-00000008"]
    assert files("other/step-00000005") == before and restored("other") == (5, 5)


def test_a_step_made_of_links_to_files_loses_only_the_links():
    Manager("other").save(5, {"n": 5})
    os.makedirs("run/step-00000005")
    for name in files("other/step-00000005"):
        os.symlink(f"../../other/step-00000005/{name}", f"run/step-00000005/{name}")
    assert restored("run") == (5, 5)
    manager = Manager("run", keep_last=1)
    manager.save(5, {"n": 0})
    manager.save(6, {"n": 6})
    assert files("run") == ["step-00000006"] and restored("other") == (5, 5)


def test_a_root_that_is_a_link_is_pruned_as_any_other():
    os.mkdir("disk")
    os.symlink("disk", "run")
    manager = Manager("run", keep_last=1)
    for step in range(2):
        manager.save(step, {"n": step})
    assert files("disk") == ["step-00000001"]


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_two_dots_after_a_link_lead_to_the_parent_of_its_target(prefix):
    os.makedirs("disk/deep")
    os.symlink("disk/deep", "link")
    checkpoint.save({"n": 1}, checkpoint_id="ckpt")
    checkpoint.save({"n": 2}, checkpoint_id=f"{prefix}link/../ckpt")
    assert [contents(path)["n"] for path in ("ckpt", "disk/ckpt", f"{prefix}link/../ckpt/")] == [1, 2, 2]


@pytest.mark.parametrize("below", ["", "/", "/a/b"])
@pytest.mark.parametrize(
    ("name", "words"),
    [("dangling", "not-mounted/run"), ("file", "is a file"), ("to-file", "is a file"), ("loop", "loop")],
)
def test_a_broken_root_is_an_error_and_not_a_first_run(name, words, below):
    open("file", "w").close()
    for link, target in (("dangling", "not-mounted/run"), ("to-file", "file"), ("loop", "loop")):
        os.symlink(target, link)
    before, root = files("."), name + below
    for call in (
        lambda: restored(root),
        lambda: restored(root, best=True),
        lambda: Manager(root).save(1, {"n": 1}),
        lambda: checkpoint.save({"n": 1}, checkpoint_id=root),
    ):
        with pytest.raises(OSError, match=words):
            call()
    assert files(".") == before


def test_a_url_that_names_a_file_is_not_a_first_run(tmp_path):
    fsspec.filesystem("memory").pipe_file(str(tmp_path), b"text")
    with pytest.raises(OSError, match="is a file"):
        restored(f"memory://{tmp_path}")


@pytest.mark.parametrize("best", [False, True])
def test_a_step_whose_link_leads_nowhere_counts_as_damaged(caplog, best):
    link_step("/not-mounted/step")
    with pytest.raises(shoal.CorruptCheckpoint, match="/not-mounted/step"):
        restored("run", best=best)
    caplog.clear()
    Manager("run").save(4, {"n": 4}, metric=1)
    assert restored("run", best=best) == (4, 4) and "/not-mounted/step" in caplog.text
