"""`shoal status`, `shoal trace`, the trace of a failing job, and the profiler.

Each job is in namespaces of its own, so that the command finds no other.
"""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shoal
from shoal import rpc
from shoal._diagnosis import trace
from shoal._diagnosis.reports import Report
from shoal._net import records
from tests.faults.trials import Trial, hold_the_gil, join, line_of, mark, marked, shoal_command, waits
from tests.support.hosts import network
from tests.support.ranks import wait_until

SAMPLES = Path(__file__).parent / "samples"


def run(trial, *words, host=0, code=0, **env):
    command = trial.network.command(host, *shoal_command(*words))
    done = subprocess.run(command, capture_output=True, text=True, cwd=trial.folder, env=os.environ | env)
    assert done.returncode == code, done.stderr
    return done.stderr if code else done.stdout


def look(trial, states, *words, **options):
    """The job's overview, once its ranks are in these states."""
    seen = []

    def settled():
        seen[:] = json.loads(run(trial, "status", "--json", *words, **options))["jobs"]
        return [[rank["state"] for rank in job["ranks"]] for job in seen] == [states]

    try:
        wait_until(settled, 60)
    except AssertionError:
        pytest.fail(f"the last look found {seen}")
    return seen[0]


def slices(path):
    """Each rank's slices. Perfetto needs those of a track not to overlap."""
    document = json.loads(Path(path).read_text())
    assert document["otherData"] == {"shoal_trace_version": 1}
    events = document["traceEvents"]
    names = {e["pid"]: e["args"]["name"].partition(" (")[0] for e in events if e["name"] == "process_name"}
    found, ends = {name: [] for name in names.values()}, {}
    for event in (event for event in events if event["ph"] == "X"):
        assert event["ts"] >= ends.get((event["pid"], event["tid"]), 0) - 1
        ends[event["pid"], event["tid"]] = event["ts"] + event["dur"]
        found[names[event["pid"]]].append(event)
    return found


def stuck_job(rank):
    for _ in range(8):
        time.sleep(0.4 * (rank == 1))
        dist.all_reduce(torch.ones(8))
    if rank == 3:
        mark("stuck")
        marked("released")
    dist.barrier()


STUCK = ["waiting", "waiting", "waiting", "running"]


@waits(8)
@pytest.mark.parametrize("links", ["apart", "hosts"])
def test_status_and_trace_show_a_stuck_job_and_leave_it_unharmed(links):
    with Trial(stuck_job, links) as trial:
        trial.marked("stuck")
        job = look(trial, STUCK)
        assert [rank["pid"] for rank in job["ranks"]] == [process.pid for process in trial.processes]
        assert [rank["waits_for"] for rank in job["ranks"]] == [[3], [3], [3], []]
        assert job["slowest"]["rank"] == 1
        text = run(trial, "status", "--stacks")
        line = line_of(stuck_job, "dist.barrier")
        assert re.search(rf"^  0-2 .* waiting.* barrier \(collective 9\) .*test_seeing.py{line} +rank 3$", text, re.M)
        assert "The job now waits for rank 3.\nThe others wait most for rank 1" in text
        assert 'marked("released")' in text.partition("rank 3, thread 'MainThread'")[2]

        assert f"shoal-trace-{job['id']}.json" in run(trial, "trace")
        timeline = slices(trial.folder / f"shoal-trace-{job['id']}.json")
        assert [event["args"]["state"] for event in timeline["rank 2"]] == ["done"] * 8 + ["pending"]
        assert [event["name"] for event in timeline["rank 3"]] == ["all_reduce float32[8]"] * 8
        trial.mark("released")
        trial.results()


@waits(10)
def test_a_job_can_be_named_by_id_pid_master_or_from_another_host():
    master = {"MASTER_ADDR": "node1", "MASTER_PORT": "29500"}
    with Trial(stuck_job, "hosts", env=master) as trial:
        trial.marked("stuck")
        job = look(trial, STUCK)
        for address in (job["id"], trial.processes[0].pid, "node1:29500"):
            look(trial, STUCK, address)
        trial.signal(3, signal.SIGSTOP)  # so that no rank on host 2 can be asked
        look(trial, [*STUCK[:3], "silent"], job["address"], host=2, SHOAL_SECRET="trial")
        assert "SHOAL_SECRET" in run(trial, "status", job["address"], host=2, code=1, SHOAL_SECRET="other")
        assert "no rank answers" in run(trial, "status", f"{trial.network.addresses[1]}:1", code=1)
        assert "no job of yours" in run(trial, "status", "0123abcd", code=1)
        assert "is not an address" in run(trial, "trace", "nonsense", code=1)


@waits(10)
def test_status_answers_when_ranks_are_frozen_busy_or_gone():
    def work(rank):
        dist.barrier()
        mark(f"ready-{rank}")
        hold_the_gil(80) if rank == 1 else rank == 2 or marked("never")

    with Trial(work, "apart") as trial:
        trial.marked("ready-0")
        trial.signal(0, signal.SIGSTOP)
        look(trial, ["frozen", "busy", "gone", "running"])
        for rank in (1, 3):
            trial.signal(rank, signal.SIGSTOP)
        look(trial, ["frozen"] * 3)
        assert "stopped by a signal" in run(trial, "status")


@waits(3)
def test_status_shows_whom_init_waits_for():
    with Trial(lambda rank: join(rank, 4), "apart", 2, init=False) as trial:
        wait_until(lambda: look(trial, ["joining"] * 2)["ranks"][0]["waits_for"] == [2, 3])


def hang():
    threading.Event().wait()


@waits(4)
def test_a_job_with_only_rpc_shows_in_status_and_trace():
    def work(rank):
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{os.environ['TMPDIR']}/rpc")
        rpc.init_rpc(("trainer", "server")[rank], rank=rank, world_size=2, rpc_backend_options=options)
        rpc.rpc_sync("server", hang) if rank == 0 else marked("never")

    with Trial(work, "apart", 2, init=False) as trial:
        trainer, server = look(trial, ["calling", "running"], "--stacks")["ranks"]
        assert (trainer["worker"], trainer["waits_for"]) == ("trainer", ["server"])
        assert any("in hang" in stack for stack in server["stacks"].values())
        assert "(trainer)" in run(trial, "status")
        run(trial, "trace", "-o", "calls.json")
        assert any("hang" in event["name"] for event in slices(trial.folder / "calls.json")["rank 0"])


@waits(4)
def test_two_jobs_are_told_apart_and_watch_goes_on_until_ctrl_c():
    def work(index):
        url = f"file://{os.environ['TMPDIR']}/store-{index // 2}"
        dist.init_process_group("shoal", init_method=url, rank=index % 2, world_size=2)
        mark(f"ready-{index}")
        marked("never")

    with Trial(work, "apart", init=False) as trial:
        for index in range(4):
            trial.marked(f"ready-{index}")
        assert "several jobs" in run(trial, "trace", code=1)
        command = trial.network.command(0, "env", "--default-signal=INT", *shoal_command("status", "--watch", "--json"))
        with subprocess.Popen(command, stdout=subprocess.PIPE) as watch:
            looks = [json.loads(watch.stdout.readline()) for _ in range(2)]
            watch.send_signal(signal.SIGINT)
        assert watch.returncode == 130
    assert [[len(job["ranks"]) for job in seen["jobs"]] for seen in looks] == [[2, 2]] * 2


@waits(1)
def test_status_imports_no_torch_and_says_when_there_is_no_job():
    script = "import sys, shoal._cli; shoal._cli.main(['status']); assert 'torch' not in sys.modules"
    with network(1) as hosts:
        assert "No job" in subprocess.check_output(hosts.command(0, sys.executable, "-c", script), text=True)


@waits(1)
def test_a_failing_job_leaves_one_trace_and_says_once_where():
    def work(rank):
        dist.all_reduce(torch.ones(1))
        if rank == 2:
            raise ValueError("a bad batch")
        dist.barrier()

    with Trial(work) as trial:
        trial.errors(shoal.PeerLost, [2], [0, 1, 3])
        trial.exit_codes([2])
        (path,) = trial.folder.glob("shoal-trace-*.json")
        (warning,) = trial.warnings()
        timeline = slices(path)
    assert str(path) in warning
    assert [event["args"]["state"] for event in timeline["rank 0"]] == ["done", "failed"]
    assert [event["args"]["state"] for event in timeline["rank 2"]] == ["done"]


def test_a_trace_of_version_1_is_written_as_it_always_was():
    reports = records.decode((SAMPLES / "reports.json").read_bytes(), list[Report])
    assert json.loads(trace.render(reports)) == json.loads((SAMPLES / "trace-version-1.json").read_text())
    assert len(slices(SAMPLES / "trace-version-1.json")["rank 0"]) == 3


@waits(2)
def test_collectives_show_in_the_profiler():
    def work(rank):
        with torch.profiler.profile() as profile:
            dist.all_reduce(torch.ones(1))
            dist.broadcast(torch.ones(1), 0, async_op=True).wait()
        return {event.name for event in profile.events()}

    with Trial(work, size=2) as trial:
        assert all({"shoal:all_reduce", "shoal:broadcast"} <= names for names in trial.results())
