import os
import shlex

import pytest
import torch

from shoal import _cli
from tests.support.docs import examples
from tests.support.ranks import run_ranks


def run_page(folder):
    os.chdir(folder)
    torch.manual_seed(0)
    exec("\n".join(examples("docs/checkpoints.md")), {})


@pytest.mark.parametrize("backend", [None, "shoal"])
def test_the_manuals_examples_run(tmp_path, monkeypatch, backend):
    run_ranks(2 if backend else 1, lambda rank: run_page(tmp_path), backend=backend)
    monkeypatch.chdir(tmp_path)
    (commands,) = examples("docs/checkpoints.md", "sh")
    for line in commands.splitlines():
        assert _cli.main(shlex.split(line, comments=True)[1:]) == 0, line
