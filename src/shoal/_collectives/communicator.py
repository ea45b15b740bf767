"""Turns the calls of one group into plans that the engine can run."""

import functools
import hashlib
from typing import NamedTuple

from shoal._collectives import all_reduce, direct, routes
from shoal._collectives.plan import PEER, Plan
from shoal._collectives.topology import Topology
from shoal._core import engine
from shoal._diagnosis.channel import Channel

_CACHED_PLANS = 512


class Call(NamedTuple):
    """A collective as the ranks must agree on it. Counts are in elements."""

    kind: str
    dtype: str = ""
    itemsize: int = 0
    counts: tuple[int, ...] = ()  # one, or one for each rank; of all_to_all, those sent and then those received
    op: str = ""  # as find_kernel names them, or avg or premul_sum
    root: int = -1
    shapes: str = ""  # whatever else has to agree


class Communicator:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.topology = Topology.of(p.card.host if p.card.shares_memory else p.card.id for p in channel.peers)
        self.plan = functools.lru_cache(_CACHED_PLANS)(self._compile)

    def _compile(self, call: Call) -> engine.Plan:
        plan = make_plan(self.topology, self.channel.rank, call)
        steps = [step for stage in (*plan.opening, *plan.body) for step in stage]
        for rank in {place.number for s in steps for place in (s.target, *s.sources) if place.where == PEER}:
            self.channel.connect(rank)
        agreed, own = self._describe(call)
        op = "sum" if call.op in ("avg", "premul_sum") else call.op
        return engine.Plan(
            agreed + own,
            fingerprint(agreed),
            plan.opening,
            plan.body,
            plan.stride,
            plan.lanes,
            plan.paced,
            plan.held_bytes,
            (call.dtype, op, engine.vector_path()) if op else None,
        )

    def _describe(self, call: Call) -> tuple[str, str]:
        """What all ranks share, and what is this rank's own. shoal._diagnosis.mismatch reads both."""
        words, own = [call.kind], ""
        if call.kind == "all_to_all":
            words.append(call.dtype)
            size = self.topology.size
            own = f" sends {list(call.counts[:size])} receives {list(call.counts[size:])}"
        elif call.counts:
            counts = call.counts if len(set(call.counts)) > 1 else call.counts[:1]
            words.append(f"{call.dtype}{list(counts)}")
        words += [call.shapes] if call.shapes else []
        words += [call.op.upper()] if call.op not in ("", "sum") else []
        words += [f"root={self.channel.ranks[call.root]}"] if call.root >= 0 else []
        return " ".join(words), own


def make_plan(topology: Topology, rank: int, call: Call) -> Plan:
    sizes = [count * call.itemsize for count in call.counts]
    divisor = topology.size if call.op == "avg" else 1
    match call.kind:
        case "barrier" | "monitored_barrier":
            return all_reduce.barrier(topology, rank)
        case "all_reduce":
            return all_reduce.all_reduce(topology, rank, sizes[0], divisor)
        case "broadcast":
            return routes.broadcast(topology, rank, sizes[0], call.root)
        case "reduce":
            return routes.reduce(topology, rank, sizes[0], call.root, divisor)
        case "all_gather" | "sparse all_reduce":
            return routes.all_gather(topology, rank, sizes)
        case "reduce_scatter":
            return routes.reduce_scatter(topology, rank, sizes, divisor)
        case "gather":
            return direct.gather(topology, rank, sizes[0], call.root)
        case "scatter":
            return direct.scatter(topology, rank, sizes[0], call.root)
        case "all_to_all":
            return direct.all_to_all(topology, rank, sizes[: topology.size], sizes[topology.size :])
    raise ValueError(f"there is no collective named {call.kind!r}")


def fingerprint(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")
