"""Allocations that fail inside the engine."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import ROOT


@pytest.fixture(scope="module")
def allocator(tmp_path_factory):
    library = tmp_path_factory.mktemp("allocator") / "failing.so"
    source = Path(__file__).with_name("failing_allocator.cpp")
    subprocess.run(["g++", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


@pytest.mark.parametrize("transport", ["shared", "tcp"])
@pytest.mark.parametrize(
    ("scenario", "failure"),
    [("collectives", "out of memory"), ("transfers", "out of memory"), ("messages", "link ended")],
)
def test_any_allocation_may_fail_without_a_crash_a_hang_or_a_wrong_result(allocator, scenario, failure, transport):
    command = [sys.executable, "-m", "tests.core.allocation_failures", scenario, transport]
    endings = json.loads(subprocess.check_output(command, cwd=ROOT, env={**os.environ, "LD_PRELOAD": str(allocator)}))
    assert endings[failure] > 10 and endings["succeeded"] > 0
