"""Starts the programs of recovery_ranks.py, kills their ranks, and reads from their logs what that cost."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from shoal import _host

RANKS = 4

_PROGRAMS = "shoal._bench.recovery_ranks"
_WARM_STEPS = 3  # a new model's first steps are slow, and belong to the fault
_PACE_STEPS = 12
_LAST_STEPS = 10  # in which all ranks learn where to stop
_TIMEOUT_S = 300


class FaultCost(NamedTuple):
    seconds: float
    discarded_steps: int  # that were begun, and then begun again
    partial_steps: int  # that were kept, though some of their batch was left out


class _Step(NamedTuple):
    """A rank logs this as it begins a step."""

    at: float
    number: int
    pid: int
    share: float  # of its batch that the step before was made on


class Job(contextlib.AbstractContextManager["Job"]):
    """A launcher, and the steps that its ranks have logged."""

    def __init__(self, launcher: list[str], program: str, width: int) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = folder = Path(self._scratch.name)
        self._steps: list[_Step] = []
        self._recovered: _Step | None = None
        self._log = (folder / "steps").open("a+")
        self._half_line = ""  # a rank may be writing it
        with (folder / "output").open("w") as output:
            self._process = subprocess.Popen(
                [*launcher, "-m", _PROGRAMS, program, str(folder), str(width)],
                env=_variables(folder, threads=max(1, _host.cores() // RANKS)),
                stdout=output,
                stderr=output,
            )

    def __exit__(self, *_: object) -> None:
        with self._scratch, self._log, contextlib.suppress(subprocess.TimeoutExpired):
            self._process.terminate()
            self._process.wait(60)

    def kill_a_rank(self, chance: random.Random) -> FaultCost:
        since = self._recovered or self._await_full_world(set(), 0)
        # The jitter spreads the kills over the steps between two checkpoints, and over all moments of a step.
        self._await_step(since.number + _PACE_STEPS + chance.randrange(_PACE_STEPS))
        time.sleep(chance.uniform(0, 0.1))
        last, old = self._await_step(0), self._pids()
        pace_s = (last.at - since.at) / (last.number - since.number)
        os.kill(chance.choice(old), signal.SIGKILL)
        self._recovered = recovered = self._await_full_world(set(old), last.number)
        window = self._steps[self._steps.index(last) : self._steps.index(recovered)]
        shares = {step.number: step.share for step in [*window, recovered] if step.number > last.number}
        return FaultCost(
            recovered.at - last.at - pace_s * sum(shares.values()),
            _discarded([step for step in window if step.pid in old], [step for step in window if step.pid not in old]),
            sum(share < 1 for share in shares.values()),
        )

    def finish(self) -> list[list]:
        (draft := self._folder / "draft").write_text(str(self._await_step(0).number + _LAST_STEPS))
        draft.rename(self._folder / "last")
        if self._process.wait(_TIMEOUT_S):
            raise self._error("failed")
        return _results(self._folder)

    def _pids(self) -> list[int]:
        return list(dict.fromkeys(step.pid for step in reversed(self._steps)))[:RANKS]

    def _await_step(self, number: int) -> _Step:
        """The newest step, once it is at least this one."""
        self._await(lambda: self._steps and self._steps[-1].number >= number)
        return next(step for step in self._steps[-RANKS * 2 :] if step.number == self._steps[-1].number)

    def _await_full_world(self, old_pids: set[int], number: int) -> _Step:
        self._await(lambda: len(pids := self._pids()) == RANKS and not old_pids.issuperset(pids))
        rejoined = next(step for step in self._steps[::-1] if step.pid not in old_pids)
        return self._await_step(max(number, rejoined.number) + _WARM_STEPS)

    def _await(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _TIMEOUT_S
        while True:
            *lines, self._half_line = (self._half_line + self._log.read()).split("\n")
            self._steps += [_Step(*json.loads(line)) for line in lines]
            if condition():
                return
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise self._error("stopped training")
            time.sleep(0.02)

    def _error(self, what: str) -> RuntimeError:
        return RuntimeError(f"the job {what}:\n{(self._folder / 'output').read_text()[-4000:]}")


def run_alone(program: str, *numbers: int, threads: int) -> list[list]:
    """Runs a program with no launcher, and returns its results."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", _PROGRAMS, program, folder, *map(str, numbers)]
        done = subprocess.run(command, env=_variables(Path(folder), threads), capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{program} failed:\n{done.stderr[-4000:]}")
        return _results(Path(folder))


def _discarded(of_old: list[_Step], of_new: list[_Step]) -> int:
    """A survivor shows the steps that it begins twice. If there is none, new ranks start behind the old."""
    by_pid = [[step.number for step in of_old if step.pid == pid] for pid in {step.pid for step in of_old}]
    behind = max(step.number for step in of_old) - min(step.number for step in of_new) + 1
    if of_old[-1].at < of_new[0].at and len({step.pid for step in of_new}) == RANKS:
        return max(behind, 0)
    return max(len(numbers) - (numbers[-1] - numbers[0] + 1) for numbers in by_pid)


def _variables(folder: Path, threads: int) -> dict[str, str]:
    return {
        **os.environ,
        "OMP_NUM_THREADS": str(threads),
        "OMP_WAIT_POLICY": "passive",  # on a busy host, threads that spin for each other make a run crawl
        "GLOO_SOCKET_IFNAME": "lo",
        "TMPDIR": str(folder),
    }


def _results(folder: Path) -> list[list]:
    return [json.loads(line) for line in (folder / "results").read_text().splitlines()]
