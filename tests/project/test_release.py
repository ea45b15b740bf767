"""Each way to install shoal works in a fresh environment, away from the checkout."""

import os
import platform
import shutil
import subprocess
import sys

import pytest

import shoal
from tests.support.programs import ROOT, program

pytestmark = pytest.mark.long


def run(*words, cwd, check=True, **env):
    done = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True, env={**os.environ, **env})
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["*.whl", "*.tar.gz", f"git+file://{ROOT}"], ids=["wheel", "sdist", "git"])
def test_it_installs_with_its_types_and_runs_the_demo(dist, tmp_path, source):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    source = next(dist.glob(source)) if source.startswith("*") else source
    run("venv/bin/pip", "install", "--constraint", ROOT / "constraints.txt", source, cwd=tmp_path)
    assert "The losses agree" in run("venv/bin/shoal", "demo", "--steps", 3, cwd=tmp_path).stdout
    (package,) = tmp_path.glob("venv/lib/*/site-packages/shoal")
    assert (package / "py.typed").exists()
    assert (package / "_core" / "engine.pyi").exists()


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13", "3.14"])
def test_the_manylinux_wheel_runs_the_demo_without_a_compiler(tmp_path, python):
    program("micromamba")
    run("make", f"wheel-{python}", cwd=ROOT)
    tag = f"cp{python.replace('.', '')}"
    wheel = ROOT / f"dist/shoal-{shoal.__version__}-{tag}-{tag}-manylinux_2_28_{platform.machine()}.whl"
    run(ROOT / f"build/python-{python}/bin/python", "-m", "venv", "venv", cwd=tmp_path)
    bare = {"cwd": tmp_path, "PATH": str(tmp_path / "venv/bin"), "PYTHONDONTWRITEBYTECODE": ""}
    run("pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", wheel, **bare)
    assert "The losses agree" in run("shoal", "demo", "--steps", 3, **bare).stdout
    libraries = run("ldd", *tmp_path.glob("venv/lib/*/site-packages/shoal/_core/*.so"), cwd=tmp_path).stdout
    assert "libc.so" in libraries and str(ROOT) not in libraries
    shutil.rmtree(tmp_path / "venv")  # several GB


def test_without_a_compiler_the_build_says_what_to_install(dist, tmp_path):
    words = ("-m", "pip", "wheel", "--no-deps", "--no-cache-dir", next(dist.glob("*.tar.gz")))
    done = run(sys.executable, *words, cwd=tmp_path, check=False, CXX="/no/such/compiler")
    assert done.returncode != 0
    assert "apt install g++" in " ".join((done.stdout + done.stderr).split())
