"""Bare engines in one process, linked to each other, with no mesh or diagnosis above them."""

import contextlib
import itertools
import os
import socket

from shoal._collectives.all_reduce import all_reduce
from shoal._collectives.topology import Topology
from shoal._core import engine


def compile_plan(plan, held_bytes=None):
    """For sums of int64."""
    held_bytes = plan.held_bytes if held_bytes is None else held_bytes
    kernel = "int64", "sum", engine.vector_path()
    return engine.Plan("", 0, plan.opening, plan.body, plan.stride, plan.lanes, plan.paced, held_bytes, kernel)


def all_reduce_plan(size, rank, count, held_bytes=None):
    return compile_plan(all_reduce(Topology.of([0] * size), rank, 8 * count), held_bytes)


def addresses(*arrays):
    return tuple(array.ctypes.data for array in arrays)


@contextlib.contextmanager
def linked_engines(size, transport, channels, ranks_on_host=2):
    """One engine for each rank, with these channels open over all ranks. Rank r is peer (r - own rank) % size."""
    engines = [engine.Engine() for _ in range(size)]
    try:
        for core, _ in itertools.product(engines, range(size - 1)):
            core.add_peer()
        for pair in itertools.combinations(range(size), 2):
            memory = engine.make_link_memory(ranks_on_host)
            for rank, other, end in zip(pair, pair[::-1], socket.socketpair(), strict=True):
                peer, descriptors = (other - rank) % size, (engines[other].presence_fd, engines[other].doorbell_fd)
                with end:
                    if transport == "tcp":
                        engines[rank].attach_tcp(peer, end.fileno())
                    else:
                        engines[rank].attach_shared(peer, end.fileno(), memory, rank < other, *descriptors)
            os.close(memory)
        for (rank, core), channel in itertools.product(enumerate(engines), channels):
            core.open_channel(channel, [(other - rank) % size for other in range(size)])
        yield engines
    finally:
        for core in engines:
            core.close()
