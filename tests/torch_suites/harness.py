"""Runs a test suite that ships inside torch, from the installed package.

A server process loads the suite once, and forks each test's ranks, so a test starts in milliseconds and
whatever the suite patches stays out of pytest's process. A test module needs two lines:

    suite = Suite(load, EXCLUSIONS)
    test_torchs_test_passes, test_excluded_test_still_fails, test_each_exclusion_names_a_test = suite.tests()

`load()` runs in the server, and returns torch's `MultiProcessTestCase` classes. It must be importable from a
module that does not make a `Suite` itself. `EXCLUSIONS` maps each reason to the shell patterns of its tests.
"""

import atexit
import fnmatch
import multiprocessing
import os
import sys
import tempfile
import traceback
import unittest

import pytest

import tests.support.ranks  # noqa: F401 (it has the fork server import torch)


class Suite:
    def __init__(self, load, exclusions, *, timeout=60):
        context = multiprocessing.get_context("forkserver")
        self._pipe, theirs = context.Pipe()
        context.Process(target=_serve, args=(theirs, load, timeout, dict(os.environ))).start()
        theirs.close()
        atexit.register(self._pipe.close)  # which ends the server
        self._asked = 0
        self.exclusions = exclusions
        self.names = self._pipe.recv()
        if isinstance(self.names, str):
            raise RuntimeError(f"the suite did not load:\n{self.names}")

    def reason_to_exclude(self, name):
        for reason, patterns in self.exclusions.items():
            if any(_matches(name, pattern) for pattern in patterns):
                return reason
        return None

    def run(self, name):
        """(outcome, text), where the outcome is "passed", "skipped" or "failed"."""
        self._asked += 1
        self._pipe.send((self._asked, name))
        while (answer := self._pipe.recv())[0] != self._asked:  # that of a test which pytest gave up on
            pass
        return answer[1:]

    def tests(self):
        """The three pytest tests of a suite. A test that torch skips counts as failed until it is listed."""
        excluded = [name for name in self.names if self.reason_to_exclude(name)]

        @pytest.mark.parametrize("name", [name for name in self.names if name not in excluded])
        def passes(name):
            outcome, text = self.run(name)
            if outcome != "passed":
                pytest.fail(f"{outcome}\n{text}", pytrace=False)

        @pytest.mark.long
        @pytest.mark.parametrize("name", excluded)
        def still_fails(name):
            assert self.run(name)[0] != "passed", "it passes now, so it needs no exclusion"

        def each_names_a_test():
            patterns = [pattern for patterns in self.exclusions.values() for pattern in patterns]
            assert [p for p in patterns if not any(_matches(name, p) for name in self.names)] == []

        return passes, still_fails, each_names_a_test


def _matches(name, pattern):
    """A name is "Class.test", and a pattern may leave the class out."""
    return fnmatch.fnmatchcase(name if "." in pattern else name.partition(".")[2], pattern)


def _serve(pipe, load, timeout, variables):
    os.environ.clear()
    os.environ.update(variables)
    try:
        cases = {case.__name__: case for case in load()}
        _fork_ranks(timeout)
    except BaseException:
        pipe.send(traceback.format_exc())
        return
    os.register_at_fork(after_in_child=pipe.close)
    names = unittest.TestLoader().getTestCaseNames
    pipe.send([f"{title}.{test}" for title, case in cases.items() for test in names(case)])
    while True:
        try:
            number, name = pipe.recv()
        except EOFError:
            return
        title, _, test = name.partition(".")
        pipe.send((number, *_run(cases[title](test))))


def _fork_ranks(timeout):
    from torch.testing._internal import common_distributed

    def start(case):
        case._start_processes(multiprocessing.get_context("fork").Process)

    common_distributed.MultiProcessTestCase._spawn_processes = start
    common_distributed.TIMEOUT_DEFAULT = timeout


def _run(case):
    result = unittest.TestResult()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        for descriptor in 1, 2:
            os.dup2(output.fileno(), descriptor)
        unittest.TestCase.run(case, result)
        for child in multiprocessing.active_children():
            child.kill()
            child.join()
        sys.stdout.flush()
        output.seek(0)
        printed = output.read()[-20_000:]
    if problems := result.errors + result.failures:
        return "failed", f"{problems[0][1]}\nIts ranks printed:\n{printed}"
    return ("skipped", result.skipped[0][1]) if result.skipped else ("passed", "")
