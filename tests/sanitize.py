"""Builds the C++ with each sanitizer, and runs the core's tests on it.

    python -m tests.sanitize [thread|address]

Any further words go to pytest. The builds stay under build/, and the installed package is left alone.
"""

import importlib.machinery
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODULES = ["engine", "store"]
TESTS = [
    f"tests/core/test_{name}.py"
    for name in ("engine", "shared_memory", "tcp_buffers", "flow_control", "matching", "store_server")
]
# The flags, and the library that must be loaded ahead of Python, which is not built with it.
SANITIZERS = {
    "thread": ("-fsanitize=thread", "libtsan.so"),
    "address": (
        "-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer",
        "libasan.so",
    ),
}
OPTIONS = {
    "TSAN_OPTIONS": "halt_on_error=1 second_deadlock_stack=1",
    "ASAN_OPTIONS": "detect_leaks=0 detect_stack_use_after_return=1",  # Python frees little as it ends
    "UBSAN_OPTIONS": "print_stacktrace=1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}


def build(sanitizer):
    import nanobind

    folder = ROOT / "build" / f"sanitize-{sanitizer}"
    cmake = shutil.which("cmake", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if cmake is None:
        sys.exit("The sanitized build needs cmake: `pip install cmake`.")
    settings = {
        "CMAKE_CXX_COMPILER": "g++",
        "CMAKE_CXX_FLAGS": f"{SANITIZERS[sanitizer][0]} -O1 -g1 -D_GLIBCXX_ASSERTIONS",
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": nanobind.cmake_dir(),
    }
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run([cmake, "-S", ROOT, "-B", folder, "--log-level=WARNING", *definitions], check=True)
    subprocess.run([cmake, "--build", folder, "--parallel", str(os.cpu_count()), "--target", *MODULES], check=True)
    return folder


def run_tests(sanitizer, folder, words):
    # The C++ library too, or the sanitizer would not find the function that throws exceptions.
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in (SANITIZERS[sanitizer][1], "libstdc++.so")
    ]
    env = {**OPTIONS, **os.environ, "LD_PRELOAD": " ".join(libraries)}
    command = [sys.executable, "-m", "tests.sanitize", "--inside", folder, *words]
    return subprocess.run(command, cwd=ROOT, env=env).returncode


class SanitizedModules:
    """An import finder, placed ahead of the one that an editable install has."""

    def __init__(self, folder):
        self._folder = folder

    def find_spec(self, name, path, target=None):
        if name.startswith("shoal._core."):
            return importlib.machinery.PathFinder.find_spec(name, [self._folder])
        return None


def inside(folder, words):
    import pytest

    sys.meta_path.insert(0, SanitizedModules(folder))
    for module in MODULES:
        assert importlib.import_module(f"shoal._core.{module}").__file__.startswith(folder)
    # A sanitizer ends the process with its report, so pytest must not hold that back.
    return pytest.main([*TESTS, "-q", "--capture=no", "--noconftest", "-p", "pytest_timeout", *words])


def main(words):
    if words[:1] == ["--inside"]:
        return inside(words[1], words[2:])
    chosen = [word for word in words if word in SANITIZERS] or list(SANITIZERS)
    words = [word for word in words if word not in SANITIZERS]
    failed = [sanitizer for sanitizer in chosen if run_tests(sanitizer, build(sanitizer), words)]
    for sanitizer in chosen:
        print(f"{sanitizer} sanitizer: {'FAILED' if sanitizer in failed else 'clean'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
