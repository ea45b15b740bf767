"""Imports point down the layers of docs/architecture.md."""

import ast
import importlib
import subprocess
import sys

import pytest

from tests.support.programs import ROOT
from tests.support.ranks import run_ranks

LAYERS = [
    ["_version", "_errors", "_settings", "_host", "_lazy", "_wording", "_core", "_torch"],
    ["_lifecycle"],
    ["_net"],
    ["_mesh", "_store"],
    ["_diagnosis"],
    ["_collectives"],
    ["_backend", "rpc"],
    ["autograd", "checkpoint"],
    ["optim", "nn"],
    ["_drop_in", "_regroup"],
    ["_launch"],
    ["_bench", "_demo"],
    ["_cli"],
    ["__init__", "__main__", "_autoload"],
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}
SOURCE = ROOT / "src" / "shoal"


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (name.split(".")[1] for name in names if name.startswith("shoal."))


def test_no_module_imports_from_a_layer_above_its_own():
    upward = [
        f"{path.relative_to(SOURCE)} imports {part}"
        for path in SOURCE.rglob("*.py")
        for part in imported_parts(path)
        if LEVEL.get(part, 0) > LEVEL[path.relative_to(SOURCE).parts[0].removesuffix(".py")]
    ]
    assert upward == []


def loads_torch(code):
    check = f"{code}\nimport sys\nprint('torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True, check=True).stdout
    return output.splitlines()[-1] == "True"


def test_the_lower_layers_do_not_import_torch():
    parts = ("_net", "_mesh", "_diagnosis", "_collectives")
    modules = [f"shoal.{part}.{path.stem}" for part in parts for path in (SOURCE / part).glob("[a-z]*.py")]
    assert not loads_torch(f"import {', '.join(modules)}")


@pytest.mark.parametrize("command", ["run", "status", "trace", "store", "ckpt", "bench", "doctor", "demo"])
def test_help_does_not_import_torch(command):
    code = f"from shoal._cli import main\ntry: main([{command!r}, '--help'])\nexcept SystemExit as e: assert not e.code"
    assert not loads_torch(code)


@pytest.mark.parametrize("name", ["shoal", "shoal.checkpoint"])
def test_each_public_name_of_a_lazy_package_resolves(name):
    def main(rank):
        package = importlib.import_module(name)
        assert all(hasattr(package, public) for public in dir(package))
        assert not hasattr(package, "absent")

    run_ranks(1, main)
