"""The structure of docs/architecture.md: imports point down its layers, and no files import each other in a circle."""

import ast
import graphlib
import importlib
import re
import subprocess
import sys

import pytest

from tests.support.programs import ROOT
from tests.support.ranks import run_ranks

LAYERS = [
    ["_version", "_errors", "_settings", "_signature", "_site", "_host", "_lazy", "_wording", "_core", "_torch"],
    ["_lifecycle"],
    ["_net"],
    ["_mesh", "_store"],
    ["_collectives", "_diagnosis"],
    ["_membership"],
    ["_group"],
    ["_backend", "_watch", "rpc"],
    ["autograd", "checkpoint"],
    ["optim", "nn"],
    ["_accelerate", "_drop_in", "_regroup"],
    ["elastic"],
    ["__init__", "_autoload"],
    ["_launch", "_web"],
    ["_bench"],
    ["_demo"],
    ["_cli"],
    ["__main__"],
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}
WITHOUT_TORCH = ["_lifecycle", "_net", "_mesh", "_collectives", "_diagnosis", "_membership", "_group"]
SOURCE = ROOT / "src" / "shoal"


def modules_in(package):
    """Each module's name and file."""
    paths = [*package.rglob("*.py"), *package.rglob("*.pyi")]
    return {".".join(p.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): p for p in paths}


def import_graph(package):
    """Counts every import statement, those in functions and under TYPE_CHECKING too."""
    modules = modules_in(package)
    graph = {name: set() for name in modules}
    for name, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                full_names = [f"{node.module}.{alias.name}" for alias in node.names]
                graph[name] |= {full if full in modules else node.module for full in full_names}
    return {name: (imported & modules.keys()) - {name} for name, imported in graph.items()}


def part_of(module):
    return [*module.split("."), "__init__"][1]


def imports_between_parts():
    graph = import_graph(SOURCE)
    return [(name, other) for name in graph for other in graph[name] if part_of(name) != part_of(other)]


def test_no_module_imports_from_a_layer_above_its_own():
    assert [pair for pair in imports_between_parts() if LEVEL[part_of(pair[1])] > LEVEL[part_of(pair[0])]] == []


def test_no_files_import_each_other_in_a_circle():
    graph = import_graph(SOURCE)
    assert "shoal._mesh.peer" in graph["shoal._mesh.node"]
    graphlib.TopologicalSorter(graph).prepare()


def test_a_circle_is_found_even_under_type_checking(tmp_path):
    (package := tmp_path / "package").mkdir()
    (package / "owner.py").write_text("from package import part")
    (package / "part.py").write_text("if TYPE_CHECKING:\n    from package.owner import Owner")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(package)).prepare()


@pytest.mark.parametrize(
    ("part", "forbidden"),
    [("_collectives", ("shoal._mesh.node", "shoal._net", "shoal._diagnosis")), ("_diagnosis", ("shoal._core",))],
    ids=["plans do no I/O", "diagnosis knows no engine ops"],
)
def test_a_part_does_not_import(part, forbidden):
    assert [
        pair for pair in imports_between_parts() if part_of(pair[0]) == part and pair[1].startswith(forbidden)
    ] == []


def test_only_lifecycle_registers_exit_and_fork_hooks():
    hooks = re.compile(r"register_at_fork|atexit\.register|_register_atexit|\bFinalize\(")
    files = {str(path.relative_to(SOURCE)) for path in SOURCE.rglob("*.py") if hooks.search(path.read_text())}
    assert files == {"_lifecycle/exits.py", "_lifecycle/forks.py", "_launch/rank_main.py"}  # which cannot import shoal


def loads_torch(code):
    check = f"{code}\nimport sys\nprint('torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True, check=True).stdout
    return output.splitlines()[-1] == "True"


def test_the_lower_layers_do_not_import_torch():
    assert not loads_torch(f"import {', '.join(name for name in modules_in(SOURCE) if part_of(name) in WITHOUT_TORCH)}")


def test_an_ordinary_init_does_not_load_regroup():
    code = (
        "import sys, torch.distributed as dist\n"
        "dist.init_process_group('shoal', store=dist.HashStore(), rank=0, world_size=1)\n"
        "assert 'shoal._group' in sys.modules and 'shoal._regroup' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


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


def test_no_annotation_names_a_member_of_its_own_class():
    """Python 3.14 evaluates it late, when the member hides the module or type that was meant."""
    hidden = []
    for path in (ROOT / "src").rglob("*.py"):
        for body in (node.body for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ClassDef)):
            fields = {node.target.id: node.annotation for node in body if isinstance(node, ast.AnnAssign)}
            members = fields.keys() | {node.name for node in body if isinstance(node, ast.FunctionDef)}
            used = {node.id for each in fields.values() for node in ast.walk(each) if isinstance(node, ast.Name)}
            hidden += [f"{path}: {name}" for name in members & used]
    assert not hidden
