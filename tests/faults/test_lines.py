"""Errors name the user's own line: under libraries, beside other threads, and after a stray call."""

import functools
import importlib
import os
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

import shoal
from shoal import _site
from shoal._diagnosis import parting
from shoal._diagnosis.oplog import OpRecord
from shoal._signature import Signature
from tests.faults.trials import LARGE, Trial, line_of, mark, marked, waits

INSTALLED = "/opt/env/lib/python3.12/site-packages"
TORCH = [(f"{INSTALLED}/torch/distributed/distributed_c10d.py", 9, "all_reduce"), (functools.__file__, 8, "wrapper")]
GATHER = [(f"{INSTALLED}/accelerate/ops.py", 3 - n, name) for n, name in enumerate(["_gather", "gather", "wrapper"])]
TRAIN = [("/usr/lib/python3/dist-packages/tuner/loop.py", 6, "step"), (f"{INSTALLED}/tuner/__main__.py", 7, "main")]
COMMAND = os.path.join(os.path.dirname(sys.executable), "tune")
LIBRARY = """\
import torch, torch.distributed as dist
def gather(size):
    _gather(size)
def reduce(size):
    _gather(size)
def _gather(size):
    dist.all_reduce(torch.ones(size))
"""


@pytest.mark.parametrize(
    ("frames", "site"),
    [
        ([*TORCH, ("train.py", 88, "main"), ("train.py", 99, "<module>")], "train.py:88"),
        ([*TORCH, *GATHER, ("train.py", 88, "main"), *TRAIN], "train.py:88 (accelerate.gather)"),
        ([*TORCH, GATHER[0], ("train.py", 88, "main")], "train.py:88 (accelerate._gather)"),
        ([*TORCH, *GATHER, *TRAIN, ("<frozen runpy>", 1, "run")], f"{TRAIN[0][0]}:6 (accelerate.gather)"),
        ([*TORCH, *TRAIN, (COMMAND, 8, "<module>")], f"{TRAIN[0][0]}:6"),
        (
            [*TORCH, (f"{INSTALLED}/torch/saver.py", 5, "run"), (threading.__file__, 1, "run")],
            f"{INSTALLED}/torch/saver.py:5",
        ),
        ([*TORCH, ("<eval_with_key>.3", 5, "forward"), ("<string>", 2, "<module>")], "<string>:2"),
        ([(shoal.__file__, 1, "save"), (threading.__file__, 1, "run")], "an unknown line"),
    ],
)
def test_a_site_is_the_users_line_or_the_best_that_there_is(frames, site):
    assert _site.of_frames(frames) == site


def test_a_package_that_pip_put_beside_the_program_is_a_library_and_the_programs_own_is_not(tmp_path, monkeypatch):
    (tmp_path / "vendored-1.0.dist-info").mkdir()
    (tmp_path / "own.egg-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    frames = [(f"{tmp_path}/vendored/ops.py", 3, "gather"), (f"{tmp_path}/own/loop.py", 5, "step"), ("a.py", 1, "main")]
    assert _site.of_frames(frames) == f"{tmp_path}/own/loop.py:5 (vendored.gather)"


def installed_library(rank):
    (folder := Path(os.environ["TMPDIR"], str(rank), "site-packages")).mkdir(parents=True)
    (folder / "helper.py").write_text(LIBRARY)
    sys.path.insert(0, str(folder))
    return importlib.import_module("helper")


@waits(2)
def test_a_mismatch_inside_a_library_names_the_users_line_and_the_call_made_there():
    def work(rank):
        helper = installed_library(rank)
        for call in (helper.gather, helper.reduce if rank == 2 else helper.gather):
            call(1 + (call is helper.reduce))

    with Trial(work, size=3) as trial:
        message = trial.errors(shoal.Mismatch, [2])[0]
    line = line_of(work, "call(1")
    assert f"{line} (helper.gather)" in message and f"{line} (helper.reduce)" in message and "helper.py" not in message


@waits(4)
def test_a_compiled_collective_is_at_the_users_line():
    def work(rank):
        from torch.distributed._functional_collectives import all_reduce

        compiled = torch.compile(lambda x: all_reduce(x * 2, "sum", dist.group.WORLD) + 1, backend="aot_eager")
        compiled(torch.ones(2))
        dist.barrier()
        return dist.group.WORLD.impl.log.recent(9)[0].site

    with Trial(work, size=2) as trial:
        assert trial.results()[0].endswith((line_of(work, "compiled = "), line_of(work, "compiled(torch")))


@waits(3)
def test_threads_that_race_on_a_group_are_named_with_the_cure():
    def work(rank):
        dist.all_reduce(torch.ones(3))
        if rank:
            marked("saving")
            return dist.all_reduce(torch.ones(3))
        future = dcp.async_save({"x": torch.ones(1)}, checkpoint_id=os.environ["TMPDIR"] + "/saved")
        while not dist.group.WORLD.impl.log.pending():
            time.sleep(0.01)
        mark("saving")
        dist.all_reduce(torch.ones(3))
        return future

    with Trial(work, size=2) as trial:
        message = str(trial.outcomes([1])[0].error)
    assert "race on this group" in message and "in thread 'MainThread'" in message and "process_group" in message
    assert "branch" not in message and "unknown line" not in message


def with_a_stray(rank, odd, steps=5):
    for step in range(steps):
        if rank == odd and step == 2:
            dist.all_reduce(torch.tensor([1000.0]))
        dist.all_reduce(torch.ones(1))


@waits(4)
@pytest.mark.parametrize(
    ("links", "size", "odd", "steps"),
    [("shared", 2, 1, 3), ("tcp", 3, 0, 3000), ("hosts", 6, 4, 5), ("shared", LARGE, 7, 5)],
)
def test_a_stray_call_is_blamed_at_exit_however_long_ago_it_was(links, size, odd, steps):
    with Trial(lambda rank: with_a_stray(rank, odd, steps), links, size) as trial:
        (message,) = trial.errors(shoal.PeerLost, [odd], [odd])
    _, parted, first, second, *_ = message.splitlines()
    assert "lines first parted at collective 3" in parted
    assert first.split()[:2] == ["rank", str(odd)] and first.endswith(line_of(with_a_stray, "1000.0"))
    assert second.endswith(line_of(with_a_stray, "torch.ones"))


@waits(2)
def test_a_later_mismatch_names_the_stray_call_that_led_to_it():
    with Trial(lambda rank: (with_a_stray(rank, 1), dist.barrier()), size=3) as trial:
        for message in trial.errors(shoal.Mismatch, [1]):
            assert "disagree at collective 6" in message and message.count("first parted at collective 3") == 1


@waits(2)
def test_ranks_that_all_raise_over_the_wrong_result_are_told_once_where_it_began():
    def work(rank):
        with_a_stray(rank, 1, 4 + (rank != 1))
        raise ValueError("the loss is too large")

    with Trial(work, size=3) as trial:
        trial.exit_codes(range(3))
        assert len(trial.warnings("first parted at collective 3")) == 1


@waits(2)
def test_ranks_with_lines_of_their_own_are_not_blamed_for_them():
    def work(rank):
        dist.barrier()
        if rank == 0:
            dist.broadcast(torch.ones(1), 0)
        else:
            dist.broadcast(torch.empty(1), 0)
        for _ in range(3 - (rank == 2)):
            dist.all_reduce(torch.ones(1))

    with Trial(work, size=3) as trial:
        assert "may be wrong" not in trial.errors(shoal.PeerLost, [2], [0, 1])[0]


@waits(2)
@pytest.mark.parametrize("size", [2, 5])
def test_with_the_check_of_lines_a_stray_call_is_a_mismatch_at_once(size):
    with Trial(lambda rank: with_a_stray(rank, 1), size=size, env={"SHOAL_CHECK": "lines"}) as trial:
        for message in trial.errors(shoal.Mismatch, [0, 1] if size == 2 else [1]):
            assert "disagree at collective 3" in message and "SHOAL_CHECK=lines" in message
            assert line_of(with_a_stray, "1000.0") in message and "parted" not in message


@waits(2)
def test_lines_agree_although_each_rank_has_the_program_in_another_folder():
    def work(rank):
        exec(compile("dist.barrier()", f"/home/{rank}/train.py", "exec"), {"dist": dist})

    with Trial(work, size=2, env={"SHOAL_CHECK": "lines"}) as trial:
        assert trial.results() == [None, None]


def test_a_watched_collective_that_itself_differs_is_not_also_called_a_parting():
    def ops(kind, line):
        calls = [("barrier", 1), (kind, line)]
        return [
            OpRecord(n, Signature(kind), 1, "world", f"a.py:{line}", 0, n, foreign=True)
            for n, (kind, line) in enumerate(calls, 1)
        ]

    assert parting.find({0: ops("barrier", 2), 1: ops("barrier", 3)})
    assert not parting.find({0: ops("barrier", 2), 1: ops("broadcast", 3)})


@given(st.lists(st.integers(1, 4), min_size=3, max_size=8), st.integers(2, 6), st.data())
def test_a_stray_among_any_calls_is_found_at_its_place_and_rank(lines, size, data):
    odd, at = data.draw(st.integers(0, size - 1)), data.draw(st.integers(0, len(lines) - 1))

    def ops(lines):
        return [OpRecord(n, Signature("barrier"), 1, "world", f"a.py:{line}", 0, n) for n, line in enumerate(lines, 1)]

    assert parting.find({rank: ops(lines) for rank in range(size)}) is None
    found = parting.find({rank: ops([*lines[:at], 9, *lines[at:]] if rank == odd else lines) for rank in range(size)})
    assert (found.odd, found.shifted) == ([odd], True) and f"collective {at + 1} " in found.text
