"""This process's place in the mesh: it puts the engine, the listener and the table of peers together."""

import contextlib
import functools
import logging
import math
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec

from shoal import _host, _settings, _site
from shoal._core.engine import Engine, Event, set_site_rules
from shoal._errors import Fault, PeerLost, with_culprits
from shoal._lifecycle import exits
from shoal._lifecycle.shared import Shared
from shoal._mesh.control import Control
from shoal._mesh.links import LinkRequest, Links
from shoal._mesh.listener import Listener
from shoal._mesh.liveness import Goodbye, Liveness
from shoal._mesh.loop import Loop
from shoal._mesh.peer import Departure, Peer, PeerInfo, PeerTable
from shoal._mesh.recent import Recent
from shoal._mesh.silence import SilenceWatch
from shoal._net import addresses

_GOODBYE_NOTES = 64
_HASTY_GOODBYE_S = 2.0
_DIALING_GOODBYE_S = 1.0

_log = logging.getLogger("shoal")


class JoinProgress(msgspec.Struct):
    """What `shoal status` shows of a process that is still joining its job."""

    job: str
    rank: int
    missing: list[int]  # only rank 0 knows
    site: str


class Node:
    """One for each process, shared by all groups and RPC, and closed when the last of them releases it."""

    def __init__(self) -> None:
        _settings.check()
        quota = _host.cpu_quota()
        info = PeerInfo(
            id=secrets.token_hex(16),
            host=_host.identity(),
            hostname=socket.gethostname(),
            pid=os.getpid(),
            cpus=sum(1 << cpu for cpu in _host.cpus()),
            cpu_quota=quota if math.isfinite(quota) else None,
            numa_node=_host.numa_node(),
            shares_memory=_settings.transport() == "auto",
        )
        set_site_rules(_site.is_users, _site.of_caller)
        with contextlib.ExitStack() as on_failure:
            self.engine = Engine()
            on_failure.callback(self.engine.close)
            self.loop = Loop()
            on_failure.callback(self.loop.close)
            self.listener = Listener(self.loop, info.id)
            on_failure.pop_all()
        self.peers = PeerTable(info, self.engine.add_peer)
        self.me = self.peers.me
        self.control = Control(self.engine, self.peers)
        self.liveness = Liveness(self.engine, self.peers, self.control)
        self.links = Links(self.engine, self.loop, self.peers, self.liveness)
        self.connect = self.links.connect
        self.listener.serve(LinkRequest, self.links.accept)
        self.closed = False
        self.failed = False  # after an error, leaving does not wait for peers that are silent
        self.goodbye_notes: Recent[int, Any] = Recent(_GOODBYE_NOTES)  # records that go out with the goodbye
        self.join_progress: Callable[[], JoinProgress] | None = None  # while this process is in a join
        self.on_op_event: list[Callable[[Event], None]] = []  # mismatches and stalls, on the mesh's thread
        self._silence = SilenceWatch(self.engine, self.loop, self.peers, self.control, self.liveness)
        self._listening = threading.Lock()
        self.loop.on_readable(self.engine.events_fd, self._on_events)

    @staticmethod
    def acquire() -> "Node":
        return _shared.acquire()

    def release(self) -> None:
        _shared.release(self)

    @property
    def users(self) -> int:
        """How many have acquired it."""
        return _shared.users

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one that made the node."""
        return self.me.info.pid != os.getpid()

    def listen(self, own_addresses: tuple[str, ...], secret: bytes) -> None:
        """Admits TCP connections that prove the secret, and adds the addresses to this process's `PeerInfo`."""
        with self._listening:
            if secret not in self.listener.secrets:
                self.listener.secrets.append(secret)
            current = self.me.info.addresses
            wider = all(map(addresses.is_loopback, current)) and not all(map(addresses.is_loopback, own_addresses))
            if not current or wider:
                port = self.listener.listen_on_tcp(own_addresses)
                self.me.info = msgspec.structs.replace(self.me.info, addresses=own_addresses, port=port)

    def set_host(self, host: str) -> None:
        """For a process that has found its own `_host.identity` to be ambiguous."""
        with self._listening:
            self.me.info = msgspec.structs.replace(self.me.info, host=host)

    def update_crowding(self) -> None:
        """Tells the engine whether the processes that it knows on this machine outnumber their cores."""
        own = self.me.info
        here = {
            (peer.info.host, peer.info.pid): peer.info.cpus
            for peer in self.peers
            if peer.info.machine == own.machine and not peer.departure
        }
        cpus = functools.reduce(int.__or__, here.values()).bit_count()
        self.engine.set_crowded(len(here) > min(cpus, own.cpu_quota or cpus))

    def on_departure(self, callback: Callable[[Peer], None]) -> Callable[[], None]:
        """Calls back on the mesh's thread when a peer has gone. Returns a function that unsubscribes."""
        self.liveness.on_departure.append(callback)

        def unsubscribe() -> None:
            with contextlib.suppress(ValueError):
                self.liveness.on_departure.remove(callback)

        return unsubscribe

    def send(self, peer: Peer, message: object) -> None:
        """Sends a control message, and dials the peer if there is no link yet."""
        self.connect(peer)
        self.control.send(peer, message)

    def _on_events(self) -> None:
        for event in self.engine.take_events():
            try:
                self._on_event(event)
            except Exception:
                _log.exception("shoal: failed to handle a %s event", event.type)

    def _on_event(self, event: Event) -> None:
        peer = self.peers[event.peer]
        if event.type == "control":
            self.control.receive(peer, event.text)
        elif event.type == "ended":
            self.liveness.record(peer, Departure("died", event.text.decode()))
        else:
            self._silence.wake()
            for callback in self.on_op_event:
                callback(event)

    def close(self) -> None:
        """Only for a node that does not come from `acquire`."""
        error = exits.exception_in_flight()
        patient = not (error or self.failed or self.liveness.may_wait_for_ever())
        self.closed = True
        try:
            self._flush(patient)  # the goodbye must not overtake a large message
            self.loop.call(self._say_goodbye, error)
            self._flush(patient)
        finally:
            self.loop.close()
            self.engine.close()

    def _say_goodbye(self, error: BaseException | None) -> None:
        self.listener.stop_serving(LinkRequest)
        lost = (each for each in with_culprits(error) if isinstance(each, PeerLost) and not each._overcome)
        cause = next(map(Fault.of, lost), None)
        departure = Departure("raised" if error else "exited", exits.quote(error), dict(self.goodbye_notes), cause)
        self.control.broadcast(Goodbye(self.me.id, departure))

    def _flush(self, patient: bool) -> None:
        """Waits until what was sent has arrived. With `patient`, also at silent peers, until they count as lost."""
        began = time.monotonic()
        while (waited_s := time.monotonic() - began) < (self.liveness.timeout_s if patient else _HASTY_GOODBYE_S):
            silent = {} if patient else self.engine.silences()
            # A peer that has just accepted a link would take its end for a crash.
            states = ("up", "dialing") if waited_s < _DIALING_GOODBYE_S else ("up",)
            peers = [peer for peer in self.peers.linked() if peer.link in states and peer.index not in silent]
            if all(self.engine.delivered(peer.index) for peer in peers):
                return
            time.sleep(0.002)


def _start() -> Node:
    node = Node()
    exits.at_exit(exits.Stage.MESH, _shared.close)
    exits.set_job_threads(node.engine.threads)
    return node


_shared: Shared[Node] = Shared(_start, Node.close)
