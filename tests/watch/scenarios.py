"""Injects one fault into a watched gloo job, and judges what the user reads. Tests and the chaos run share this."""

import contextlib
import itertools
import re
import signal
import time

import torch
import torch.distributed as dist

from tests.faults import scenarios as own
from tests.faults.scenarios import Verdict
from tests.faults.trials import mark, marked
from tests.faults.workloads import WORKLOADS, WrongResult
from tests.support.ranks import wait_until
from tests.watch.jobs import GLOO, Watched

_STEPS_AFTER = 8
_PATIENCE_S = 50
_AFTERMATH_S = 1.5

# Words in the first line of each fault's message. Operators are not compared, so that fault is left out.
EXPECTED = {
    **dict.fromkeys(("kill", "crash", "raise", "exit", "interrupt"), "PeerLost"),
    **dict.fromkeys(("freeze", "unplug"), "no heartbeat"),
    **dict.fromkeys(("collective", "dtype", "size", "root"), "Mismatch"),
    "deadlock": "Deadlock",
    "absence": "has waited 30 s",
    **dict.fromkeys(("pause", "replug", "suspend", "gil", "late")),
}
# There the neighbour may wait for the victim by way of other ranks: gloo lets some of them through DDP's broadcasts.
_WIDER_CYCLES = ("subgroups", "ring", "ddp")
_FATAL = ("PeerLost", "Mismatch", "Deadlock")
FAULTS = {name: own.FAULTS[name] for name in EXPECTED}


def play(scenario):
    """Odd steps run under `stop`, and even ones under `warn`."""
    fault, words, verdict = FAULTS[scenario.fault], EXPECTED[scenario.fault], Verdict()
    mode, on = ("warn", "stop")[scenario.step % 2], GLOO._replace(size=scenario.size)
    env = {"SHOAL_TRANSPORT": "tcp"} if scenario.links == "tcp" else {}
    with Watched(on, lambda rank: _work(scenario, rank), mode, links=scenario.links, env=env) as job:
        try:
            began = job.marked("fault")
            early = job.said() if not fault.inside else []
            if fault.outside:
                time.sleep(scenario.delay_s)
                began = time.monotonic()
                fault.outside(scenario, job)
                job.mark("injected")
            if words:
                wait_until(job.said, _PATIENCE_S)
                verdict.seconds = time.monotonic() - began
                time.sleep(_AFTERMATH_S)
            if not words or (mode == "stop" and words in _FATAL):
                codes = set(job.exit_codes(range(scenario.size), _PATIENCE_S))
                if codes != {0} if not words else codes == {0}:
                    verdict.wrong_results.append(f"exit codes {codes}: {job.outcomes()}")
            elif words not in _FATAL and any(process.exitcode is not None for process in job.processes):
                verdict.wrong_results.append("a job was ended that was not proved stuck")
        except AssertionError as error:
            verdict.hangs.append(f"{error}\n{job.said()}")
            return verdict
        verdict.messages = job.said()
        verdict.false_alarms += early if words else verdict.messages
        if words:
            _judge(scenario, job, verdict)
    return verdict


def _judge(scenario, job, verdict):
    words, victims = EXPECTED[scenario.fault], {scenario.victim}
    if scenario.fault == "unplug":  # the host that is cut off names the others
        victims = {rank for rank, host in enumerate(job.host_of) if host == job.host_of[scenario.victim]}
    named = [_culprits(text) for text in verdict.messages]
    if scenario.fault == "deadlock":
        cycle = {scenario.victim, (scenario.victim + 1) % scenario.size}
        right = [cycle <= ranks if scenario.workload in _WIDER_CYCLES else cycle == ranks for ranks in named]
    elif scenario.fault == "unplug":
        right = [bool(ranks) and (ranks <= victims or not ranks & victims) for ranks in named]
        right.append(any(ranks <= victims for ranks in named))
    else:
        right = [ranks == victims for ranks in named]
    if not all(right):
        verdict.wrong_culprits.append("\n".join(verdict.messages))
    most = max(job.host_of) + 1 if scenario.fault != "unplug" else scenario.size
    if len(named) > most or not all(words in text.partition("\n")[0] for text in verdict.messages):
        verdict.false_alarms.append("\n".join(verdict.messages))


def _culprits(text):
    head = text.partition("\n")[0]
    if head.startswith("Mismatch"):  # the odd side's stack comes first
        head = next(iter(re.findall(r"^  ranks? .* at:$", text, re.MULTILINE)), "")
    head = head.rpartition(" s for ")[2] if "has waited" in head else head
    lists = re.findall(r"ranks? (\d[\d, -]*)", head)[: None if "heartbeat" in head else 1]
    spans = [span.strip().split("-") for each in lists for span in each.split(",") if span.strip()]
    return {rank for span in spans for rank in range(int(span[0]), int(span[-1]) + 1)}


def _work(scenario, rank):
    fault, is_harmless = FAULTS[scenario.fault], not EXPECTED[scenario.fault]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    run = WORKLOADS[scenario.workload](rank, scenario.size, [])
    run(0)
    dist.all_reduce(torch.ones(1))
    with contextlib.suppress(SystemExit):
        for step in itertools.count(1):
            if step == scenario.step and rank == scenario.victim:
                mark("fault")
            if step == scenario.step and fault.inside and (fault.by_all or rank == scenario.victim):
                with contextlib.suppress(WrongResult):  # gloo has let a mismatch pass
                    fault.inside(scenario, rank)
            if is_harmless and step == scenario.step + _STEPS_AFTER:
                if fault.outside:
                    marked("injected")
                return run(step)
            run(step)
