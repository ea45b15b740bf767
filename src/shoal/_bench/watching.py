"""What watching costs a job on gloo: for each call, for a training step, in memory, and in traffic.

gloo's times vary by far more than that cost. So besides the times, this measures the CPU time that watching takes.
"""

import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from shoal._bench import Options, Row, workloads
from shoal._bench.ranks import default_group, largest, run_processes, run_ranks
from shoal._errors import Error

_WATCHED = {"SHOAL_WATCH": "warn"}
_RECORDER_ENTRIES = 2000
_HOOKED_CALLS_KEPT = 32768
_MEMORY_RANKS = 4
_CALLS_A_SECOND = 100  # on each group of the simulated job
_FRAME_BYTES = 64
_DIGEST_BYTES_A_CALL = 16
_HEARTBEATS_A_SECOND = 5


def run(options: Options) -> Iterator[Row]:
    if options.only in (case := "all_reduce 4 B on 1 rank"):
        watched, plain, added = run_ranks(1, _time_calls, options.quick, backend="gloo", env=_WATCHED)[0]
        yield Row(case, watched, {"unwatched": plain}, f"the hooks add {added * 1e6:.2f} µs of CPU time to a call")
    for name, workload in (("DDP", workloads.ddp), ("FSDP2", workloads.fsdp)):
        if options.only in (case := f"{name} step on 2 ranks"):
            watched, plain, share = run_ranks(2, _time_steps, workload, options.quick, backend="gloo", env=_WATCHED)[0]
            yield Row(case, watched, {"unwatched": plain}, f"shoal's threads take {share:.2%} of a core meanwhile")
    if options.only in (case := f"memory on {_MEMORY_RANKS} ranks"):
        on, off = (max(run_processes(_MEMORY_RANKS, _peak_mib, mode, options.quick)) for mode in ("warn", "off"))
        yield Row(case, 0, {}, f"watching adds {on - off:.1f} MiB to a rank's peak")
    for size in (64, 1024, 16384):
        if options.only in (case := f"traffic on {size:,} ranks, simulated"):
            digests, heartbeats, links = simulate_traffic(size)
            rates = f"{digests / 1e3:.1f} kB/s of hashes, and at most {heartbeats / 1e3:.1f} kB/s of heartbeats"
            yield Row(case, 0, {}, f"a rank sends {rates} on {links} links")


def simulate_traffic(size: int) -> tuple[float, float, int]:
    """Rank 0's bytes a second in hashes and in heartbeats, and its links. It is in the world and on an 8-wide grid."""
    from shoal._mesh.control import _wrap
    from shoal._mesh.join.neighbours import neighbours as first_links
    from shoal._net import records
    from shoal._watch.comparison import Digest, neighbours
    from shoal._watch.watcher import TICK_S

    digest = Digest(2**63, bytes(round(_CALLS_A_SECOND * TICK_S) * _DIGEST_BYTES_A_CALL))
    receivers = [ranks[at] for ranks in (range(size), range(8), range(0, size, 8)) for at in neighbours(0, len(ranks))]
    links = len({*receivers, *first_links(0, size)})
    digests = len(receivers) * (_FRAME_BYTES + len(records.encode(_wrap(digest)))) / TICK_S
    return digests, links * _FRAME_BYTES * _HEARTBEATS_A_SECOND, links


def _two_groups() -> list[dist.ProcessGroup]:
    """A watched one, and one that is not."""
    watched = dist.new_group()
    os.environ["SHOAL_WATCH"] = "off"
    return [watched, dist.new_group()]


def _time_calls(quick: bool) -> tuple[float, float, float]:
    """Each group's median call, and the median difference in the calling thread's CPU time between adjacent batches."""
    tensor, groups, calls = torch.ones(1), _two_groups(), 20

    def batch(group: dist.ProcessGroup) -> tuple[float, float]:
        began, cpu_s = time.perf_counter(), time.thread_time()
        for _ in range(calls):
            dist.all_reduce(tensor, group=group)
        return (time.perf_counter() - began) / calls, (time.thread_time() - cpu_s) / calls

    orders = [1, -1] * (10 if quick else 1500)
    pairs = [[batch(group) for group in groups[::order]][::order] for order in orders]
    watched, plain = (statistics.median(pair[side][0] for pair in pairs) for side in (0, 1))
    _check_watched()
    return watched, plain, statistics.median(first[1] - second[1] for first, second in pairs)


def _time_steps(
    workload: Callable[[dist.ProcessGroup], workloads.StepFunction], quick: bool
) -> tuple[float, float, float]:
    """Each group's median step, and the share of a core that shoal's threads take. The recorder is full."""
    groups = _two_groups()
    steps = [workload(group) for group in groups]
    _fill(0 if quick else _RECORDER_ENTRIES)
    seconds: list[list[float]] = [[], []]
    began, cpu_s = time.monotonic(), _shoals_cpu_s()
    while largest(time.monotonic() - began) < (1 if quick else 32):
        for step, times in zip(steps, seconds, strict=True):
            start = time.perf_counter()
            step(len(times))
            times.append(time.perf_counter() - start)
    share = (_shoals_cpu_s() - cpu_s) / (time.monotonic() - began)
    _check_watched()
    return statistics.median(seconds[0]), statistics.median(seconds[1]), largest(share)


def _peak_mib(rank: int, folder: str, mode: str, quick: bool) -> float:
    """With the hooks' history and the recorder full, and the recorder read."""
    os.environ["SHOAL_WATCH"] = mode
    with default_group(rank, _MEMORY_RANKS, folder, "gloo"):
        _fill(0 if quick else _HOOKED_CALLS_KEPT)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.ones(1)).backward()
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def _fill(calls: int) -> None:
    alone, tensor = dist.new_subgroups(1)[0], torch.ones(1)
    for _ in range(calls):
        dist.all_reduce(tensor, group=alone)


def _shoals_cpu_s() -> float:
    ours = {str(thread.native_id) for thread in threading.enumerate() if thread.name.startswith("shoal-")}
    tasks = Path("/proc/self/task").iterdir()
    tasks = (task for task in tasks if task.name in ours or (task / "comm").read_text().startswith("shoal-"))
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def _check_watched() -> None:
    from shoal._watch import watcher

    if not watcher.is_watching():
        raise Error("the job was not being watched")
