"""Starts a job of forked ranks that have no torch, and prints how many store calls each rank made.

It is a program of its own, since the tests' processes have torch.
"""

import json
import multiprocessing
import sys

from shoal._mesh.join.fixed_size import join
from shoal._mesh.node import Node
from shoal._store.client import Client
from shoal._store.server import Server
from tests.core.members import Member


class CountingStore:
    def __init__(self, store):
        self.host, self.calls, self._store = store.host, 0, store

    def __getattr__(self, name):
        attribute = getattr(self._store, name)
        self.calls += 1
        return attribute


def main(ports, rank, size, ready, calls):
    node, store = Node.acquire(), CountingStore(Client("127.0.0.1", ports.get()))
    ready.wait()  # a rank that waits for a late one polls, and that count would be one of seconds
    member = Member(node, join(node, store, "test", rank, size, 120))
    calls[rank] = store.calls
    member.total(1)
    assert "torch" not in sys.modules
    assert member.run("barrier") == 0
    member.group.shutdown()
    node.release()


def start(size):
    context = multiprocessing.get_context("fork")
    ready, calls = context.Barrier(size), context.Array("i", size)
    ports = context.SimpleQueue()
    ranks = [context.Process(target=main, args=(ports, rank, size, ready, calls), daemon=True) for rank in range(size)]
    for process in ranks:  # before the server's thread exists, or qemu could start no thread in them
        process.start()
    with Server() as server:
        for _ in ranks:
            ports.put(server.port)
        for process in ranks:
            process.join()
            assert process.exitcode == 0
    return list(calls)


if __name__ == "__main__":
    print(json.dumps(start(int(sys.argv[1]))))
