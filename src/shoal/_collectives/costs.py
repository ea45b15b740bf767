"""What a collective costs a rank, read from the plans of a few ranks, so that the job may have any size."""

import functools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from shoal import _wording
from shoal._collectives.plan import PEER, Place, Plan, Step
from shoal._collectives.planner import make_plan
from shoal._collectives.topology import Topology
from shoal._mesh.join.neighbours import neighbours
from shoal._signature import Signature

_RANKS_PER_HOST = 8


class Cost(NamedTuple):
    rounds: int  # the longest chain of messages up to the end of the first pass; later passes overlap with it
    sent_bytes: int
    network_bytes: int  # those of them that leave the host
    connections: int

    @classmethod
    def of(cls, topology: Topology, rank: int, rounds: int, sent: Mapping[int, int], peers: Collection[int]) -> "Cost":
        local = sum(sent.get(other, 0) for other in topology.hosts[topology.host_index(rank)])
        return cls(rounds, sum(sent.values()), sum(sent.values()) - local, len(peers))


def worst(costs: Sequence[Cost]) -> Cost:
    return Cost(*map(max, zip(*costs, strict=True)))


def estimate(topology: Topology, call: Signature) -> Cost:
    """The most for any of a sample, on even hosts: the first and last ranks, and some that they wait for."""
    sample = _Sample(topology, call)
    hosts = [*topology.hosts[:2], topology.hosts[-1]]
    # With a block for each rank, plans are large, and all much alike.
    for rank in {hosts[-1][-1], *(host[0] for host in hosts if len(call.counts) <= 1)}:
        sample.cost(rank)
    return worst([sample.cost(rank) for rank in list(sample.ranks)])


def report(sizes: Sequence[int] = (1024, 16384)) -> str:
    rows = [["ranks", "collective", "rounds", "bytes sent", "of them to other hosts", "connections"]]
    for size in sizes:
        topology = Topology.of(rank // _RANKS_PER_HOST for rank in range(size))
        for name, call in examples(size).items():
            rows.append([f"{size:,}", name, *(f"{figure:,}" for figure in estimate(topology, call))])
    watched = " and ".join(f"{len(neighbours(0, size))} peers at {size:,} ranks" for size in sizes)
    return (
        f"Simulated, not measured: the most for any sampled rank, with {_RANKS_PER_HOST} ranks to a host.\n"
        f"{_wording.table(rows)}\nFor heartbeats, each rank also stays connected to {watched}."
    )


def examples(size: int) -> dict[str, Signature]:
    count = 16 << 20
    shares = (count // size,) * size
    return {
        "barrier": Signature("barrier"),
        "all_reduce 4 B": Signature("all_reduce", "float32", 4, (1,), "sum"),
        "all_reduce 64 MiB": Signature("all_reduce", "float32", 4, (count,), "sum"),
        "broadcast 64 MiB": Signature("broadcast", "float32", 4, (count,), root=0),
        "all_gather into 64 MiB": Signature("all_gather", "float32", 4, shares),
        "reduce_scatter of 64 MiB": Signature("reduce_scatter", "float32", 4, shares, "sum"),
        "all_to_all of 64 MiB": Signature("all_to_all", "float32", 4, shares * 2),
    }


class _Traffic(NamedTuple):
    """A summary of one rank's plan, which is too large to keep in a large job."""

    opening_stages: int
    sent: Counter[int]
    peers: set[int]
    sending_stage: dict[Place, int]
    awaited: list[list[tuple[Place, bool]]]  # for each stage, its last message by rank, and whether it is paced
    asking: list[list[int]]  # for each stage, the last rank whose request it waits for


class _Sample:
    def __init__(self, topology: Topology, call: Signature) -> None:
        self._topology = topology
        self._call = call
        self.ranks: dict[int, _Traffic] = {}
        self._rounds = functools.cache(self._count_rounds)

    @functools.cached_property
    def _barrier(self) -> "_Sample":
        return _Sample(self._topology, Signature("barrier"))

    def cost(self, rank: int) -> Cost:
        traffic = self._traffic(rank)
        rounds = self._rounds(rank, len(traffic.awaited))
        return Cost.of(self._topology, rank, rounds, traffic.sent, traffic.peers)

    def _traffic(self, rank: int) -> _Traffic:
        if rank not in self.ranks:
            self.ranks[rank] = _summarise(make_plan(self._topology, rank, self._call))
        return self.ranks[rank]

    def _count_rounds(self, rank: int, stages: int) -> int:
        """The longest chain of messages that leads to the end of this rank's first `stages` stages."""
        if not stages:
            return 0
        traffic = self._traffic(rank)
        if stages == traffic.opening_stages and len(self._call.counts) > 1:  # a barrier's plans are much smaller
            return self._barrier.cost(rank).rounds
        chains = [self._rounds(rank, stages - 1), *map(self._request, traffic.asking[stages - 1])]
        for (_, sender, label), paced in traffic.awaited[stages - 1]:
            stage = self._traffic(sender).sending_stage[Place(PEER, rank, label)]
            chains.append(1 + max(self._rounds(sender, stage), self._request(rank) if paced else 0))
        return max(chains)

    def _request(self, rank: int) -> int:
        return 1 + self._rounds(rank, self._traffic(rank).opening_stages)


def _summarise(plan: Plan) -> _Traffic:
    traffic = _Traffic(len(plan.opening), Counter(), set(), {}, [], [])
    for index, stage in enumerate((*plan.opening, *plan.body)):
        sends = [step for step in stage if step.target.where == PEER]
        for step in sends:
            traffic.sent[step.target.number] += bytes_in_all_passes(step, plan.stride)
            traffic.sending_stage[step.target] = index
        awaited = [(p, plan.paced and step.width > 0) for step in stage for p in step.sources if p.where == PEER]
        asking = [step.target.number for step in sends if plan.paced and step.width]
        traffic.peers.update(traffic.sent, (place.number for place, _ in awaited))
        traffic.awaited.append(sorted(awaited)[-1:])
        traffic.asking.append(sorted(asking)[-1:])
    return traffic


def bytes_in_all_passes(step: Step, stride: int) -> int:
    whole, rest = divmod(step.nbytes, stride)
    return whole * step.width + min(step.width, rest)
