"""For a job whose members come and go: each leaves its card in the store, and there is no rank 0 to meet."""

import json
import secrets
from typing import Any

from shoal import _settings
from shoal._mesh.join.attempt import host_of
from shoal._mesh.join.secret import secret_from_text, secret_to_text
from shoal._mesh.node import Node
from shoal._mesh.peer import Card, Peer
from shoal._net import addresses


def publish(node: Node, store: Any, key: str) -> None:
    """Puts this process's card in the store."""
    host = host_of(store)
    wide = bool(_settings.interface() or (host and not addresses.is_loopback(host)))
    secret = None
    if wide or not node.card.shares_memory:
        secret = _settings.secret() or next(iter(node.listener.secrets), secrets.token_bytes(32))
        node.listen(addresses.advertised(host) if wide else addresses.loopback(), secret)
    store.set(key, json.dumps({"card": node.card.to_json(), "secret": secret_to_text(secret, warn=wide)}))


def look_up(node: Node, store: Any, key: str) -> Peer:
    """The process that published itself under this key."""
    entry = json.loads(store.get(key))
    peer = node.meet(Card.from_json(entry["card"]), secret_from_text(entry["secret"]))
    node.note_crowding()
    return peer
