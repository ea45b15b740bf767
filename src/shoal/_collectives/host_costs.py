"""What a collective costs on one host, read from the plans of all its ranks.

The model of the engine: a rank sends or receives one message at a time. The sends of a stage that have the same source
and size are copied once, into the rank's board. A link's memory is shared by its two ends, so each counts half.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from shoal import _wording
from shoal._collectives import costs
from shoal._collectives.plan import PEER, SCRATCH, Place, Plan, Step
from shoal._collectives.planner import make_plan
from shoal._collectives.topology import Topology
from shoal._core import engine
from shoal._mesh.join.neighbours import neighbours
from shoal._signature import Signature


class HostCost(NamedTuple):
    depth: int  # the longest chain of sends and receives up to the end of the first pass, without requests
    copied_bytes: int  # the most that one rank writes: to links, to its board, to scratch and to its tensors
    crossing_bytes: int  # all that ranks read from other NUMA nodes
    memory_bytes: int  # the most for one rank: its links, its board, and the scratch and chunks of passes in flight


def count(topology: Topology, call: Signature) -> HostCost:
    plans = [make_plan(topology, rank, call) for rank in range(topology.size)]
    nodes = topology.numa_nodes or (None,) * topology.size
    crossing = sum(
        costs.bytes_in_all_passes(step, plan.stride)
        for rank, plan in enumerate(plans)
        for step in _steps(plan)
        if step.target.where == PEER and nodes[step.target.number] != nodes[rank]
    )
    memory = max(_memory_bytes(plan, rank, topology.size) for rank, plan in enumerate(plans))
    return HostCost(_depth(plans), max(map(_copied_bytes, plans)), crossing, memory)


def bytes_in_flight(plan: Plan) -> int:
    """The scratch of all lanes, and all chunks that they receive, should each have to wait outside its link."""
    chunks = [(step, min(step.width, step.nbytes)) for step in _steps(plan)]
    scratch = max((s.target.position + nbytes for s, nbytes in chunks if s.target.where == SCRATCH), default=0)
    received = sum(nbytes for step, nbytes in chunks for place in step.sources if place.where == PEER)
    return plan.lanes * (scratch + received)


def two_sockets(size: int) -> Topology:
    return Topology.of([0] * size, (2 * rank // size for rank in range(size)))


def examples(size: int) -> dict[str, Signature]:
    calls = costs.examples(size)
    small, large = calls["all_reduce 4 B"], calls["all_reduce 64 MiB"]
    return {
        "barrier": calls.pop("barrier"),
        "all_reduce 4 B": calls.pop("all_reduce 4 B"),
        "broadcast 4 B": replace(small, kind="broadcast", op="", root=0),
        "all_gather of 4 B each": replace(small, kind="all_gather", op="", counts=(1,) * size),
        "all_reduce 64 MiB, bfloat16": replace(large, dtype="bfloat16", itemsize=2, counts=(2 * large.counts[0],)),
        "reduce 64 MiB": replace(large, kind="reduce", root=0),
        **calls,
    }


def report(size: int = 64) -> str:
    rows = [["collective", "depth", "bytes copied", "bytes across sockets", "memory"]]
    for name, call in examples(size).items():
        rows.append([name, *(f"{figure:,}" for figure in count(two_sockets(size), call))])
    return (
        f"Simulated, not measured: {size} ranks on two sockets, each with a core. Bytes across sockets are for all "
        f"ranks together,\nand the rest is the most for one rank.\n{_wording.table(rows)}"
    )


def _steps(plan: Plan) -> Iterator[Step]:
    return (step for stage in (*plan.opening, *plan.body) for step in stage)


def _depth(plans: Sequence[Plan]) -> int:
    stages = [[*plan.opening, *plan.body] for plan in plans]
    sent = {  # by sender and message: the stage, and how many sends of that stage it takes
        (rank, target): (index, turn)
        for rank, own in enumerate(stages)
        for index, stage in enumerate(own)
        for turn, target in enumerate((step.target for step in stage if step.target.where == PEER), 1)
    }

    def arrival(source: Place, receiver: int) -> int:
        index, turn = sent[source.number, source._replace(number=receiver)]
        return start(source.number, index) + turn

    @functools.cache
    def start(rank: int, index: int) -> int:
        if not index:
            return 0
        stage = stages[rank][index - 1]
        time = start(rank, index - 1) + sum(step.target.where == PEER for step in stage)
        for arrived in sorted(arrival(p, rank) for step in stage for p in step.sources if p.where == PEER):
            time = max(time, arrived) + 1
        return time

    return max(start(rank, len(own)) for rank, own in enumerate(stages))


def _copied_bytes(plan: Plan) -> int:
    total = 0
    for stage in plan.body:
        sends = {(step.sources, step.nbytes, step.width): step for step in stage if step.target.where == PEER}
        writes = [*sends.values(), *(step for step in stage if step.target.where != PEER)]
        total += sum(costs.bytes_in_all_passes(step, plan.stride) for step in writes)
    return total


def _memory_bytes(plan: Plan, rank: int, size: int) -> int:
    peers = (place.number for step in _steps(plan) for place in (step.target, *step.sources) if place.where == PEER)
    links = len({*neighbours(rank, size), *peers})
    return links * engine.link_bytes(size) // 2 + engine.BOARD_BYTES + bytes_in_flight(plan)
