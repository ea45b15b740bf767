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

PINS = ("--constraint", ROOT / "constraints.txt")


def run(*words, cwd, check=True, **env):
    done = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True, env={**os.environ, **env})
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture
def venv(tmp_path):
    yield tmp_path / "venv"
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)  # several GB


def assert_works_without_a_compiler(venv):
    bare = {"cwd": venv.parent, "PATH": str(venv / "bin"), "PYTHONDONTWRITEBYTECODE": ""}
    assert "The losses agree" in run("shoal", "demo", "--steps", 3, **bare).stdout
    (package,) = venv.glob("lib/*/site-packages/shoal")
    assert (package / "py.typed").exists()
    assert (package / "_core" / "engine.pyi").exists()
    libraries = run("ldd", *package.glob("_core/*.so"), cwd=venv).stdout
    assert "libstdc++" in libraries and str(ROOT) not in libraries


@pytest.mark.parametrize("source", ["sdist", "git"])
def test_the_source_installs_and_runs_the_demo(sdist, venv, source):
    run(sys.executable, "-m", "venv", venv, cwd=venv.parent)
    source = sdist if source == "sdist" else f"git+file://{ROOT}"
    run(venv / "bin/pip", "install", "--no-compile", *PINS, source, cwd=venv)
    assert_works_without_a_compiler(venv)


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13", "3.14"])
def test_the_manylinux_wheel_installs_with_no_build_and_runs_the_demo(venv, python):
    program("micromamba")
    run("make", f"wheel-{python}", "build/uv/bin/uv", cwd=ROOT)
    tag = f"cp{python.replace('.', '')}"
    wheel = ROOT / f"dist/shoal-{shoal.__version__}-{tag}-{tag}-manylinux_2_28_{platform.machine()}.whl"
    run(ROOT / f"build/python-{python}/bin/python", "-m", "venv", "--without-pip", venv, cwd=venv.parent)
    run(ROOT / "build/uv/bin/uv", "pip", "install", "--python", venv, "--no-build", *PINS, wheel, cwd=venv)
    assert_works_without_a_compiler(venv)


def test_without_a_compiler_the_build_says_what_to_install(sdist, tmp_path):
    words = ("-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist)
    done = run(sys.executable, *words, cwd=tmp_path, check=False, CXX="/no/such/compiler")
    assert done.returncode != 0
    assert "apt install g++" in " ".join((done.stdout + done.stderr).split())
