"""Finds and runs the programs that tests start."""

import contextlib
import io
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHOAL = [sys.executable, "-m", "shoal"]


def program(name):
    """The path of a program of this environment, of `make servers`, or on PATH. Skips the test without it."""
    folders = [str(Path(sys.executable).parent), str(ROOT / ".servers" / "bin"), os.environ["PATH"]]
    path = shutil.which(name, path=os.pathsep.join(folders))
    if path is None:
        pytest.skip(f"{name} is not installed; `make servers` gets it where apt and micromamba are at hand")
    return path


def run_script(path):
    """Runs a script as the main program of this rank. Returns what it printed."""
    sys.argv = [str(path)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(path), run_name="__main__")
    return output.getvalue()


def run_shoal(*words):
    """Runs the installed command to its end."""
    return subprocess.run([program("shoal"), *map(str, words)], capture_output=True, text=True)
