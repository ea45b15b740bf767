import os

import pytest
import torch

from tests.support.docs import examples
from tests.support.ranks import run_ranks


def run_page(folder):
    os.chdir(folder)
    torch.manual_seed(0)
    exec("\n".join(examples("docs/checkpoints.md")), {})


@pytest.mark.parametrize("backend", [None, "shoal"])
def test_the_manuals_examples_run(tmp_path, backend):
    run_ranks(2 if backend else 1, lambda rank: run_page(tmp_path), backend=backend)
