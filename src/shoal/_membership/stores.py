"""The store of a new world, which its rank 0 hosts."""

import time
from collections.abc import Sequence

from shoal._mesh.peer import Peer
from shoal._net import addresses
from shoal._store import errors
from shoal._store.client import Client
from shoal._store.server import Server

LINGER_S = 5.0  # at its exit, rank 0 serves the others until they have left or been quiet for this long
_FIRST_TRY_S = 0.1


def host(peers: Sequence[Peer], secret: bytes | None) -> Server:
    """Listens beyond loopback only if the world spans hosts, and then asks for the secret of its links."""
    server = Server("0.0.0.0", secret=secret) if _spans_hosts(peers) else Server("localhost")
    server.linger_at_exit(LINGER_S, len(peers))
    return server


def connect(peers: Sequence[Peer], port: int, secret: bytes | None, timeout_s: float) -> Client | None:
    """None if the store has gone with rank 0."""
    first = peers[0].info
    known, key = (first.addresses, secret) if _spans_hosts(peers) else (addresses.LOOPBACK, None)
    is_here = any(peer.is_self and peer.info.host == first.host for peer in peers)
    deadline, try_s = time.monotonic() + timeout_s, _FIRST_TRY_S
    while True:
        try:
            client = Client(known[0], port, try_s, key, nearby=addresses.LOOPBACK if is_here else known)
        except errors.StoreUnreachable:
            if peers[0].departure:
                return None
            if time.monotonic() > deadline:
                raise
            try_s = min(2 * try_s, 5)
        else:
            client.set_timeout(timeout_s)
            return client


def _spans_hosts(peers: Sequence[Peer]) -> bool:
    return len({peer.info.host for peer in peers}) > 1
