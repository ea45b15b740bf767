"""Runs each recipe of docs/frameworks.md on shoal and on gloo. `make frameworks` installs what they need."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.support.docs import examples
from tests.support.hosts import inside, loopback_only
from tests.support.programs import ROOT

PAGE = "docs/frameworks.md"
FILES = {re.match(r"# (\w+\.py)\n", code)[1]: code for code in examples(PAGE)}
RECIPES = {re.findall(r"(\w+)\.py", commands)[-1]: commands for commands in examples(PAGE, "sh")}
TABLE = re.findall(r"^\| \[(.+?)\]\S+ \| (.+) \| (\S+) \|$", (ROOT / PAGE).read_text(), re.MULTILINE)
RANKS = 2
ABSENT = "absent"  # no such interface exists, so a run on shoal fails if it uses gloo or torch's RPC


def environment_for(text):
    return Path(sys.prefix, "frameworks", "torchft" if "torchft" in text else "common")


def packages(environment):
    (folder,) = environment.glob("lib/*/site-packages")
    return str(folder)


def without_shoal(text):
    text = re.sub(r"shoal run -n (\d+)( --drop-in)?", r"torchrun --nproc-per-node \1", text)
    text = text.replace("shoal run --drop-in", "python").replace('"shoal"', '"gloo"')
    assert "shoal" not in text
    return text


def run(name, folder, *, on_shoal):
    """The results that the ranks printed, command by command."""
    folder.mkdir()
    edit = str if on_shoal else without_shoal
    for file, code in FILES.items():
        (folder / file).write_text(edit(code))
    environment, interface = environment_for(FILES[f"{name}.py"]), ABSENT if on_shoal else "lo"
    variables = {
        "PATH": os.pathsep.join([str(environment / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": packages(environment),  # `torchrun` is the project's command
        "GLOO_SOCKET_IFNAME": interface,
        "TP_SOCKET_IFNAME": interface,
        "OMP_NUM_THREADS": "1",
        "TORCH_EXTENSIONS_DIR": str(environment / "extensions"),
    }
    if not on_shoal:
        variables["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    log = folder / "log"
    with loopback_only() as net, inside(net), log.open("w") as output:
        command = ["bash", "-ec", edit(RECIPES[name])]
        shell = subprocess.Popen(
            command, cwd=folder, env=os.environ | variables, stdout=output, stderr=output, start_new_session=True
        )
        try:
            shell.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGTERM)
            print(log.read_text())
    assert shell.returncode == 0
    return re.findall(r"result ([0-9a-f]{16})", log.read_text())


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_gives_gloos_result(name, tmp_path):
    ours = run(name, tmp_path / "shoal", on_shoal=True)
    assert len(ours) == RANKS * RECIPES[name].count("shoal run")
    assert ours[0::RANKS] == ours[1::RANKS], "the ranks disagree"
    assert ours == run(name, tmp_path / "gloo", on_shoal=False)


@pytest.mark.parametrize(("name", "tested_with", "torch"), TABLE, ids=[row[0] for row in TABLE])
def test_the_page_names_the_versions_that_run(name, tested_with, torch):
    path = [packages(environment_for(tested_with)), *sys.path]
    for package, version in [*re.findall(r"`(\S+)==(\S+)`", tested_with), ("torch", torch)]:
        assert next(iter(metadata.distributions(name=package, path=path))).version.partition("+")[0] == version


def test_gloo_cannot_start_on_the_absent_interface(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", ABSENT)
    with pytest.raises(RuntimeError, match=ABSENT):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
