"""Injects one fault into a real job, and judges what each rank made of it.

Tests and the chaos run share this. A new kind of fault is an entry in FAULTS.
"""

import ctypes
import faulthandler
import itertools
import resource
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

import shoal
from tests.faults.trials import Trial, hold_the_gil, mark, marked
from tests.faults.workloads import WORKLOADS, WrongResult

PEER_TIMEOUT_S = 4
GROUP_TIMEOUT_S = 4
_STEPS_AFTER = 8
_HANG_S = 45


@dataclass(frozen=True)
class Scenario:
    fault: str
    workload: str = "blocking"
    links: str = "shared"
    size: int = 4
    victim: int = 2
    step: int = 2
    delay_s: float = 0.005  # from the start of that step to a fault from outside


@dataclass(frozen=True)
class Fault:
    error: type | None  # what the other ranks must raise; None if the job must go on
    inside: Callable | None = None  # (scenario, rank), called by the victim before its step
    outside: Callable | None = None  # (scenario, trial), called while the job runs
    by_all: bool = False  # every rank calls `inside`, and the victim must raise too
    needs_hosts: bool = False
    afterwards: Callable | None = None  # (scenario, rank), called by each rank that got the error


@dataclass
class Verdict:
    hangs: list = field(default_factory=list)
    wrong_results: list = field(default_factory=list)
    wrong_culprits: list = field(default_factory=list)
    false_alarms: list = field(default_factory=list)
    seconds: float | None = None  # from the fault to the last rank's error
    messages: list = field(default_factory=list)
    warnings: list = field(default_factory=list)

    @property
    def problems(self):
        return [*self.hangs, *self.wrong_results, *self.wrong_culprits, *self.false_alarms]


def _crash(scenario, rank):
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def _raise(scenario, rank):
    raise ValueError("a bad batch")


def _signal(number):
    return lambda scenario, trial: trial.signal(scenario.victim, number)


def _pause(ranks_of, seconds):
    def pause(scenario, trial):
        for number in (signal.SIGSTOP, signal.SIGCONT):
            for rank in ranks_of(scenario):
                trial.signal(rank, number)
            time.sleep(seconds * (number == signal.SIGSTOP))

    return pause


def _unplug(scenario, trial):
    trial.network.unplug(trial.host_of[scenario.victim])


def _replug(scenario, trial):
    _unplug(scenario, trial)
    time.sleep(PEER_TIMEOUT_S / 3)
    trial.network.plug(trial.host_of[scenario.victim])


def _disagree(usual, odd):
    def call(scenario, rank):
        (odd if rank == scenario.victim else usual)(torch.ones(64))
        raise WrongResult("a call that does not match returned")

    return Fault(shoal.Mismatch, call, by_all=True)


def _wait_for_a_neighbour(scenario, rank):
    if rank == scenario.victim:
        dist.recv(torch.empty(1), (rank + 1) % scenario.size, tag=7)


def _stay_away(scenario, rank):
    time.sleep(2 * _HANG_S)


def _regroup(scenario, rank):
    shoal.regroup()
    survivors = [other for other in range(scenario.size) if other != scenario.victim]
    if (dist.get_rank(), dist.get_world_size()) != (survivors.index(rank), len(survivors)):
        raise WrongResult(f"rank {rank} became {dist.get_rank()} of {dist.get_world_size()}")
    run = WORKLOADS[scenario.workload](dist.get_rank(), len(survivors), [])
    for step in range(3):
        run(step)


FAULTS = {
    "kill": Fault(shoal.PeerLost, outside=_signal(signal.SIGKILL)),
    "regroup": Fault(shoal.PeerLost, outside=_signal(signal.SIGKILL), afterwards=_regroup),
    "crash": Fault(shoal.PeerLost, _crash),
    "raise": Fault(shoal.PeerLost, _raise),
    "exit": Fault(shoal.PeerLost, lambda *_: sys.exit()),
    "interrupt": Fault(shoal.PeerLost, outside=_signal(signal.SIGINT)),
    "freeze": Fault(shoal.PeerLost, outside=_signal(signal.SIGSTOP)),
    "unplug": Fault(shoal.PeerLost, outside=_unplug, needs_hosts=True),
    "collective": _disagree(dist.all_reduce, lambda x: dist.broadcast(x, 0)),
    "dtype": _disagree(dist.all_reduce, lambda x: dist.all_reduce(x.int())),
    "size": _disagree(dist.all_reduce, lambda x: dist.all_reduce(x.repeat(9000))),
    "operator": _disagree(dist.all_reduce, lambda x: dist.all_reduce(x, dist.ReduceOp.MAX, async_op=True).wait()),
    "root": _disagree(lambda x: dist.broadcast(x, 0), lambda x: dist.broadcast(x, 1)),
    "deadlock": Fault(shoal.Deadlock, _wait_for_a_neighbour, by_all=True),
    "absence": Fault(shoal.Timeout, _stay_away),
    "pause": Fault(None, outside=_pause(lambda scenario: [scenario.victim], PEER_TIMEOUT_S / 3)),
    "replug": Fault(None, outside=_replug, needs_hosts=True),
    "suspend": Fault(None, outside=_pause(lambda scenario: range(scenario.size), PEER_TIMEOUT_S + 1)),
    "gil": Fault(None, lambda *_: hold_the_gil(PEER_TIMEOUT_S + 1)),
    "late": Fault(None, lambda *_: time.sleep(PEER_TIMEOUT_S + 3)),
}


def play(scenario):
    fault, verdict = FAULTS[scenario.fault], Verdict()
    env = {"SHOAL_PEER_TIMEOUT": str(PEER_TIMEOUT_S)}
    with Trial(lambda rank: _work(scenario, rank), scenario.links, scenario.size, env=env) as trial:
        victims = [scenario.victim]
        if scenario.fault == "unplug":
            victims = [rank for rank, host in enumerate(trial.host_of) if host == trial.host_of[scenario.victim]]
        judged = [rank for rank in range(scenario.size) if fault.by_all or not fault.error or rank not in victims]
        try:
            began = trial.marked("fault")
            if fault.outside:
                time.sleep(scenario.delay_s)
                began = time.monotonic()
                fault.outside(scenario, trial)
                trial.mark("injected")
            outcomes = trial.outcomes(judged, _HANG_S)
            codes = trial.exit_codes(judged)
        except AssertionError as error:
            verdict.hangs.append(str(error))
            return verdict
        for rank, outcome, code in zip(judged, outcomes, codes, strict=True):
            _judge(scenario, victims, rank, outcome, code, verdict)
        if fault.error and not verdict.problems:
            times = [trial.marked(f"error-{rank}") for rank in judged]
            verdict.seconds = max(times) - began
            if min(times) < began:
                verdict.false_alarms.append("an error came before the fault")
        verdict.warnings = trial.warnings()
    return verdict


def _judge(scenario, victims, rank, outcome, code, verdict):
    expected, error = FAULTS[scenario.fault].error, outcome.error
    account = f"rank {rank}, exit code {code}: {outcome.traceback or outcome}"
    if isinstance(error, WrongResult) or code != (1 if error else 0) or (expected and not error):
        verdict.wrong_results.append(account)
    elif error and not expected:
        verdict.false_alarms.append(account)
    elif error:
        verdict.messages.append(str(error))
        # A rank that shares no group with the victim hears of it when its neighbour leaves.
        kinds = (expected, shoal.PeerLost) if scenario.workload == "subgroups" else expected
        if not isinstance(error, kinds) or not _blames_rightly(scenario, victims, error.ranks):
            verdict.wrong_culprits.append(account)


def _blames_rightly(scenario, victims, ranks):
    if scenario.fault != "deadlock":
        return bool(ranks) and set(ranks) <= set(victims)
    cycle = {scenario.victim, (scenario.victim + 1) % scenario.size}
    # In a ring, the neighbour may wait for the victim by way of all the others.
    return cycle <= set(ranks) if scenario.workload in ("subgroups", "ring") else cycle == set(ranks)


def _work(scenario, rank):
    fault, groups = FAULTS[scenario.fault], [dist.group.WORLD]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    run = WORKLOADS[scenario.workload](rank, scenario.size, groups)
    run(0)
    mark(f"ready-{rank}")
    for other in range(scenario.size):
        marked(f"ready-{other}")
    if fault.error is shoal.Timeout:
        for group in groups:
            group.set_timeout(timedelta(seconds=GROUP_TIMEOUT_S))
    try:
        for step in itertools.count(1):
            if step == scenario.step and rank == scenario.victim:
                mark("fault")
            if step == scenario.step and fault.inside and (fault.by_all or rank == scenario.victim):
                fault.inside(scenario, rank)
            if not fault.error and step == scenario.step + _STEPS_AFTER:
                if fault.outside:
                    marked("injected")
                return run(step)
            run(step)
    except SystemExit:
        return None
    except shoal.Error:
        mark(f"error-{rank}")
        if fault.afterwards:
            try:
                fault.afterwards(scenario, rank)
            except shoal.Error as error:
                raise WrongResult("the survivors could not go on") from error
        raise
