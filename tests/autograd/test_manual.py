"""The manual's example, the model-parallel example and the benchmark run as they are written."""

import re
import subprocess

from shoal._bench import Options
from shoal._bench import autograd as bench
from tests.support.docs import examples
from tests.support.programs import ROOT, SHOAL, run_script
from tests.support.ranks import launched, run_ranks


def test_the_manuals_example_learns(tmp_path):
    (example,) = examples("docs/autograd.md")
    (script := tmp_path / "train.py").write_text(example)
    run_ranks(2, lambda _: run_script(script), env=launched(2))


def test_the_model_parallel_example_learns_more_than_the_frequencies_of_letters():
    command = [*SHOAL, "run", "-n", "3", ROOT / "examples/model_parallel.py", "--steps=40"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    loss, baseline = map(float, re.search(r"held-out loss (\S+); by frequencies alone (\S+)", output).groups())
    assert loss < 0.9 * baseline


def test_the_benchmark_measures_shoal_and_torch():
    (row,) = run_ranks(1, lambda _: list(bench.run(Options(quick=True))))[0]
    assert row.seconds > 0 and row.peers["torch"] > 0
