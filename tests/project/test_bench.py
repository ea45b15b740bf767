"""`shoal bench`."""

import json
from pathlib import Path

import pytest

from tests.support.programs import program, run_shoal

SAMPLES = Path(__file__).parent / "samples"


def test_bench_measures_beside_gloo_and_open_mpi_and_writes_json_and_a_plot(tmp_path):
    program("mpirun")
    files = ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"]
    done = run_shoal("bench", "--quick", "--rewrite", "--only", "2 ranks,", *files)
    assert done.returncode == 0, done.stderr
    rows = {row["case"]: row for row in json.loads((tmp_path / "out.json").read_text())["suites"]["collectives"]}
    assert set(rows["2 ranks, all_reduce 1 MiB"]["peers"]) == {"gloo", "Open MPI"}
    assert all(row["seconds"] > 0 and case in done.stdout for case, row in rows.items())
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def shape(node):
    """A JSON value with the kind of each leaf in its place."""
    if isinstance(node, dict):
        return {name: shape(value) for name, value in node.items()}
    if isinstance(node, list):
        return [shape(item) for item in node]
    return "number" if type(node) in (int, float) else type(node).__name__


def test_the_json_has_the_shape_of_its_versions_sample(tmp_path):
    done = run_shoal("bench", "--quick", "--only", "2 ranks, barrier", "--json", tmp_path / "out.json")
    assert done.returncode == 0, done.stderr
    written = json.loads((tmp_path / "out.json").read_text())
    sample = json.loads((SAMPLES / f"bench-version-{written['version']}.json").read_text())
    sample["suites"]["collectives"][0]["targets"].clear()  # the field stays, and is empty
    assert "target" not in done.stdout
    assert (written["version"], shape(written)) == (sample["version"], shape(sample))


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["stores"], "no suite named 'stores'"),
        (["--json", "/nowhere/x"], "folder"),
        (["--plot", "x.txt"], ".png"),
    ],
)
def test_bench_refuses_a_mistake_before_it_measures(words, complaint):
    done = run_shoal("bench", *words)
    assert (done.returncode, done.stdout) == (1, "")
    assert complaint in done.stderr


@pytest.mark.long
def test_every_suite_runs():
    done = run_shoal("bench", "all", "--quick")
    assert done.returncode == 0, done.stderr
    assert "not measured" not in done.stdout and "target" not in done.stdout
