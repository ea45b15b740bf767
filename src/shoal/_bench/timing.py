"""Times a call that all ranks make together."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from shoal._bench import Options


class TimedCall(NamedTuple):
    call: Callable[[], object]
    rewrite: Callable[[], object] = lambda: None  # writes the inputs afresh


def measure(
    contenders: Mapping[str, TimedCall], slowest: Callable[[float], float], options: Options
) -> dict[str, float]:
    """Each contender's seconds a call: the median over batches of the slowest rank's mean. Batches take turns.

    `slowest(seconds)` gives the largest value over the ranks, and so also lines them up.
    """
    batches, batch_s = (2, 0.002) if options.quick else (9, 0.03)

    def run_batch(timed: TimedCall, calls: int) -> float:
        call, rewrite, clock = timed.call, timed.rewrite, time.perf_counter
        slowest(0)
        if not options.rewrite:
            start = clock()
            for _ in range(calls):
                call()
            return slowest(clock() - start) / calls
        total = 0.0
        for _ in range(calls):
            rewrite()
            start = clock()
            call()
            total += clock() - start
        return slowest(total) / calls

    calls = {}
    for name, timed in contenders.items():
        count = 1
        while (seconds := run_batch(timed, count)) * count < batch_s / 2:  # also the warm-up
            count = max(2 * count, min(8 * count, round(batch_s / seconds)))
        calls[name] = count
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(batches):
        for name, timed in contenders.items():
            samples[name].append(run_batch(timed, calls[name]))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
