"""What a forked child inherits of the mesh and of a store's server."""

import subprocess
import sys

import pytest

# Forks while another thread opens and closes sockets. Each child counts the sockets that it has.
FORK_WHILE_BUSY = """
import asyncio, os, stat, sys
from shoal._mesh.connection import dial_unix
from shoal._mesh.listener import Listener
from shoal._mesh.loop import Loop
from shoal._store.server import Server

def is_socket(fd):
    try:
        return stat.S_ISSOCK(os.fstat(fd).st_mode)
    except OSError:
        return False

def sockets_of_a_child():
    if not (child := os.fork()):
        os._exit(sum(map(is_socket, range(64))))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

async def dial():
    node_id = os.urandom(16).hex()
    Listener(loop, node_id).serve(str, lambda connection, _: connection.send(None))
    while True:
        with await dial_unix(node_id) as connection:
            await connection.request("anything")
            await connection.receive(None)

async def host():
    while True:
        Server().close()
        await asyncio.sleep(0)

loop = Loop()
before = sockets_of_a_child()
busy = loop.submit(globals()[sys.argv[1]]())
print(sum(sockets_of_a_child() != before for _ in range(300)), busy.done())
loop.close()
"""


@pytest.mark.parametrize("work", ["dial", "host"])
def test_a_child_keeps_no_socket_whenever_it_is_forked(work):
    run = subprocess.run([sys.executable, "-c", FORK_WHILE_BUSY, work], capture_output=True, text=True)
    assert run.stdout == "0 False\n", run.stderr
