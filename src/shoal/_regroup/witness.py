"""What a process can tell a peer on its own host, and learn of it, once their link has ended.

A node listens on its unix socket for as long as it lives. So a refusal there proves its death, and what is
written there waits in the kernel while it is frozen.
"""

import asyncio
import contextlib
import socket

from shoal._mesh.connection import UNIX_PREFIX, Connection, dial_unix, encode
from shoal._mesh.node import Node
from shoal._mesh.peer import Peer

SERVICE = "cut off"


def leave_word(node: Node, peer: Peer) -> None:
    """Tells the peer that this process has cut it off. The word is in place when this returns."""
    with socket.socket(socket.AF_UNIX) as sock, contextlib.suppress(OSError):
        sock.setblocking(False)
        sock.connect(f"\0{UNIX_PREFIX}{peer.card.id}")
        sock.sendall(encode({"ask": SERVICE, "by": node.card.id}))


async def see_death(node: Node, peer: Peer) -> None:
    """Returns once the peer has ended, and any word that it left has been read."""
    pause_s = 0.002
    with contextlib.suppress(ConnectionRefusedError):
        while True:
            await _call_on(await dial_unix(peer.card.id))
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, 0.5)
    await _call_on(await dial_unix(node.card.id))  # a listener serves its callers in order


async def _call_on(connection: Connection) -> None:
    """Returns when the listener hangs up, or ends."""
    with connection, contextlib.suppress(OSError):
        await connection.send({"ask": SERVICE})
        await connection.receive()
