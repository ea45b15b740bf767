import json
import re
import subprocess

import pytest

from tests.support.programs import program


def shoal(*words):
    return subprocess.run([program("shoal"), *map(str, words)], capture_output=True, text=True)


def losses(done):
    assert done.returncode == 0, done.stderr
    return {int(step): float(loss) for step, loss in re.findall(r"(\d+)/\d+ +([\d.]+) ", done.stdout)}


def test_the_demo_learns_agrees_with_gloo_and_resumes_where_it_stopped(tmp_path):
    whole = shoal("demo", "--steps", 6)
    assert losses(whole)[6] < losses(whole)[1] - 0.5
    assert "The losses agree" in whole.stdout
    assert re.search(r"whole step .* ms.* ms.*\nin communication .* ms.* ms", whole.stdout)

    assert 3 in losses(shoal("demo", "--steps", 3, "--checkpoints", tmp_path))
    resumed = losses(shoal("demo", "--steps", 6, "--checkpoints", tmp_path))
    assert (min(resumed), resumed[6]) == (4, losses(whole)[6])


def test_bench_measures_beside_gloo_and_open_mpi_and_writes_json_and_a_plot(tmp_path):
    program("mpirun")
    files = ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"]
    done = shoal("bench", "--quick", "--rewrite", "--only", "2 ranks,", *files)
    assert done.returncode == 0, done.stderr
    rows = {row["case"]: row for row in json.loads((tmp_path / "out.json").read_text())["suites"]["collectives"]}
    assert set(rows["2 ranks, all_reduce 1 MiB"]["peers"]) == {"gloo", "Open MPI"}
    assert all(row["seconds"] > 0 and case in done.stdout for case, row in rows.items())
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["stores"], "no suite named 'stores'"),
        (["--json", "/nowhere/x"], "folder"),
        (["--plot", "x.txt"], ".png"),
    ],
)
def test_bench_refuses_a_mistake_before_it_measures(words, complaint):
    done = shoal("bench", *words)
    assert (done.returncode, done.stdout) == (1, "")
    assert complaint in done.stderr


@pytest.mark.long
def test_every_suite_runs():
    done = shoal("bench", "all", "--quick")
    assert done.returncode == 0, done.stderr
    assert "not measured" not in done.stdout
