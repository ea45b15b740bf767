"""`shoal run`, `shoal status` and `shoal trace` on watched jobs, and the examples of docs/watching.md."""

import json
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.faults.scenarios import Scenario
from tests.faults.trials import mark, shoal_command, waits
from tests.launch.launchers import clean_environment
from tests.support.docs import examples
from tests.support.ranks import free_port, wait_until
from tests.watch.jobs import GLOO, Watched, finish, on_each_backend, stay
from tests.watch.scenarios import play

PAGE = "docs/watching.md"
EXAMPLES = list(zip(examples(PAGE), examples(PAGE, "text"), strict=True))
SCRIPT = """\
import torch, torch.distributed as dist
dist.init_process_group("gloo")
if dist.get_rank() == 1:
    dist.broadcast(torch.ones(4), 0)
else:
    dist.all_reduce(torch.ones(4, dtype=torch.int32))
"""


def ask(job, *words):
    return subprocess.run(
        shoal_command(*words, job.processes[0].pid), capture_output=True, text=True, check=True
    ).stdout


def ranks_in_status(job, *words):
    (found,) = json.loads(ask(job, "status", "--json", *words))["jobs"]
    return found["ranks"]


@waits(6)
@on_each_backend
def test_status_and_trace_show_who_waits_for_whom(on):
    def main(rank):
        model = DistributedDataParallel(torch.nn.Linear(4, 4).to(on.device))
        dist.all_reduce(torch.ones(1), group=dist.new_group(backend="shoal"))
        dist.broadcast(on.ones(7), 0)
        mark(f"ready-{rank}")
        if rank == on.odd:
            dist.new_group()  # on gloo it blocks, and the recorder does not see it
            stay()
        model(on.ones()).sum().backward()
        finish(model.module.weight.grad)

    with Watched(on, main) as job:
        job.marked(f"ready-{on.odd}")
        ranks = wait_until(lambda: (found := ranks_in_status(job, "--stacks"))[0]["waits_for"] and found)
        ask(job, "trace", "--output", job.folder / "trace.json")
        events = json.loads((job.folder / "trace.json").read_text())["traceEvents"]
    assert (ranks[0]["state"], ranks[0]["waits_for"]) == ("waiting", [on.odd])
    assert ranks[0]["call"].startswith("all_reduce float32[20] (collective ")
    assert ranks[on.odd]["state"] == "running"
    assert "in main" in ranks[on.odd]["stacks"]["MainThread"]
    states = [(event["name"], event["args"]["state"]) for event in events if event["ph"] == "X"]
    assert states.count(("all_reduce float32[20]", "pending")) == on.odd
    assert states.count(("broadcast float32[7] root=0", "done")) == on.size
    assert states.count(("all_reduce float32[1]", "done")) == on.size


@waits(4)
@on_each_backend
def test_status_counts_each_lines_calls_and_bytes(on):
    def main(rank):
        model = DistributedDataParallel(torch.nn.Linear(4, 4).to(on.device))
        for _ in range(5):
            dist.all_gather([on.ones() for _ in range(on.size)], on.ones())
            model(on.ones()).sum().backward()
        dist.barrier()
        mark(f"ready-{rank}")
        stay()

    def figures(call, nbytes):
        lines = ranks_in_status(job)[0]["totals"]["lines"]
        return [line["calls"] for line in lines if (line["call"], line.get("bytes")) == (call, nbytes)]

    with Watched(on, main) as job:
        job.marked("ready-0")
        assert figures("all_gather", 5 * 16 * on.size) == [5]
        wait_until(lambda: figures("all_reduce", 5 * 80) == [5])


@waits(9)
@pytest.mark.parametrize(("code", "shown"), EXAMPLES, ids=[shown.split()[1] for _, shown in EXAMPLES])
def test_an_example_gives_the_message_that_is_shown(code, shown):
    def main(rank):
        exec(compile(code, "train.py", "exec"), {"rank": rank, "dist": dist, "torch": torch})

    def lines(text):
        text = re.sub(r"pid \d+ on [^)]+", "a process", text)
        return [line for line in text.splitlines() if not line.startswith("    ") or "train.py" in line]

    with Watched(GLOO, main) as job:
        assert lines(f"shoal: {job.message()}") == lines(shown)


@waits(33)
@pytest.mark.parametrize(
    "scenario",
    [
        Scenario("kill", "subgroups", "tcp", step=3),
        Scenario("interrupt", "overlapped"),
        Scenario("absence", "subgroups", victim=3),
        Scenario("suspend", "ddp", step=3),
    ],
    ids=lambda scenario: scenario.fault,
)
def test_a_sample_of_the_chaos_run(scenario):
    assert play(scenario).problems == []


def test_shoal_run_watches_an_unchanged_script(launchers):
    script = SCRIPT.replace("broadcast(torch.ones(4), 0)", "all_reduce(torch.ones(4))")
    ending = "dist.destroy_process_group()\nassert 'torch._inductor' not in sys.modules\nassert torch._inductor\n"
    launcher = launchers.run("--nproc-per-node 2", script + ending)
    assert launcher.succeeded().err.count("shoal: Mismatch: the ranks of group") == 1


@pytest.mark.long
def test_stop_ends_a_job_that_hangs_under_torchrun(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", script]
    environment = clean_environment(SHOAL_WATCH="stop", GLOO_SOCKET_IFNAME="lo")
    command = [sys.executable, "-m", "torch.distributed.run", *flags]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)
    assert done.returncode == 1
    assert done.stderr.count("SHOAL_WATCH is stop, so the job ends now.") == 1
