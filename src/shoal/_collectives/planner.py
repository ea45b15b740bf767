"""Chooses the algorithm for a collective."""

from shoal._collectives import all_reduce, direct, pairs, routes
from shoal._collectives.plan import Plan
from shoal._collectives.topology import Topology
from shoal._signature import Signature


def make_plan(topology: Topology, rank: int, call: Signature) -> Plan:
    sizes = [count * call.itemsize for count in call.counts]
    divisor = topology.size if call.op == "avg" else 1
    rounds_once = call.dtype in ("float16", "bfloat16", "complex32") and call.op not in ("min", "max")
    trees, straight = (pairs, pairs) if topology.size == 2 else (routes, direct)
    match call.kind:
        case "barrier" | "monitored_barrier":
            return all_reduce.barrier(topology, rank)
        case "all_reduce":
            return all_reduce.all_reduce(topology, rank, sizes[0], divisor, rounds_once)
        case "broadcast":
            return trees.broadcast(topology, rank, sizes[0], call.root)
        case "reduce":
            return trees.reduce(topology, rank, sizes[0], call.root, divisor, rounds_once)
        case "all_gather" | "sparse all_reduce":
            return trees.all_gather(topology, rank, sizes)
        case "reduce_scatter":
            return trees.reduce_scatter(topology, rank, sizes, divisor, rounds_once)
        case "gather":
            return straight.gather(topology, rank, sizes[0], call.root)
        case "scatter":
            return straight.scatter(topology, rank, sizes[0], call.root)
        case "all_to_all":
            return straight.all_to_all(topology, rank, sizes[: topology.size], sizes[topology.size :])
    raise ValueError(f"there is no collective named {call.kind!r}")
