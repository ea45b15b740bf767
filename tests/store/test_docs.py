"""docs/store.md and `shoal bench store`."""

import shlex
import subprocess
import sys

import pytest

from shoal._bench import Options
from shoal._bench import store as suite
from tests.support.docs import examples
from tests.support.ranks import free_port, run_ranks


@pytest.mark.parametrize("example", examples("docs/store.md"), ids=lambda example: example.splitlines()[-1])
def test_the_example_runs(example):
    code = example.replace("29500", str(free_port()))
    run_ranks(1, lambda _: exec(code, {}))


def test_the_commands_print_what_the_page_shows():
    (transcript,) = examples("docs/store.md", "console")
    processes = []
    try:
        for step in transcript.replace("29400", str(free_port())).split("$ ")[1:]:
            line, *shown = step.splitlines()
            command = [sys.executable, "-m", *shlex.split(line.removesuffix("&"))]
            processes.append(process := subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            assert [process.stdout.readline().rstrip("\n") for _ in shown] == shown
            if not {"serve", "watch"} & set(command):
                assert process.wait(30) == 0
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def test_the_benchmark_measures_each_case_beside_torch():
    rows = list(suite.run(Options(quick=True)))
    assert [list(row.peers) for row in rows] == [["TCPStore"]] * 8 + [[]]
    assert all(row.seconds > 0 for row in rows)
