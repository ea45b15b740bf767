"""For a job whose members come and go: each leaves its address in the store, and there is no rank 0 to meet."""

import secrets
from typing import Any

from shoal import _settings
from shoal._mesh.join.attempt import host_of
from shoal._mesh.join.messages import Contact
from shoal._mesh.join.secret import secret_from_text, secret_to_text
from shoal._mesh.node import Node
from shoal._mesh.peer import Peer
from shoal._net import addresses, records


def publish(node: Node, store: Any, key: str) -> None:
    """Puts this process's `Contact` in the store."""
    host = host_of(store)
    on_network = bool(_settings.interface() or (host and not addresses.is_loopback(host)))
    secret = None
    if on_network or not node.me.info.shares_memory:
        secret = _settings.secret() or next(iter(node.listener.secrets), secrets.token_bytes(32))
        node.listen(addresses.advertised(host) if on_network else addresses.loopback(), secret)
    store.set(key, records.encode(Contact(node.me.info, secret_to_text(secret, warn=on_network))).decode())


def look_up(node: Node, store: Any, key: str) -> Peer:
    """The process that published itself under this key."""
    contact = records.decode(store.get(key), Contact)
    peer = node.peers.add(contact.peer, secret_from_text(contact.secret))
    node.update_crowding()
    return peer
