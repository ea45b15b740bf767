"""Starts real `shoal run` commands, and reads what they print."""

import json
import os
import subprocess
import textwrap

import psutil

from tests.support.programs import SHOAL
from tests.support.ranks import wait_until

_PREAMBLE = """\
import json, os, signal, subprocess, sys, time
from pathlib import Path
rank = int(os.environ.get("RANK", -1))
def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.01)
"""
_SETTINGS = ("OMP_", "PET_", "SHOAL_", "GLOO_", "TP_", "NCCL_", "PYTHONBREAKPOINT")


def clean_environment(**variables):
    return {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)} | variables


def on(net, host, folder, names=""):
    """The words before a command that runs on `host`, whose name is node<host> and which knows `names`."""
    hosts_file = folder / f"hosts{host}"
    hosts_file.write_text(f"127.0.0.1 localhost\n{names}\n")
    setup = f'echo node{host} > /proc/sys/kernel/hostname && mount --bind "$0" /etc/hosts && exec "$@"'
    return net.command(host, "unshare", "--uts", "--mount", "sh", "-ec", setup, hosts_file)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Launcher:
    def __init__(self, command, stem, env, **options):
        self.folder = stem.parent
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        with self._out.open("wb") as out, self._err.open("wb") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            self.process = subprocess.Popen(
                [*map(str, command)], cwd=stem.parent, env=clean_environment(**env), **streams | options
            )

    @property
    def out(self):
        return self._out.read_bytes().decode(errors="replace")

    @property
    def err(self):
        return self._err.read_bytes().decode(errors="replace")

    @property
    def code(self):
        """Waits for the end."""
        try:
            return self.process.wait(60)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"the launcher still runs:\n{self.out}\n{self.err}") from None

    def succeeded(self):
        assert self.code == 0, self.err
        return self

    def expect(self, text, count=1):
        def printed():
            ended = self.process.poll() is not None
            found = (self.out + self.err).count(text) >= count
            assert found or not ended, f"the launcher ended without {text!r}:\n{self.out}\n{self.err}"
            return found

        wait_until(printed, 60)
        return self

    def values(self):
        """What each rank printed last as JSON, by rank."""
        lines = (line.partition("] ") for line in self.out.splitlines())
        return {int(rank[1:]): json.loads(text) for rank, _, text in lines if text.lstrip()[:1] in "[{"}


class Launchers:
    """Runs commands in one folder, and kills those that a test leaves running."""

    def __init__(self, folder):
        self.folder = folder
        self._started = []

    def script(self, source, name="script.py"):
        (self.folder / name).write_text(_PREAMBLE + textwrap.dedent(source))
        return name

    def shoal(self, *words, under=(), env=None, **options):
        stem = self.folder / f"launcher{len(self._started)}"
        env = {"TMPDIR": str(self.folder), **(env or {})}  # where a failing job leaves its trace
        self._started.append(Launcher([*under, *SHOAL, *words], stem, env, **options))
        return self._started[-1]

    def run(self, flags, source, **options):
        script = self.script(source, f"script{len(self._started)}.py")
        return self.shoal("run", *flags.split(), script, **options)

    def close(self):
        for launcher in self._started:
            launcher.process.kill()
            launcher.process.wait()
