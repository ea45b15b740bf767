"""This process's place in the mesh: its engine, its listener, and the peers that it has met."""

import contextlib
import dataclasses
import functools
import json
import logging
import math
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from shoal import _host, _settings
from shoal._core.engine import Engine, Event
from shoal._lifecycle import exits
from shoal._lifecycle.shared import Shared
from shoal._mesh import links
from shoal._mesh.listener import Listener
from shoal._mesh.liveness import Liveness
from shoal._mesh.loop import Loop
from shoal._mesh.peer import Card, Peer
from shoal._mesh.recent import Recent
from shoal._mesh.silence import SilenceWatch
from shoal._net import addresses

_CONTROL_PORT = 0
_REMEMBERED_FLOODS = 4096
_LAST_WORDS = 64
_HASTY_GOODBYE_S = 2.0
_DIALING_GOODBYE_S = 1.0

_log = logging.getLogger("shoal")


class Node:
    """One for each process, shared by all groups and RPC, and closed when the last of them lets go."""

    def __init__(self) -> None:
        _settings.check()
        quota = _host.cpu_quota()
        card = Card(
            id=secrets.token_hex(16),
            host=_host.identity(),
            hostname=socket.gethostname(),
            pid=os.getpid(),
            cpus=sum(1 << cpu for cpu in _host.cpus()),
            cpu_quota=quota if math.isfinite(quota) else None,
            shares_memory=_settings.transport() == "auto",
        )
        self.engine = Engine()
        self.loop = Loop()
        self.peers = [Peer(0, card, None, link="up")]  # by the engine's index
        self.closed = False
        self.failed = False  # after an error, leaving does not wait for peers that are silent
        self.last_words: Recent[str, Any] = Recent(_LAST_WORDS)  # these go out with the goodbye
        # All of these are called on the mesh's thread.
        self.handlers: dict[str, Callable[[Peer, dict[str, Any]], None]] = {}  # by a control message's type
        self.observers: list[Callable[[Event], None]] = []  # of mismatches and stalls
        self.greeters: list[Callable[[Peer], None]] = []  # of links that have come up
        self.reporters: dict[str, Callable[[], Any]] = {}  # add to this process's report
        self.liveness = Liveness(self)
        self._silence = SilenceWatch(self)
        self._flooded: Recent[str, None] = Recent(_REMEMBERED_FLOODS)
        self.listener = Listener(self.loop, card.id)
        self.listener.services["link"] = functools.partial(links.accept_link, self)
        self._by_id = {card.id: self.peers[0]}
        self._peers_lock = threading.Lock()
        self.loop.on_readable(self.engine.events_fd, self._on_events)

    @staticmethod
    def acquire() -> "Node":
        return _shared.acquire()

    def release(self) -> None:
        _shared.release(self)

    @property
    def card(self) -> Card:
        return self.peers[0].card

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the node's own."""
        return self.card.pid != os.getpid()

    def meet(self, card: Card, secret: bytes | None) -> Peer:
        """The peer with this card. Nothing is dialed yet."""
        with self._peers_lock:
            peer = self._by_id.get(card.id)
            if peer is None:
                peer = self._by_id[card.id] = Peer(len(self.peers), card, secret)
                self.peers.append(peer)
                self.engine.add_peer()
            elif peer.index and card.addresses:
                peer.card, peer.secret = card, secret or peer.secret
            return peer

    def find(self, node_id: str) -> Peer | None:
        return self._by_id.get(node_id)

    def connect(self, peer: Peer) -> None:
        """Starts to bring up the link, unless that has been done. What is sent meanwhile waits for it."""
        if peer.link == "none":
            self.loop.call_soon(self._dial, peer)

    def listen(self, own_addresses: tuple[str, ...], secret: bytes) -> None:
        """Admits TCP connections that prove the secret, and puts the addresses on this node's card."""
        with self._peers_lock:
            if secret not in self.listener.secrets:
                self.listener.secrets.append(secret)
            current = self.card.addresses
            wider = all(map(addresses.is_loopback, current)) and not all(map(addresses.is_loopback, own_addresses))
            if not current or wider:
                port = self.listener.listen_on_tcp(own_addresses)
                self.peers[0].card = dataclasses.replace(self.card, addresses=own_addresses, port=port)

    def note_link(self, peer: Peer) -> None:
        peer.link = "up"
        for greeter in self.greeters:
            greeter(peer)

    def note_crowding(self) -> None:
        """Tells the engine whether the processes that it knows on this machine outnumber their cores."""
        here = {
            (peer.card.host, peer.card.pid): peer.card.cpus
            for peer in self.peers
            if peer.card.machine == self.card.machine and not peer.departure
        }
        cpus = functools.reduce(int.__or__, here.values()).bit_count()
        self.engine.set_crowded(len(here) > min(cpus, self.card.cpu_quota or cpus))

    def on_departure(self, callback: Callable[[Peer], None]) -> Callable[[], None]:
        """Calls back on the mesh's thread when a peer has gone. Returns a function that ends this."""
        self.liveness.callbacks.append(callback)

        def unsubscribe() -> None:
            with contextlib.suppress(ValueError):
                self.liveness.callbacks.remove(callback)

        return unsubscribe

    def tell(self, peer: Peer, fields: dict[str, Any]) -> None:
        """Sends a control message, for `handlers[fields["type"]]` at the peer."""
        self.connect(peer)
        self.engine.send_message(peer.index, _CONTROL_PORT, json.dumps(fields).encode())

    def broadcast(self, fields: dict[str, Any]) -> None:
        """Sends a control message over every link."""
        data = json.dumps(fields).encode()
        for peer in self._linked():
            self.engine.send_message(peer.index, _CONTROL_PORT, data)

    def flood(self, key: str, fields: dict[str, Any]) -> None:
        """Has every process that links lead to, and this one, handle a message. Each handles a key only once.

        Call it on the mesh's thread.
        """
        self._on_control(self.peers[0], {**fields, "flood": key})

    def _linked(self) -> list[Peer]:
        return [peer for peer in self.peers[1:] if peer.link != "none" and not peer.departure]

    def _dial(self, peer: Peer) -> None:
        if peer.link == "none" and not peer.departure:
            peer.link = "dialing"
            self.loop.spawn(links.dial_link(self, peer))

    def _on_events(self) -> None:
        for event in self.engine.take_events():
            try:
                self._on_event(event)
            except Exception:
                _log.exception("shoal: failed to handle a %s event", event.type)

    def _on_event(self, event: Event) -> None:
        peer = self.peers[event.peer]
        if event.type == "control":
            self._on_control(peer, json.loads(event.text))
        elif event.type == "ended":
            self.liveness.on_link_ended(peer, event.text.decode())
        else:
            self._silence.wake()
            for observer in self.observers:
                observer(event)

    def _on_control(self, sender: Peer, fields: dict[str, Any]) -> None:
        if key := fields.get("flood"):
            if key in self._flooded:
                return
            self._flooded[key] = None
            # Passed on before it takes effect, so that nobody hears of the effect first.
            self.broadcast(fields)
        if handler := self.handlers.get(fields["type"]):
            handler(sender, fields)

    def _close(self) -> None:
        error = exits.exception_in_flight()
        patient = not (error or self.failed)
        self.closed = True
        try:
            self._flush(patient)  # the goodbye must not overtake a large message
            self.loop.call(self._say_goodbye, exits.quote(error))
            self._flush(patient)
        finally:
            self.loop.close()
            self.engine.close()

    def _say_goodbye(self, exception: str) -> None:
        del self.listener.services["link"]
        self.broadcast({"type": "goodbye", "exception": exception, "last_words": self.last_words})

    def _flush(self, patient: bool) -> None:
        """A silent peer may come back and need what was sent. It counts as delivered once it is given up."""
        began = time.monotonic()
        while (waited_s := time.monotonic() - began) < (self.liveness.timeout_s if patient else _HASTY_GOODBYE_S):
            silent = {} if patient else self.engine.silences()
            # A peer that has just accepted a link would take its end for a crash.
            states = ("up", "dialing") if waited_s < _DIALING_GOODBYE_S else ("up",)
            peers = [peer for peer in self._linked() if peer.link in states and peer.index not in silent]
            if all(self.engine.delivered(peer.index) for peer in peers):
                return
            time.sleep(0.002)


def _start() -> Node:
    node = Node()
    exits.at_exit(exits.Stage.MESH, _shared.close)
    exits.set_job_threads(node.engine.threads)
    return node


_shared: Shared[Node] = Shared(_start, Node._close)
