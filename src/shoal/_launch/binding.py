"""--numa-binding: the CPUs of each rank.

As in torchrun, each rank has a NUMA node, and the mode says which CPUs at or around that node it gets. torchrun takes
the node of the rank's GPU. A job that has no GPU for each rank is spread over the nodes instead.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from shoal._launch.spec import Binding

_SYSTEM = Path("/sys/devices/system")


class Cpu(NamedTuple):
    """A core and a cache are named by their lowest CPU."""

    socket: int
    node: int
    core: int
    number: int
    cache: int  # of the last level


def topology(allowed: Iterable[int], system: Path = _SYSTEM) -> list[Cpu]:
    """The allowed CPUs, in order. A kernel without NUMA has one node, and some VMs show no caches."""
    lists = {int(file.parent.name[4:]): _cpu_list(file) for file in system.glob("node/node*/cpulist")}
    nodes = {number: node for node, numbers in lists.items() for number in numbers}
    cpus = []
    for number in allowed:
        folder = system / f"cpu/cpu{number}"
        socket = int((folder / "topology/physical_package_id").read_text())
        core = min(_cpu_list(folder / "topology/thread_siblings_list"))
        caches = [file.parent for file in folder.glob("cache/index*/level")]
        last = max(caches, key=lambda cache: int((cache / "level").read_text()), default=None)
        cache = min(_cpu_list(last / "shared_cpu_list")) if last else 0
        cpus.append(Cpu(socket, nodes.get(number, 0), core, number, cache))
    return sorted(cpus)


def bind(mode: str, ranks: int, cpus: Sequence[Cpu], gpu_nodes: Sequence[int] = ()) -> Binding:
    """`gpu_nodes` has each GPU's node. As in torchrun, a GPU that no rank uses keeps its share of the node."""
    homes = list(gpu_nodes) if len(gpu_nodes) >= ranks else _spread(ranks, cpus)
    nodes = _grouped(cpus, "node")
    shares = {}
    for node in set(homes[:ranks]):
        if node not in nodes:
            raise ValueError(
                f"--numa-binding: GPU {homes.index(node)} is on NUMA node {node}, where the launcher may use no CPU. "
                "Give it some there, or leave the option out."
            )
        shares[node] = iter(_shares(mode, nodes[node], homes.count(node), cpus))
    chosen = [tuple(next(shares[node])) for node in homes[:ranks]]
    threads = min(len(_grouped(share, "core")) // sharers for share, sharers in Counter(chosen).items())
    return Binding([sorted(cpu.number for cpu in share) for share in chosen], max(1, threads))


def _spread(ranks: int, cpus: Sequence[Cpu]) -> list[int]:
    """Cuts the row of cores into equal stretches, and gives each rank the node at the middle of its own.

    So nodes get ranks in proportion to their cores, neighbours share a node, and a few ranks use every socket.
    """
    row = [core[0].node for core in _grouped(cpus, "core").values()]
    return [row[((2 * rank + 1) * len(row) - 1) // (2 * ranks)] for rank in range(ranks)]


def _shares(mode: str, node: list[Cpu], count: int, cpus: Sequence[Cpu]) -> Iterable[list[Cpu]]:
    """The CPUs for each of a node's `count` ranks."""
    if mode == "node":
        return itertools.repeat(node)
    if mode == "socket":
        sockets = {cpu.socket for cpu in node}
        return itertools.repeat([cpu for cpu in cpus if cpu.socket in sockets])
    if mode == "core-complex":
        caches = _grouped(node, "cache")
        return itertools.cycle(caches[name] for name in sorted(caches, key=lambda name: (-len(caches[name]), name)))
    cores = list(_grouped(node, "core").values())
    each, spare = divmod(len(cores), count)
    if not each:
        raise ValueError(
            f"--numa-binding exclusive needs a core for each of the {count} ranks or GPUs on NUMA node {node[0].node}, "
            f"where the launcher may use {len(cores)}. Start fewer ranks, or use --numa-binding node."
        )
    cuts = [index * each + min(index, spare) for index in range(count + 1)]
    return ([cpu for core in cores[start:end] for cpu in core] for start, end in itertools.pairwise(cuts))


def _grouped(cpus: Iterable[Cpu], field: str) -> dict[int, list[Cpu]]:
    groups = defaultdict(list)
    for cpu in cpus:
        groups[getattr(cpu, field)].append(cpu)
    return dict(groups)


def _cpu_list(file: Path) -> list[int]:
    """Reads a list such as "0-3,8". A node that has only memory has an empty one."""
    spans = [span.split("-") for span in file.read_text().replace(",", " ").split()]
    return [number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)]
