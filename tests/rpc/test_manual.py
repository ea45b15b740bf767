"""The manual's examples, the parameter server and the benchmark run as they are written."""

import os
import re
import signal

import pytest
import torch

from shoal._bench import Options
from shoal._bench import rpc as bench
from tests.support.docs import examples
from tests.support.programs import ROOT, run_script
from tests.support.ranks import Job, launched, run_ranks

SERVER = ROOT / "examples" / "parameter_server.py"


def final_loss(output):
    return float(re.search(r"loss after 200 steps: (\S+)", output)[1])


@pytest.mark.parametrize("example", examples("docs/rpc.md"), ids=["calls", "async"])
def test_the_manuals_examples_run(example, tmp_path):
    (script := tmp_path / "example.py").write_text(example)
    run_ranks(2, lambda _: run_script(script), env=launched(2))


def test_the_parameter_server_learns():
    assert final_loss(run_ranks(3, lambda _: run_script(SERVER), env=launched(3))[0]) < 1e-4


def test_the_parameter_server_outlives_a_trainer():
    def main(rank):
        steps = iter(range(10))

        def die_at_the_tenth_step(*_):
            if next(steps, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)

        if rank == 2:
            torch.nn.modules.module.register_module_forward_pre_hook(die_at_the_tenth_step)
        return run_script(SERVER)

    with Job(3, main, env=launched(3)) as job:
        output = job.results([0, 1])[0]
    assert "going on without trainer2" in output and final_loss(output) < 1e-4


def test_the_benchmark_measures_every_case_beside_torch():
    rows = list(bench.run(Options(quick=True, rewrite=True)))
    assert len(rows) == 5 and all(row.seconds > 0 and row.peers["torch"] > 0 for row in rows)
