"""Control messages: typed records that travel over the links, each to the handler of its type."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from shoal._core.engine import Engine, last_words
from shoal._mesh.peer import Peer, PeerTable
from shoal._mesh.recent import Recent
from shoal._net import records

M = TypeVar("M")

_PORT = 0  # the engine turns this port's messages into events
_REMEMBERED_FLOODS = 4096


class _Envelope(msgspec.Struct):
    type: str  # the name of the body's class
    body: Any
    flood_key: str = ""


class Control:
    """Handlers run on the mesh's thread. A message with no handler is dropped, though a flood is still passed on."""

    def __init__(self, engine: Engine, peers: PeerTable) -> None:
        self._engine = engine
        self._peers = peers
        self._handlers: dict[str, tuple[type, Callable[[Peer, Any], None]]] = {}
        self._flooded: Recent[str, None] = Recent(_REMEMBERED_FLOODS)

    def on(self, kind: type[M], handler: Callable[[Peer, M], None]) -> None:
        self._handlers[kind.__name__] = kind, handler

    def send(self, peer: Peer, message: object) -> None:
        """The message waits for the peer's link, which `Node.send` also dials."""
        self._engine.send_message(peer.index, _PORT, records.encode(_wrap(message)))

    def broadcast(self, message: object) -> None:
        """Sends it over every link."""
        self._broadcast(_wrap(message))

    def flood(self, key: str, message: object) -> None:
        """Has this process, and all that links lead to, handle a message once for each key. On the mesh's thread."""
        self.receive(self._peers.me, records.encode(_wrap(message, key)))

    def receive(self, sender: Peer, data: bytes) -> None:
        envelope = records.decode(data, _Envelope)
        if key := envelope.flood_key:
            if key in self._flooded:
                return
            self._flooded[key] = None
            self._broadcast(envelope)  # before it takes effect here, so that no peer hears of the effect first
        if envelope.type in self._handlers:
            kind, handler = self._handlers[envelope.type]
            handler(sender, records.convert(envelope.body, kind))

    def _broadcast(self, envelope: _Envelope) -> None:
        data = records.encode(envelope)
        for peer in self._peers.linked():
            self._engine.send_message(peer.index, _PORT, data)


def as_last_words(message: object) -> bytes:
    """A message to write on the socket of a link that only the peer could attach."""
    return last_words(records.encode(_wrap(message)))


def _wrap(message: object, flood_key: str = "") -> _Envelope:
    return _Envelope(type(message).__name__, message, flood_key)
