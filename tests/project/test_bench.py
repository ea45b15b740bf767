"""`shoal bench`."""

import json
import time
from pathlib import Path

import pytest
import torch.distributed as dist

import shoal
from shoal._bench import KIB, MIB, WRAPPER, Cell, Options, Row, cells, collectives, mpi, plot, sweep
from shoal._bench.calls import Operands
from shoal._bench.turns import Contender, Meeting, take_turns
from tests.support.docs import examples
from tests.support.programs import program, run_shoal
from tests.support.ranks import run_ranks

SAMPLES = Path(__file__).parent / "samples"


def rows_of(path, suite):
    return {row["case"]: row for row in json.loads(path.read_text())["suites"][suite]}


def test_every_call_is_measured_beside_gloo_and_an_mpi_with_json_and_a_plot(tmp_path):
    prefix = Path(program("mpiexec")).parents[1]
    if obstacle := mpi.obstacle():
        pytest.skip(obstacle)
    files = ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"]
    picks = ["--calls", ",".join(cells.CALLS), "--sizes", "4, 1MiB", "--mpis", prefix]
    done = run_shoal("bench", "--quick", "--rewrite", *picks, *files)
    assert done.returncode == 0, done.stderr
    rows = rows_of(tmp_path / "out.json", "collectives")
    assert len(rows) == 2 * len(cells.CALLS) - 1
    for case, row in rows.items():
        assert row["seconds"] > 0 and f"| {case} |" in done.stdout
        assert [peer for peer in row["peers"] if "MPI" not in peer and peer != WRAPPER] == ["gloo"]
        assert sum("MPI" in peer for peer in row["peers"]) == 1
    assert {WRAPPER in row["peers"] for case, row in rows.items() if case.endswith("1 MiB")} == {False}
    assert any(WRAPPER in row["peers"] for row in rows.values())
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_an_mpi_is_started_with_loopback_alone_and_its_failure_is_shown(tmp_path):
    if obstacle := mpi.obstacle():
        pytest.skip(obstacle)
    (folder := tmp_path / "an mpi" / "bin").mkdir(parents=True)
    (folder / "mpiexec").write_text(f"#!/bin/sh\n{program('ip')} -brief link show up\nexit 1\n")
    (folder / "mpiexec").chmod(0o755)
    with pytest.raises(shoal.Error, match=r"mpiexec failed.*\nlo [^\n]*$"):
        mpi.time_cells(*mpi.find([str(folder.parent)]), [Cell("barrier", 0)], 0, {})


def test_the_sweep_checks_every_call_on_an_odd_number_of_ranks_over_both_transports():
    rows = list(sweep.run(Options(quick=True, ranks=(3,), sizes=(260,), calls=cells.CALLS)))
    assert [row.cell[::3] for row in rows] == [(call, way) for way in ("shm", "tcp") for call in cells.CALLS]


def test_the_whole_sweep_has_every_setting_and_the_largest_all_reduce():
    settings = list(cells.by_setting(Options(only="all_reduce"), cells.CALLS, (2, 4, 8), list(cells.TRANSPORTS)))
    assert [len(setting) for setting in settings] == [5, 4, 4] * 2
    assert settings[3][-1].name == "2 ranks over TCP, all_reduce 128 MiB"


def test_the_check_finds_a_call_that_does_nothing_or_gets_one_value_wrong():
    def main(rank):
        verdicts = []
        for call in cells.CALLS:
            operands = Operands(call, 0 if call == "barrier" else KIB)
            right = operands.through_torch(dist.group.WORLD)

            def spoiled(right=right, operands=operands):
                right()
                operands.output[-1:] += 1

            verdicts.append([operands.is_right(each) for each in (right, spoiled)])
            dist.barrier()
            time.sleep(0.2 if (call, rank) == ("barrier", 0) else 0)
            verdicts[-1].append(operands.is_right(lambda: None))
        return verdicts

    for call, *of_ranks in zip(cells.CALLS, *run_ranks(2, main, backend="gloo"), strict=True):
        assert [all(verdict) for verdict in zip(*of_ranks, strict=True)] == [True, call == "barrier", False], call


def test_a_call_takes_as_long_as_on_its_slowest_rank_and_its_input_is_written_first():
    def main(rank):
        events = []

        def call():
            events.append("call")
            time.sleep(0.02 * rank)

        seconds = take_turns({"one-way": Contender(call, lambda: events.append("rewrite"))}, Meeting(), 0)
        assert seconds["one-way"] >= 0.02 and events == ["rewrite", "call"] * 3

    run_ranks(2, main, backend="gloo")


def test_the_fastest_mpi_is_chosen_by_the_net_ratio_within_its_own_run(monkeypatch):
    runs = iter(
        [
            [{"shoal": 5e-6, "gloo": 1e-4, "A MPI": 1e-6, WRAPPER: 4e-6}],
            [{"shoal": 12e-6, "gloo": 24e-5, "B MPI": 2e-6, WRAPPER: 8e-6}],
        ]
    )
    monkeypatch.setattr(mpi, "find", lambda _: [mpi.Mpi(Path(name), {}) for name in "ab"])
    monkeypatch.setattr(mpi, "obstacle", str)
    monkeypatch.setattr(mpi, "time_cells", lambda *_: next(runs))
    rows = list(collectives.run(Options(calls=("broadcast",), sizes=(4,))))
    line = "| 2 ranks, broadcast 4 B | 12 µs | 4 µs | B MPI, 2 µs | **0.50** | 0.17 | 240 µs | 20 |"
    assert line in collectives.tables(rows)
    assert rows[0].note.endswith("A MPI 1 µs = 1.00x")


def test_the_sweeps_table_marks_the_cells_that_are_behind():
    times = {Cell("gather", 4, 8): 3e-3, Cell("gather", MIB, 8): 0.999e-3, Cell("barrier", 0, 8): 12e-3}
    table = sweep.tables([Row(cell.name, 1e-3, {"gloo": gloo}, cell=cell) for cell, gloo in times.items()])
    assert "1 of 3" in table
    assert table.endswith("| gather | 3.00 (1 ms) | **0.99** (1 ms) |\n| barrier | 12 (1 ms) |  |")


@pytest.mark.parametrize("case", ["6 ranks, barrier", "2 ranks over TCP, all_reduce 4 B"])
def test_only_still_finds_the_cases_beyond_two_ranks_in_shared_memory(case):
    (row,) = collectives.run(Options(quick=True, only=case, mpis=("none",)))
    assert (row.case, list(row.peers)) == (case, ["gloo"])


def test_a_size_that_cannot_fit_in_memory_is_refused():
    with pytest.raises(shoal.Error, match="Choose less with --sizes"):
        next(sweep.run(Options(sizes=(MIB * MIB,))))


def test_suites_without_cells_are_plotted_too(tmp_path):
    plot.write(tmp_path / "out.svg", {"store": [Row("small get", 1e-5, {"TCPStore": 3e-5}), Row("a note", 0, {})]})
    assert "30 µs  (3.0x)" in (tmp_path / "out.svg").read_text()


def shape(node):
    """A JSON value with the kind of each leaf in its place."""
    if isinstance(node, dict):
        return {name: shape(value) for name, value in node.items()}
    if isinstance(node, list):
        return [shape(item) for item in node]
    return "number" if type(node) in (int, float) else type(node).__name__


def test_the_json_has_the_shape_of_its_versions_sample(tmp_path):
    done = run_shoal(
        "bench", "--quick", "--only", "2 ranks, barrier", "--mpis", "none", "--json", tmp_path / "out.json"
    )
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
        (["--calls", "allreduce"], "Choose from all_reduce"),
        (["--sizes", "6"], "multiple of 4"),
        (["--ranks", "1"], "from 2"),
        (["--mpis", "absent"], "pip install"),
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


@pytest.mark.long
def test_the_manuals_commands_run():
    if not (mpi.HOME / "impi-rt").exists():
        pytest.skip("Intel MPI is not installed; `make mpis` gets it")
    for command in examples("docs/benchmarks.md", "sh")[0].splitlines():
        done = run_shoal(*command.split()[1:], "--quick")
        assert done.returncode == 0 and "| --- |" in done.stdout, done.stderr
