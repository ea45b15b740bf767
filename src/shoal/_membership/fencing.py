"""Fences a peer on this host whose link has ended, and finds out whether it is dead.

A node listens on its unix socket for as long as it lives. So a refused connection there proves its death. And what is
written there waits in the kernel, so a frozen peer that wakes later finds the notice that it was excluded.
"""

import asyncio
import contextlib
import socket

import msgspec

from shoal._mesh import shortage
from shoal._mesh.connection import UNIX_PREFIX, Request, dial_unix
from shoal._mesh.peer import Peer
from shoal._net import records


class FenceNotice(msgspec.Struct):
    by: str  # the id of the process that has excluded the receiver; empty in a probe
    lack: str | None = None  # see Peer.forgone_for


def fence(me: Peer, peer: Peer) -> None:
    """Tells the peer that this process has excluded it. The notice is in place when this returns."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as sock:
        sock.setblocking(False)
        sock.connect(f"\0{UNIX_PREFIX}{peer.id}")
        sock.sendall(records.frame(Request.of(FenceNotice(me.id, peer.forgone_for))))


async def await_death(me: Peer, peer: Peer) -> None:
    """Returns once the peer has ended, and any notice that it left for this process has been read."""
    pause_s = 0.002
    with contextlib.suppress(ConnectionRefusedError):
        while True:
            await _probe(peer)
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, 0.5)
    await _probe(me)  # a listener serves its connections in order


async def _probe(peer: Peer) -> None:
    """Returns when the peer's listener has closed the connection, or has ended."""
    while True:
        try:
            connection = await dial_unix(peer.id)
            break
        except OSError as error:
            if not shortage.describe(error):
                raise
            await asyncio.sleep(0.5)
    with connection, contextlib.suppress(OSError):
        await connection.request(FenceNotice(""))
        await connection.receive(None)
