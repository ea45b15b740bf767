"""What a forked child inherits of the mesh."""

import subprocess
import sys

# Forks while the mesh's thread opens and closes connections. Each child counts the sockets that it has.
FORK_WHILE_DIALING = """
import os, stat
from shoal._mesh.connection import dial_unix
from shoal._mesh.listener import Listener
from shoal._mesh.loop import Loop

def is_socket(fd):
    try:
        return stat.S_ISSOCK(os.fstat(fd).st_mode)
    except OSError:
        return False

def sockets_of_a_child():
    if not (child := os.fork()):
        os._exit(sum(map(is_socket, range(64))))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

async def dial_for_ever():
    while True:
        with await dial_unix(node_id) as connection:
            await connection.send({"ask": "anything"})
            await connection.receive()

loop, node_id = Loop(), os.urandom(16).hex()
before = sockets_of_a_child()
Listener(loop, node_id).services["anything"] = lambda connection, _: connection.send({})
dialing = loop.submit(dial_for_ever())
print(sum(sockets_of_a_child() != before for _ in range(300)), dialing.done())
loop.close()
"""


def test_a_child_keeps_no_connection_whenever_it_is_forked():
    run = subprocess.run([sys.executable, "-c", FORK_WHILE_DIALING], capture_output=True, text=True, timeout=60)
    assert run.stdout == "0 False\n", run.stderr
