"""Runs a scenario again and again, and fails a later allocation each time. Needs failing_allocator.cpp preloaded.

    python -m tests.core.allocation_failures SCENARIO TRANSPORT

It prints how often each ending occurred, and raises if a result is wrong or an op hangs.
"""

import collections
import contextlib
import ctypes
import itertools
import json
import sys
import time

import numpy as np

from shoal._collectives import routes
from shoal._collectives.topology import Topology
from shoal._core import engine
from tests.core.engines import addresses, all_reduce_plan, compile_plan, linked_engines

CHANNEL, BYSTANDER, PORT = 1, 2, 7
ABORTED = engine.CLOSED + 1
INT64 = engine.Dtype("int64", 1)
COUNT = 40_000
FOR_EVER = 1 << 60

fail_allocations = ctypes.CDLL(None).fail_allocations
fail_allocations.argtypes = ctypes.c_long, ctypes.c_long


def collectives(engines):
    """Each scenario lists its ops: the engine, the call that starts it, its output and the right output."""
    size, ramp = len(engines), np.arange(COUNT)
    for rank, core in enumerate(engines):
        x, plan = ramp + rank, all_reduce_plan(size, rank, COUNT)
        yield core, (core.start, CHANNEL, plan, addresses(x)), x, size * ramp + sum(range(size))
        y = ramp + rank  # with one rank on each host, a chain through scratch memory
        plan = compile_plan(routes.reduce(Topology.of(range(size)), rank, 8 * 9000, 0))
        right = np.where((ramp < 9000) & (rank == 0), size * ramp + sum(range(size)), y)
        yield core, (core.start, CHANNEL, plan, addresses(y)), y, right


def transfers(engines):
    """More eager sends than a link leaves in its slots, a large one, and one to the rank itself."""
    for tag, (count, rank) in enumerate([(3000, 1)] * 6 + [(COUNT, 1), (COUNT, 0)]):
        x, y = np.arange(count) + tag, np.zeros(count, np.int64)
        yield engines[0], (engines[0].send, CHANNEL, rank, tag, INT64, *addresses(x), x.nbytes), x, x.copy()
        yield engines[rank], (engines[rank].recv, CHANNEL, 0, tag, INT64, *addresses(y), y.nbytes), y, x


def run_ops(scenario, engines, failing, waiting):
    listed = sorted(scenario(engines), key=lambda entry: entry[1][0].__name__ == "recv")
    with failing:
        ops = []
        for core, (start, *arguments), _, _ in listed:
            if start.__name__ == "recv":
                core.poll(), core.poll()  # the second one copies waiting frames out of their slots
            ops.append(start(*arguments))
        deadline = time.monotonic() + 30
        while pending := [(core, op) for (core, *_), op in zip(listed, ops, strict=True) if op.outcome < 0]:
            assert time.monotonic() < deadline, "an op hangs, and none has failed"
            if any(op.outcome == engine.OUT_OF_MEMORY for op in ops):  # what the layers above do
                for core in engines:
                    core.fail_channel(CHANNEL, ABORTED)
            elif waiting:
                pending[0][0].wait(pending[0][1], 0.001)
            else:
                time.sleep(0.001)  # only the background threads work
    for (_, _, output, right), op in zip(listed, ops, strict=True):
        assert op.outcome in (engine.OUT_OF_MEMORY, ABORTED) or (op.outcome == 0 and np.array_equal(output, right))
    assert "ended" not in [event.type for core in engines for event in core.take_events()]
    check_bystander(engines)
    return "out of memory" if any(op.outcome for op in ops) else "succeeded"


def check_bystander(engines):
    """Another channel still works, so the links are in step and have lost no slot."""
    size, arrays = len(engines), [np.arange(COUNT) for _ in engines]
    plans = [all_reduce_plan(size, rank, COUNT) for rank in range(size)]
    ops = [core.start(BYSTANDER, plan, addresses(x)) for core, plan, x in zip(engines, plans, arrays, strict=True)]
    assert [core.wait(op, 30) for core, op in zip(engines, ops, strict=True)] == [0] * size
    assert all(np.array_equal(x, size * np.arange(COUNT)) for x in arrays)


def run_messages(engines, failing):
    """A message arrives whole, or its sender gets a MemoryError, or its link ends with memory as the reason."""
    sent, received, reasons = [], [], []
    with failing:
        for count in (1, COUNT, 2):
            with contextlib.suppress(MemoryError):
                engines[0].send_message(1, PORT, b"head", [np.arange(count)])
                sent.append(np.arange(count).tobytes())
        deadline = time.monotonic() + 30
        while len(received) < len(sent) and not any(b"memory" in reason for reason in reasons):
            assert time.monotonic() < deadline, "a message has vanished"
            if message := engines[1].receive_message(PORT, 0.001):
                received.append(bytes(message[2][0]))
            reasons += [event.text for core in engines for event in core.take_events() if event.type == "ended"]
    assert set(received) <= set(sent)
    return "link ended" if reasons else "succeeded" if len(sent) == 3 else "refused"


class Failing(contextlib.AbstractContextManager):
    def __init__(self, after, count):
        self.arguments, self.failures = (after, count), 0

    def __enter__(self):
        fail_allocations(*self.arguments)

    def __exit__(self, *_):
        self.failures = fail_allocations(0, 0)


def main(scenario, transport):
    [engine.Dtype("", 0) for _ in range(1000)]  # grows nanobind's table of instances, which cannot fail gracefully
    endings = collections.Counter()
    for after in itertools.count():
        failures = 0
        for count in (1, FOR_EVER):
            failing = Failing(after, count)
            with linked_engines(3 if scenario == "collectives" else 2, transport, [CHANNEL, BYSTANDER]) as engines:
                if scenario == "messages":
                    endings[run_messages(engines, failing)] += 1
                else:
                    endings[run_ops(globals()[scenario], engines, failing, waiting=after % 2)] += 1
            failures += failing.failures
        if not failures:
            return endings


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
