"""Jobs for tests of faults. Any number may run at once, from different threads."""

import contextlib
import ctypes
import gc
import logging
import os
import tempfile
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.support.hosts import network
from tests.support.programs import SHOAL
from tests.support.ranks import Job, wait_until

HOSTS = 3
LARGE = 20  # ranks: too many for all to be linked from the start
_processes = threading.Lock()  # multiprocessing loses exit codes when two threads poll at once


def waits(seconds):
    """Marks a test that mostly waits, for about so long. It runs beside others, and cannot take fixtures."""

    def mark(test):
        test.waits_s = seconds
        return pytest.mark.timeout(600)(test)  # its turn may come after all the others

    return mark


class Trial(Job):
    """Runs `function(rank)` with a temporary folder and a log of its own.

    `links` is "shared", "tcp" (over loopback), "hosts" (ranks dealt out in blocks over three namespaces) or
    "apart" (shared memory, in a namespace that no other job is in).
    """

    def __init__(self, function, links="shared", size=4, *, timeout_s=90, env=None, init=True, backend="shoal"):
        self.size = size
        self._stack = contextlib.ExitStack()
        self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="shoal-test-")))
        (self.folder / "log").touch()
        count = {"hosts": HOSTS, "apart": 1}.get(links)
        self.network = count and self._stack.enter_context(network(count))
        self.host_of = [rank * (count or 1) // size for rank in range(size)]
        common = {"TMPDIR": str(self.folder), "SHOAL_TRANSPORT": "tcp" if links == "tcp" else "auto"}
        common |= {"SHOAL_SECRET": "trial"} if links == "hosts" else {}

        def main(rank):
            gc.freeze()  # a collection would copy every page that the fork server's torch lies in
            tempfile.tempdir = None
            logging.getLogger("shoal").addHandler(logging.FileHandler(_shared("log")))
            if init:
                join(rank, size, timeout_s, backend)
            return function(rank)

        with _processes:
            super().__init__(
                size,
                main,
                env=lambda rank: common | (env(rank) if callable(env) else env or {}),
                hosts=count and [self.network.names[host] for host in self.host_of],
            )

    def __exit__(self, *details):
        with self._stack, _processes:
            super().__exit__(*details)

    def mark(self, name):
        mark(name, self.folder)

    def marked(self, name):
        return marked(name, self.folder)

    def warnings(self, containing=""):
        entries = ("\n" + (self.folder / "log").read_text()).split("\nshoal: ")[1:]
        return [entry for entry in entries if containing in entry]

    def exit_codes(self, ranks, timeout=30):
        def codes():
            with _processes:
                found = [self.processes[rank].exitcode for rank in ranks]
            return None not in found and found

        return wait_until(codes, timeout)

    def results(self, ranks=None, timeout=90):
        ranks = range(self.size) if ranks is None else ranks
        outcomes = self.outcomes(ranks, timeout)
        assert all(o.returned for o in outcomes), "\n".join(o.traceback for o in outcomes)
        assert set(self.exit_codes(ranks)) == {0}
        return [outcome.value for outcome in outcomes]

    def errors(self, kind, culprits, ranks=None):
        """The messages of these ranks, which must raise this error with these culprits, and exit."""
        ranks = range(self.size) if ranks is None else ranks
        outcomes = self.outcomes(ranks)
        for rank, outcome in zip(ranks, outcomes, strict=True):
            assert isinstance(outcome.error, kind), f"rank {rank}: {outcome.traceback or outcome}"
            assert outcome.error.ranks == culprits, f"rank {rank}: {outcome.traceback}"
        assert set(self.exit_codes(ranks)) == {1}
        return [str(outcome.error) for outcome in outcomes]


def join(rank, size, timeout_s=90, backend="shoal"):
    url, timeout = f"file://{_shared('store')}", timedelta(seconds=timeout_s)
    dist.init_process_group(backend, init_method=url, rank=rank, world_size=size, timeout=timeout)


def mark(name, folder=None):
    """Notes the time, for the test and all its ranks to see."""
    draft = _shared(f"{name}.{os.getpid()}", folder)
    with open(draft, "wb", buffering=0) as file:  # a rank that is short of memory has no room for a buffer
        file.write(repr(time.monotonic()).encode())
    draft.rename(_shared(name, folder))


def marked(name, folder=None):
    """Waits for a mark, and returns its time."""
    path = _shared(name, folder)
    wait_until(path.exists, 90)
    with open(path, "rb", buffering=0) as file:
        return float(file.read())


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def line_of(function, text):
    """The `:number` of a function's first line with this text. Pickling may lose the file's name."""
    code = function.__code__
    lines = Path(code.co_filename).read_text().splitlines()
    number = next(n for n in range(code.co_firstlineno, len(lines) + 1) if text in lines[n - 1])
    return f":{number}"


def shoal_command(*words):
    return [*SHOAL, *map(str, words)]


def _shared(name, folder=None):
    return Path(folder or os.environ["TMPDIR"], name)
