"""Finds the outside programs that tests start."""

import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def program(name):
    """The path of a program of this environment, of `make servers`, or on PATH. Skips the test without it."""
    folders = [str(Path(sys.executable).parent), str(ROOT / ".servers" / "bin"), os.environ["PATH"]]
    path = shutil.which(name, path=os.pathsep.join(folders))
    if path is None:
        pytest.skip(f"{name} is not installed; `make servers` gets it where apt and micromamba are at hand")
    return path
