import json
import subprocess
import sys

import pytest

from tests.support.programs import ROOT


@pytest.mark.parametrize("size", [16, 128])
def test_many_ranks_without_torch_start_on_one_host_with_a_few_store_calls_each(size):
    calls = json.loads(subprocess.check_output([sys.executable, "-m", "tests.core.crowd", str(size)], cwd=ROOT))
    assert min(calls) > 0
    assert sum(calls) <= 30 * size
