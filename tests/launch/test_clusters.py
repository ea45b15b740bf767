"""The recipes of docs/clusters.md. Slurm's run on a real Slurm."""

import json
import re
import signal
import time

import pytest
import torch

from shoal import checkpoint
from tests.launch.launchers import on
from tests.launch.slurm_cluster import Slurm
from tests.support.docs import examples
from tests.support.hosts import network
from tests.support.ranks import wait_until

PAGE = "docs/clusters.md"
WITH_THE_LAUNCHER, WITHOUT_IT = examples(PAGE, "bash")
PATIENCE_S = 600

# Holds the job at some steps until a signal has come, and then takes its time, as a large model's step would.
PAUSE = """
    if step in PAUSES:
        import os, time
        os.write(1, f"paused at {step} on {os.uname().nodename}, from {done}\\n".encode())
        while not signalled:
            time.sleep(0.1)
        time.sleep(3)
"""


def write_script(folder, *pauses):
    [script] = examples(PAGE)
    paused = script.replace("\n    stop =", PAUSE.replace("PAUSES", repr(pauses)) + "    stop =")
    (folder / "train.py").write_text(f"import torch; torch.manual_seed(0)\n{paused}")


def check_the_result(folder):
    """It equals that of one process that is never interrupted, and has the batches of all four ranks."""
    torch.manual_seed(0)
    model, saved = torch.nn.Linear(8, 1), torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for step in range(1, 201):
        batch = torch.cat([torch.randn(4, 8, generator=torch.manual_seed(4 * step + rank)) for rank in range(4)])
        optimizer.zero_grad()
        (model(batch) - 1).square().mean().backward()
        optimizer.step()
    assert checkpoint.Manager(folder / "checkpoints").restore({"model": saved}, only="model") == 200
    torch.testing.assert_close(saved.state_dict(), model.state_dict())


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with network(2) as net, Slurm(net, tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


class Job:
    def __init__(self, slurm, folder, script):
        (folder / "job.sh").write_text(script)
        self._slurm = slurm
        self.number = slurm.run("sbatch", "--parsable", "job.sh", cwd=folder)
        self._output = folder / f"slurm-{self.number}.out"
        self._output.touch()

    @property
    def output(self):
        return self._output.read_text()

    def expect_pause(self, step, start):
        self._wait(lambda state: self.output.count(f"paused at {step} ") == 4)
        assert [self.output.count(f"paused at {step} on node{node}, from {start}\n") for node in range(2)] == [2, 2]

    def limit_time(self):
        """Brings the time limit so near that Slurm sends its warning, which it looks into twice a minute."""
        self._slurm.run("scontrol", "update", f"JobId={self.number}", "EndTime=now+150")

    def expect_end(self):
        self._wait(lambda state: state == "COMPLETED")

    def _wait(self, is_reached):
        def check():
            time.sleep(1)
            state = self._slurm.run("squeue", "--noheader", "--states=all", "--format=%T", "--jobs", self.number)
            if state == "PENDING":  # Slurm holds a requeued job back for two minutes
                self._slurm.run(
                    "scontrol", "update", f"JobId={self.number}", "StartTime=now", "TimeLimit=240", check=False
                )
            assert is_reached(state) or state in ("PENDING", "RUNNING", "COMPLETING"), f"{state}\n{self.output}"
            return is_reached(state)

        wait_until(check, PATIENCE_S)


def preempt(slurm):
    slurm.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")


@pytest.mark.long
def test_with_the_launcher_a_job_resumes_after_a_preemption_and_after_its_time_limit(slurm, tmp_path):
    write_script(tmp_path, 170, 190)
    job = Job(slurm, tmp_path, WITH_THE_LAUNCHER)
    job.expect_pause(170, start=0)
    preempt(slurm)
    job.expect_pause(190, start=170)
    job.limit_time()
    job.expect_end()
    assert "got SIGUSR1" in job.output and job.output.count("saved step 190") == 4
    check_the_result(tmp_path)


@pytest.mark.long
def test_without_the_launcher_a_job_resumes_after_a_preemption(slurm, tmp_path):
    write_script(tmp_path, 190)
    job = Job(slurm, tmp_path, WITHOUT_IT)
    job.expect_pause(190, start=0)
    preempt(slurm)
    job.expect_end()
    assert job.output.count("saved step 190") == 4
    check_the_result(tmp_path)


def test_the_manifests_command_outlives_the_eviction_of_a_pod(launchers):
    [manifest] = examples(PAGE, "yaml")
    command = re.search(r"command: (\[.*?\])", manifest, re.DOTALL)[1].replace("/app/", "")
    source = """
        signal.signal(signal.SIGTERM, lambda *_: (print("saved"), sys.exit()))
        print("restarts:", restarts := int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
        time.sleep(0 if restarts else 60)
    """
    launchers.script(source, "train.py")

    def pod(index):
        words = json.loads(command.replace("$(INDEX)", str(index)))[1:]
        under = on(net, index, launchers.folder, f"{net.addresses[0]} train-0.train")
        return launchers.shoal(*words, under=under, env={"SHOAL_SECRET": "for the tests"})

    with network(2) as net:
        pods = [pod(0), pod(1)]
        for each in pods:
            each.expect("restarts: 0", 2)
        pods[0].process.terminate()
        assert pods[0].code == 128 + signal.SIGTERM
        for each in (pod(0), pods[1]):
            each.succeeded().expect("restarts: 1", 2)
        assert [each.out.count("saved") for each in pods] == [2, 2]
