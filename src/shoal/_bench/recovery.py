"""What surviving a killed rank costs: `shoal.elastic` beside torchrun's restart and torchft.

The time lost to a fault runs from the kill until all ranks train again and are past the step at which it
struck, less what the steps gained meanwhile would have taken. So it holds the stall, the steps done twice,
the slower steps of a smaller world, and the replacement's start and join. Saving checkpoints is not counted.
"""

import importlib.util
import random
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from shoal import _host
from shoal._bench import Options, Row, hosts, recovery_copies
from shoal._bench.recovery_job import RANKS, FaultCost, Job, run_alone

_LOSS_TOLERANCE = 0.05
_SHOAL = ["-m", "shoal", "run", f"-n={RANKS}", f"--min-ranks={RANKS - 1}"]
_TORCHRUN = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={RANKS}", "--max-restarts=1000"]


@dataclass(frozen=True)
class Trial:
    kills: int = 6
    peer_kills: int = 2
    width: int = 192  # of the model
    seed: int = 0


class _Outcome(NamedTuple):
    costs: list[FaultCost]
    steps: int
    loss: float

    @property
    def seconds(self) -> float:
        return statistics.mean(cost.seconds for cost in self.costs)

    def __str__(self) -> str:
        seconds, discarded, partial = zip(*self.costs, strict=True)
        return (
            f"mean of {len(seconds)} kills (worst {max(seconds):.2f} s), each with {statistics.mean(discarded):.1f} "
            f"steps thrown away and {statistics.mean(partial):.1f} made on part of the batch"
        )


def run(options: Options) -> Iterator[Row]:
    if options.only in (case := "regroup 8 ranks"):
        yield _time_regroups(case, 8, 1 if options.quick else 8)
    yield from recovery_copies.run(options)
    trial = Trial(2, 1, 32) if options.quick else Trial()
    for kind, measure in (("FSDP2", beside_torchrun), ("DDP", beside_torchft)):
        if options.only in _case(kind):
            yield measure(trial)


def beside_torchrun(trial: Trial) -> Row:
    ours, note = _checked("elastic_fsdp", trial)
    theirs = _with_kills([sys.executable, *_TORCHRUN], "with_restarts", trial, trial.peer_kills)
    return Row(_case("FSDP2"), ours.seconds, {"torchrun": theirs.seconds}, f"{note}; torchrun, gloo and DCP: {theirs}")


def beside_torchft(trial: Trial) -> Row:
    """torchft's servers listen on every address, so it runs in a namespace that leads nowhere."""
    ours, note = _checked("elastic_ddp", trial)
    if not importlib.util.find_spec("torchft"):
        return Row(_case("DDP"), ours.seconds, {}, f"{note}; to compare, install torchft")
    try:
        with hosts.Network(1) as network:
            theirs = _with_kills(network.command(0, sys.executable), "with_torchft", trial, trial.peer_kills)
    except hosts.NoNamespaces as error:
        return Row(_case("DDP"), ours.seconds, {}, f"{note}; torchft was left out: {error}")
    return Row(_case("DDP"), ours.seconds, {"torchft": theirs.seconds}, f"{note}; torchft: {theirs}")


def _case(kind: str) -> str:
    return f"time lost per fault, {kind}"


def _checked(program: str, trial: Trial) -> tuple[_Outcome, str]:
    """Raises RuntimeError unless the ranks end with the loss of an undisturbed run."""
    ours = _with_kills([sys.executable, *_SHOAL], program, trial, trial.kills)
    [(_, expected, _)] = run_alone("undisturbed", trial.width, ours.steps, threads=_host.cores())
    losses = f"after {ours.steps} steps the loss is {ours.loss:.4f} (undisturbed: {expected:.4f})"
    if not abs(ours.loss - expected) <= _LOSS_TOLERANCE * expected:
        raise RuntimeError(losses)
    return ours, f"{ours}; {RANKS} ranks end with the same weights, and {losses}"


def _with_kills(launcher: list[str], program: str, trial: Trial, kills: int) -> _Outcome:
    chance = random.Random(trial.seed)
    with Job(launcher, program, trial.width) as job:
        costs = [job.kill_a_rank(chance) for _ in range(kills)]
        results = job.finish()
    if len(results) != RANKS or any(result != results[0] for result in results):
        raise RuntimeError(f"the ranks of {program} did not end with the same weights: {results}")
    return _Outcome(costs, *results[0][:2])


def _time_regroups(case: str, size: int, faults: int) -> Row:
    records = run_alone("time_regroups", size, faults, threads=1)
    if [record[3] for record in records] != [size - 1] * (size - 1) * faults:
        raise RuntimeError(f"not all survivors regrouped: {records}")
    jobs = [[record for record in records if record[0] == job] for job in range(faults)]
    seconds = [max(record[2] for record in job) - min(record[1] for record in job) for job in jobs]
    note = f"from the first PeerLost until all have done a collective; worst of {faults}: {max(seconds):.3f} s"
    return Row(case, statistics.median(seconds), {}, note=note)
