"""What a killed rank costs a training job: regroup and a replacement, beside torchrun's restart.

The time lost to a fault runs from the kill until all ranks train again and are past the step at which it
struck, less what the steps gained meanwhile would have taken. So it holds the stall, the steps done twice,
the slower steps of a smaller world, and the replacement's start and join. Saving checkpoints is not counted.
"""

import contextlib
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shoal import _host
from shoal._bench import Options, Row

RANKS = 4

_PROGRAMS = "shoal._bench.recovery_ranks"
_WARM_STEPS = 3  # a new DDP's first steps are slow, and belong to the fault
_PACE_STEPS = 20
_TIMEOUT_S = 300
_LOSS_TOLERANCE = 0.05


@dataclass(frozen=True)
class Trial:
    kills: int = 30
    torchrun_kills: int = 3
    interval_s: float = 10  # or longer, while the job has not recovered
    width: int = 192  # of the model
    seed: int = 0


class _LoggedStep(NamedTuple):
    at: float
    number: int
    pid: int


def run(options: Options) -> Iterator[Row]:
    if options.only in (case := "regroup 8 ranks"):
        yield _time_regroups(case, 8, 1 if options.quick else 8)
    if options.only in "time lost per fault":
        yield prove(Trial(2, 1, 0, 32) if options.quick else Trial())


def prove(trial: Trial) -> Row:
    """Raises RuntimeError unless the ranks end with the same weights, and the loss of an undisturbed run."""
    launcher = ["shoal", "run", f"-n={RANKS}", f"--min-ranks={RANKS - 1}"]
    ours, steps, loss = _run_with_kills(launcher, "with_regroup", trial, trial.kills)
    [(_, expected, _)] = _run_alone("undisturbed", trial.width, steps, threads=_host.cores())
    if not abs(loss - expected) <= _LOSS_TOLERANCE * expected:
        raise RuntimeError(f"after {steps} steps the loss is {loss:.4f}, but {expected:.4f} without faults")
    note = (
        f"mean of {trial.kills} kills (worst {max(ours):.2f} s); {RANKS} ranks end with the same weights, "
        f"and after {steps} steps the loss is {loss:.4f} (undisturbed: {expected:.4f})"
    )
    peers = {}
    if trial.torchrun_kills:
        launcher = ["torch.distributed.run", "--standalone", f"--nproc-per-node={RANKS}", "--max-restarts=1000"]
        theirs, _, _ = _run_with_kills(launcher, "with_restarts", trial, trial.torchrun_kills)
        note += f"; torchrun, gloo and DCP: mean of {trial.torchrun_kills} kills"
        peers["torchrun"] = statistics.mean(theirs)
    return Row("time lost per fault", statistics.mean(ours), peers, note)


def _time_regroups(case: str, size: int, faults: int) -> Row:
    records = _run_alone("time_regroups", size, faults, threads=1)
    if [record[3] for record in records] != [size - 1] * (size - 1) * faults:
        raise RuntimeError(f"not all survivors regrouped: {records}")
    jobs = [[record for record in records if record[0] == job] for job in range(faults)]
    seconds = [max(record[2] for record in job) - min(record[1] for record in job) for job in jobs]
    note = f"from the first PeerLost until all have done a collective; worst of {faults}: {max(seconds):.3f} s"
    return Row(case, statistics.median(seconds), {}, note=note)


def _run_with_kills(launcher: list[str], program: str, trial: Trial, kills: int) -> tuple[list[float], int, float]:
    """Kills random ranks of a job. Returns the time lost to each kill, and the last step and loss."""
    chance, lost = random.Random(trial.seed), []
    with _Job(launcher, program, trial.width) as job:
        recovered = job.await_step(_WARM_STEPS)
        killed_at = recovered.at
        for _ in range(kills):
            job.await_step(recovered.number + _PACE_STEPS)
            # The jitter spreads the kills over all moments of a step.
            time.sleep(max(0, killed_at + trial.interval_s - time.monotonic()) + chance.uniform(0, 0.1))
            last = job.await_step(0)
            pace_s = (last.at - recovered.at) / (last.number - recovered.number)
            os.kill(victim := chance.choice(job.pids()), signal.SIGKILL)
            killed_at = time.monotonic()
            recovered = job.await_recovery(victim, last.number)
            lost.append(recovered.at - last.at - pace_s * (recovered.number - last.number))
        results = job.finish()
    if len(results) != RANKS or any(result != results[0] for result in results):
        raise RuntimeError(f"the ranks of {launcher[0]} did not end with the same weights: {results}")
    return lost, results[0][0], results[0][1]


class _Job(contextlib.AbstractContextManager["_Job"]):
    """A launcher, and the steps that its ranks have logged."""

    def __init__(self, launcher: list[str], program: str, width: int) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = folder = Path(self._scratch.name)
        self._steps: list[_LoggedStep] = []
        self._log = (folder / "steps").open("a+")
        self._half_line = ""  # a rank may be writing it
        with (folder / "output").open("w") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", *launcher, "-m", _PROGRAMS, program, str(folder), str(width)],
                env=_variables(folder, threads=max(1, _host.cores() // RANKS)),
                stdout=output,
                stderr=output,
            )

    def __exit__(self, *_: object) -> None:
        with self._scratch, self._log, contextlib.suppress(subprocess.TimeoutExpired):
            self._process.terminate()
            self._process.wait(60)

    def pids(self) -> list[int]:
        return list(dict.fromkeys(step.pid for step in reversed(self._steps)))[:RANKS]

    def await_step(self, number: int) -> _LoggedStep:
        """The newest step, once it is at least this one."""
        self._await(lambda: self._steps and self._steps[-1].number >= number)
        return next(step for step in self._steps[-RANKS * 2 :] if step.number == self._steps[-1].number)

    def await_recovery(self, victim: int, number: int) -> _LoggedStep:
        old = {victim, *self.pids()}
        self._await(lambda: not old.issuperset(self.pids()))
        rejoined = next(step for step in self._steps[::-1] if step.pid not in old)
        return self.await_step(max(number, rejoined.number) + _WARM_STEPS)

    def finish(self) -> list[list]:
        (self._folder / "stop").touch()
        if self._process.wait(_TIMEOUT_S):
            raise self._error("failed")
        return _results(self._folder)

    def _await(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _TIMEOUT_S
        while True:
            *lines, self._half_line = (self._half_line + self._log.read()).split("\n")
            self._steps += [_LoggedStep(*json.loads(line)) for line in lines]
            if condition():
                return
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise self._error("stopped training")
            time.sleep(0.02)

    def _error(self, what: str) -> RuntimeError:
        return RuntimeError(f"the job {what}:\n{(self._folder / 'output').read_text()[-4000:]}")


def _run_alone(program: str, *numbers: int, threads: int) -> list[list]:
    """Runs a program with no launcher, and returns its results."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", _PROGRAMS, program, folder, *map(str, numbers)]
        done = subprocess.run(command, env=_variables(Path(folder), threads), capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{program} failed:\n{done.stderr[-4000:]}")
        return _results(Path(folder))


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
