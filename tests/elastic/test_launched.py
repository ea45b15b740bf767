"""Under `shoal run --min-ranks`, where replacements join."""

import json
import os
import re
import signal
from pydoc_data.topics import topics

import pytest

from tests.elastic.proof import prove
from tests.support.docs import examples
from tests.support.programs import ROOT
from tests.support.ranks import wait_until


def test_the_manuals_script_takes_a_replacement_in_and_resumes_and_its_own_error_fails_the_job(launchers):
    script, with_manager = examples("docs/elastic.md")
    faults = """
        print(f"step {job.step} on {dist.get_world_size()} ranks")
        if (job.step, rank) == (20, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.5 * (dist.get_world_size() == 1))
        optimizer.zero_grad()"""
    second_run = """
def broken(job):
    job.restore(state := {"done": 0})
    for step in job.steps(range(3)):
        assert (step, dist.get_rank()) != (1, 1), "a bad batch"
print(json.dumps([weights.tolist(), shoal.elastic.run(train, manager=manager).tolist()]))
shoal.elastic.run(broken)
"""
    script = script.replace("\n        optimizer.zero_grad()", faults)
    launchers.script(script.replace("weights = shoal.elastic.run(train)\n", with_manager) + second_run, "train.py")
    [command] = examples("docs/elastic.md", "sh")
    job = launchers.shoal(*command.replace("-n 4 --min-ranks 2", "-n 2 --min-ranks 1").split()[1:])
    assert job.expect("step 0").expect("step 21").expect("ends with the weights", 2).code == 1
    assert job.err.endswith("AssertionError: a bad batch\n")
    results = [json.loads(line.partition("] ")[2]) for line in job.out.splitlines() if "] [[[" in line]
    assert results == [[results[0][0]] * 2] * 2 and results[0][0] == [pytest.approx([1] * 8, abs=0.01)]
    assert "on 2 ranks, from memory" in job.err and job.out.count("step 164 on 2 ranks") == 2


@pytest.mark.long
def test_the_example_learns_its_text_alike_with_a_kill_and_without(launchers):
    def losses(job):
        job.process.wait(600)
        return {
            int(step): float(loss) for step, loss in re.findall(r"step (\d+) of \d+: loss (.*)", job.succeeded().out)
        }

    (launchers.folder / "text").write_text("".join(topics.values())[:30_000])
    command = [ROOT / "examples/elastic_text.py", "--text", "text"]
    undisturbed = losses(launchers.shoal("run", "-n=1", *command))
    job = launchers.shoal("run", "-n=3", "--min-ranks=2", *command, "--checkpoints", "run")
    wait_until(lambda: "step 20 of" in job.out or job.process.poll() is not None, 600)
    os.kill(int(re.findall(r"pid (\d+) is rank 1", job.out)[0]), signal.SIGKILL)
    assert losses(job) == pytest.approx(undisturbed, abs=0.01) and "from memory" in job.err
    assert undisturbed[max(undisturbed)] < 0.6 * undisturbed[0]


@pytest.mark.long
@pytest.mark.parametrize("backend", ["shoal", "gloo"])
def test_fsdp2_on_two_hosts_ends_with_the_weights_of_one_process_after_30_kills(backend, tmp_path):
    kills = prove(tmp_path, 30, seed=0, backend=backend)["kills"]
    assert sum(kills.values()) == 30 and kills["in a copy"] >= 5 and kills["in a recovery"] >= 5
