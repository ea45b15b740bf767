"""Ranks without torch: each is a thread with its own node, so a sanitizer sees both ends of every link."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shoal._group.group import Group, transfer_dtype
from shoal._group.oplog import EngineLog
from shoal._mesh.join.fixed_size import join
from shoal._mesh.node import Node
from shoal._signature import Signature
from shoal._store.client import Client
from shoal._store.server import Server

INT64 = transfer_dtype("int64", 8)


class Member:
    """One rank of one group, whose tensors are numpy arrays of int64."""

    def __init__(self, node, roster, number=0):
        self.node, self.roster, self.engine, self.size = node, roster, node.engine, len(roster.peers)
        self.log = EngineLog(
            node, {}, roster.token + number, roster.token, f"group {number}", roster.peers, range(self.size), 60
        )
        self.group = Group(node, self.log)
        self.id, self.rank = self.group.id, self.group.rank

    def subgroup(self, number):
        return Member(self.node, self.roster, number)

    def run(self, kind, counts=(), arrays=(), root=-1):
        return self.engine.run(*self._arguments(kind, counts, arrays, root))

    def start(self, kind, counts=(), arrays=(), root=-1):
        return self.engine.start(*self._arguments(kind, counts, arrays, root))

    def send(self, array, rank, tag=0):
        return self.engine.send(self.id, rank, tag, INT64, array.ctypes.data, array.nbytes)

    def recv(self, array, rank, tag=0):
        return self.engine.recv(self.id, rank, tag, INT64, array.ctypes.data, array.nbytes)

    def wait(self, op):
        return self.engine.wait(op, 60)

    def total(self, count):
        """Sums, and checks, a ramp from each rank."""
        x = np.arange(count) + self.rank
        assert self.run("all_reduce", [count], [x]) == 0
        assert np.array_equal(x, np.arange(count) * self.size + sum(range(self.size)))

    def _arguments(self, kind, counts, arrays, root):
        call = Signature(kind, "int64", 8, tuple(counts), "sum" if "reduce" in kind else "", root)
        return self.id, self.group.plan(call), tuple(array.ctypes.data for array in arrays)


def in_threads(count, function):
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(function, range(count)))


def run_members(size, function):
    """The value of `function(member)` on each rank. The nodes close when all have returned."""
    with Server() as server, contextlib.ExitStack() as closer:

        def main(rank):
            node = Node()
            closer.callback(node.close)
            with Client.of(server) as store:
                roster = join(node, store, "test", rank, size, 60)
            return function(Member(node, roster))

        return in_threads(size, main)
