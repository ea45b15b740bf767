import json
import subprocess
import sys

from tests.support.programs import ROOT


def test_128_ranks_without_torch_start_on_one_host_with_a_few_store_calls_each():
    command = [sys.executable, "-m", "tests.core.crowd", "16", "128"]
    for calls in json.loads(subprocess.check_output(command, cwd=ROOT)):
        assert min(calls) > 0
        assert sum(calls) <= 30 * len(calls)
