"""`shoal status FILE`."""

import json
import os
import signal

import pytest
import torch
import torch.distributed as dist

import shoal
from shoal._cli import main
from tests.faults.test_seeing import SAMPLES, STUCK, look, run, stuck_job
from tests.faults.trials import Trial, line_of, waits


def record_of(trial):
    (path,) = trial.folder.glob("shoal-trace-*.json")
    (job,) = json.loads(run(trial, "status", "--json", path))["jobs"]
    return run(trial, "status", path), job


@waits(3)
def test_a_ranks_own_exception_comes_first_and_not_what_it_caused():
    def work(rank):
        dist.all_reduce(torch.ones(1))
        if rank == 2:
            raise ValueError("a bad \x1b[2J batch")
        dist.barrier()

    with Trial(work, "apart") as trial:
        trial.errors(shoal.PeerLost, [2], [0, 1, 3])
        trial.exit_codes([2])
        text, job = record_of(trial)
    assert text.startswith("rank 2 raised ValueError: a bad \\x1b[2J batch (at ")
    assert (job["error"]["ranks"], job["health"]["state"]) == ([2], "failed")
    assert [rank["call"].partition(" (")[0] for rank in job["ranks"]] == [
        *["barrier"] * 2,
        "after all_reduce float32[1]",
        "barrier",
    ]
    assert job["totals"]["calls"] == 7
    assert line_of(work, "all_reduce") in text.partition("TRANSFER")[2]


@waits(3)
def test_a_mismatch_is_shown_as_the_ranks_saw_it():
    def work(rank):
        dist.all_reduce(torch.ones(1 + (rank == 3)))

    with Trial(work, "apart") as trial:
        message = trial.errors(shoal.Mismatch, [3])[0]
        text, _ = record_of(trial)
    assert text.startswith(f"Mismatch: {message}\n\njob ")


@waits(3)
def test_a_killed_rank_is_in_the_record_although_it_wrote_nothing():
    def work(rank):
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL) if rank == 1 else dist.barrier()

    with Trial(work, "apart", 3) as trial:
        trial.errors(shoal.PeerLost, [1], [0, 2])
        text, job = record_of(trial)
    assert text.startswith("PeerLost: rank 1")
    assert [rank["state"] for rank in job["ranks"]] == ["failed", "gone", "failed"]


@waits(8)
def test_the_trace_of_a_running_job_reads_back_as_its_status():
    with Trial(stuck_job, "apart") as trial:
        trial.marked("stuck")
        live = look(trial, STUCK)
        run(trial, "trace")
        text, job = record_of(trial)
    for field in ("rank", "host", "pid", "state", "call", "line", "waits_for"):
        assert [rank[field] for rank in job["ranks"]] == [rank[field] for rank in live["ranks"]]
    assert (job["id"], job["totals"]["calls"], job["totals"]["bytes"]) == (live["id"], 32, 32 * 32)
    (stuck,) = [line for line in job["totals"]["lines"] if line["call"] == "barrier"]
    assert (stuck["calls"], stuck["ranks"]) == (0, 3)
    assert stuck["waiting_s"] == pytest.approx(sum(rank["seconds"] for rank in job["ranks"][:3]), abs=0.5)
    assert job["slowest"] == pytest.approx(live["slowest"], rel=1e-3)
    assert "The job waited for rank 3." in text


def test_a_trace_of_the_first_release_opens(capsys):
    assert main(["status", "--json", str(SAMPLES / "trace-version-1.json")]) == 0
    (job,) = json.loads(capsys.readouterr().out)["jobs"]
    (rank,) = job["ranks"]
    assert (rank["rank"], rank["host"], rank["pid"], rank["state"]) == (0, "node1", 100, "waiting")
    assert (rank["call"], rank["line"]) == ("barrier (collective 2)", "train.py:12")
    assert rank["totals"]["lines"] == [
        {"line": "train.py:11", "call": "all_reduce", "calls": 1},
        {"line": "train.py:20", "call": "rpc step", "calls": 1},
    ]


def test_a_stored_record_opens_from_any_path(capsys, tmp_path, monkeypatch):
    (tmp_path / "run 7:30").write_bytes((SAMPLES / "trace-with-notes.json").read_bytes())
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name in ("~/run 7:30", "run 7:30"):
        assert main(["status", name]) == 0
        text = capsys.readouterr().out
        assert text.startswith('Mismatch: the ranks of group "world" disagree at collective 3\n')
        assert "train.py:7  all_reduce  2      2" in text


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: "", "not a trace"),
        (lambda text: '{"traceEvents": []}', "not a trace"),
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: text.replace('version": 1', 'version": 2'), "Upgrade shoal"),
        (lambda text: text.replace('"host": "node1"', '"host": []'), "damaged"),
        (lambda text: text.replace('"thread_name"', '"other"'), "damaged"),
    ],
)
def test_a_bad_file_gets_a_clear_error(change, words, capsys, tmp_path):
    (path := tmp_path / "trace.json").write_text(change((SAMPLES / "trace-with-notes.json").read_text()))
    assert main(["status", str(path)]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(("name", "words"), [("absent.json", "nor a file"), ("/", "folder"), ("/dev/zero", "not a")])
def test_what_is_no_file_gets_a_clear_error(name, words, capsys):
    assert main(["status", name]) == 1
    assert words in capsys.readouterr().err
