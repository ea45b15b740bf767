"""Times single calls that all ranks make together, with the contenders taking turns."""

import functools
import mmap
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from shoal import _host

_TURN_S = 0.01
_FEWEST_ROUNDS = 3
_MOST_SHARE = 2.5  # a contender sits out while it has had more than this many times another's time
_STRIDE = 16  # counters: each rank's is 128 bytes from the next
_AWAKE_S, _LONGEST_PAUSE_S = 1e-4, 4e-3


class Contender(NamedTuple):
    call: Callable[[], object]
    rewrite: Callable[[], object]  # writes the input afresh
    is_bound: bool = False  # during its turns, each rank's calling thread has a CPU of its own
    turn_s: float = _TURN_S


class Meeting:
    """A barrier on counters in shared memory. It is no contender's, so it warms none's code and favours none's skew."""

    def __init__(self) -> None:
        rank, size = dist.get_rank(), dist.get_world_size()
        with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="shoal-bench-") as own:
            own.truncate(size * _STRIDE * 8)
            names = [own.name]
            dist.broadcast_object_list(names, 0)
            with open(names[0], "r+b") as shared:
                self._counters = memoryview(mmap.mmap(shared.fileno(), 0)).cast("q")
            dist.barrier()
        self._own = rank * _STRIDE
        self._others = [other * _STRIDE for other in range(size) if other != rank]
        self._count = 0

    def before_call(self, is_bound: bool) -> None:
        """Never sleeps, so that the ranks leave together. An unbound rank yields, or it could starve gloo's threads."""
        counters = self._counters
        count = counters[self._own] = self._count = self._count + 1
        for other in self._others:
            while counters[other] < count:
                if not is_bound:
                    os.sched_yield()

    def after_call(self, is_bound: bool) -> None:
        """Soon sleeps, to leave the cores and the memory bus to the ranks that are still being timed."""
        arrived = time.perf_counter()
        self._counters[self._own] = self._count = self._count + 1
        for other in self._others:
            while self._counters[other] < self._count:
                if (waited_s := time.perf_counter() - arrived) > _AWAKE_S:
                    time.sleep(min(waited_s, _LONGEST_PAUSE_S))
                elif not is_bound:
                    os.sched_yield()


def take_turns(contenders: Mapping[str, Contender], meeting: Meeting, budget_s: float) -> dict[str, float]:
    """Each contender's median call, in seconds. A call takes as long as it does on its slowest rank."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    counts = dict.fromkeys(contenders, 1)
    spent_s, rounds = dict.fromkeys(contenders, 0.0), 0
    while rounds < _FEWEST_ROUNDS or sum(spent_s.values()) < budget_s:
        for name in list(contenders)[:: -1 if rounds % 2 else 1]:  # so that none always follows the same one
            if rounds >= _FEWEST_ROUNDS and spent_s[name] > _MOST_SHARE * min(spent_s.values()):
                continue
            measured = torch.tensor(_turn(contenders[name], counts[name], meeting), dtype=torch.float64)
            dist.all_reduce(measured, dist.ReduceOp.MAX)  # so all ranks also agree on what follows
            calls, laps = measured.tolist()
            samples[name] += calls
            counts[name] = max(1, round(contenders[name].turn_s / statistics.median(laps)))
            spent_s[name] += sum(laps)
        rounds += 1
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def _turn(contender: Contender, count: int, meeting: Meeting) -> tuple[list[float], list[float]]:
    """The seconds of each call, and of each lap: the call with all that is untimed around it."""
    call, rewrite, is_bound, _ = contender
    clock, calls, laps, cpus = time.perf_counter, [], [], _host.cpus()
    if is_bound:
        os.sched_setaffinity(0, [sorted(cpus, key=_distinct_cores_first)[dist.get_rank() % len(cpus)]])
    for _ in range(count):
        began = clock()
        rewrite()
        meeting.before_call(is_bound)
        start = clock()
        call()
        end = clock()
        meeting.after_call(is_bound)
        calls.append(end - start)
        laps.append(clock() - began)
    os.sched_setaffinity(0, cpus)
    return calls, laps


@functools.cache
def _distinct_cores_first(cpu: int) -> tuple[bool, int]:
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return siblings.exists() and not re.match(rf"{cpu}\b", siblings.read_text()), cpu
