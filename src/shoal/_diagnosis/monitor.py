"""Watches this process's channels, decides when one has failed, and makes all members fail for the same reason."""

import asyncio
import dataclasses
import logging
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import Any

from shoal._core.engine import Event, Record
from shoal._diagnosis import losses, mismatch, trace
from shoal._diagnosis.channel import FAILED, Channel, Fault, Leave
from shoal._diagnosis.reports import Reporter
from shoal._diagnosis.watchdog import Watchdog
from shoal._mesh.node import Node
from shoal._mesh.peer import Peer

_REMEMBERED = 4096
_SETTLE_S = 0.03
_MAX_SETTLE_S = 0.5

_log = logging.getLogger("shoal")
_monitors: "weakref.WeakKeyDictionary[Node, weakref.ref[Monitor]]" = weakref.WeakKeyDictionary()
_monitors_lock = threading.Lock()


class Monitor:
    """One for each node. Apart from `of`, `open` and `close`, it runs on the mesh's thread."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.channels: dict[int, Channel] = {}
        self.faults: deque[Fault] = deque(maxlen=64)  # the last ones heard of, of any group of the job
        self.reporter = Reporter(self)
        self.watchdog = Watchdog(self)
        self._early: OrderedDict[int, list[tuple[Peer, dict[str, Any]]]] = (
            OrderedDict()
        )  # for unopened channels
        self._seen: OrderedDict[str, None] = OrderedDict()
        self._traced: set[int] = set()
        node.handlers.update(fault=self._on_news, left=self._on_news, warning=self._on_warning)
        node.observers.append(self._on_event)
        node.on_departure(self._on_departure)

    @classmethod
    def of(cls, node: Node) -> "Monitor":
        with _monitors_lock:
            monitor = _monitors[node]() if node in _monitors else None
            if monitor is None:
                monitor = Monitor(node)  # the node's handlers keep it alive
                _monitors[node] = weakref.ref(monitor)
            return monitor

    def open(
        self,
        channel_id: int,
        job: int,
        name: str,
        peers: Sequence[Peer],
        ranks: Sequence[int],
        timeout_s: float,
    ) -> Channel:
        """All members give the same id, and no other channel ever has it."""
        channel = Channel(self, channel_id, job, name, peers, ranks, timeout_s)
        self.node.engine.open_channel(channel_id, [peer.index for peer in peers])
        self.node.loop.call(self._register, channel)
        return channel

    def close(self, channel: Channel, exception: str) -> None:
        def close() -> None:
            self.leave(channel, exception, False)
            self.node.engine.close_channel(channel.id)
            self.reporter.remember(self.channels.pop(channel.id))

        if not self.node.closed:
            self.node.loop.call(close)

    def leave(self, channel: Channel, exception: str, aborted: bool) -> None:
        if channel.rank in channel.left:
            return
        leave = channel.left[channel.rank] = Leave(self.node.engine.counts(channel.id)[1], exception, aborted)
        for peer in channel.peers:
            if peer.index and peer.link != "none" and not peer.departure:
                self.node.tell(peer, {"type": "left", "channel": channel.id, **dataclasses.asdict(leave)})

    def fail(self, channel: Channel, fault: Fault) -> None:
        """Fails the channel on all its members. The first fault stands."""
        if not channel.fault:
            self.spread(channel.id, fault)

    def spread(self, channel_id: int, fault: Fault) -> None:
        """The same, for a channel that this rank need not be in."""
        self._on_news(
            self.node.peers[0], {"type": "fault", "channel": channel_id, **dataclasses.asdict(fault)}
        )

    def warn(self, speaker: Peer, key: str, text: str) -> None:
        """Has one rank log a warning, however many ranks come to the same one."""
        self.node.tell(speaker, {"type": "warning", "key": key, "text": text})

    def explain_absence(self, channel: Channel, rank: int) -> Fault:
        return losses.explain(channel, rank)

    def _register(self, channel: Channel) -> None:
        self.channels[channel.id] = channel
        for sender, fields in self._early.pop(channel.id, []):
            self._apply(channel, sender, fields)
        if fault := losses.find_crash(channel):
            self.fail(channel, fault)

    def _on_news(self, sender: Peer, fields: dict[str, Any]) -> None:
        if fields["type"] == "fault":
            if not self._is_new(f"fault {fields['channel']}"):
                return
            # Passed on before it is raised, so that no rank hears of a neighbour's exit first.
            self.node.broadcast(fields)
            self.faults.append(Fault(fields["kind"], fields["ranks"], fields["text"]))
        if channel := self.channels.get(fields["channel"]):
            return self._apply(channel, sender, fields)
        self._early.setdefault(fields["channel"], []).append((sender, fields))
        if len(self._early) > _REMEMBERED:
            self._early.popitem(last=False)

    def _apply(self, channel: Channel, sender: Peer, fields: dict[str, Any]) -> None:
        if fields["type"] == "left":
            leave = Leave(fields["finished"], fields["exception"], fields["aborted"])
            channel.left[channel.peers.index(sender)] = leave
            self.watchdog.wake()
        elif not channel.fault:
            text = fields["text"]
            if fields["kind"] == "PeerLost":
                text = losses.add_own_call(channel, text, self._pending(channel))
            channel.fault = Fault(fields["kind"], fields["ranks"], text)
            self.node.engine.fail_channel(channel.id, FAILED)
            self._leave_trace(channel)

    def _on_warning(self, _: Peer, fields: dict[str, Any]) -> None:
        if self._is_new(fields["key"]):
            _log.warning("shoal: %s", fields["text"])

    def _on_event(self, event: Event) -> None:
        if event.type == "attention":
            return self.watchdog.wake()
        for record in self.node.engine.pending():
            if record.id == event.op and (channel := self.channels.get(record.channel)):
                self.node.loop.spawn(self._investigate(channel, record, event))

    async def _investigate(self, channel: Channel, record: Record, event: Event) -> None:
        other = channel.peers.index(self.node.peers[event.peer])
        self.fail(channel, await mismatch.investigate(channel, record, other, event.number))

    def _on_departure(self, peer: Peer) -> None:
        self.watchdog.wake()
        if peer.departure and not peer.departure.orderly:
            for channel in list(self.channels.values()):
                if peer in channel.peers and not channel.fault:
                    self.node.loop.spawn(self._fail_for_crash(channel))

    async def _fail_for_crash(self, channel: Channel) -> None:
        """The dead rank may have done its part in the present collective: let that finish if it can."""
        for _ in range(round(_MAX_SETTLE_S / _SETTLE_S)):
            await asyncio.sleep(_SETTLE_S)
            if all(record.idle_s > 0 for record in self._pending(channel)[:1]):
                break
        if not channel.closed and (fault := losses.find_crash(channel)):
            self.fail(channel, fault)

    def _pending(self, channel: Channel) -> list[Record]:
        return [record for record in self.node.engine.pending() if record.channel == channel.id]

    def _is_new(self, key: str) -> bool:
        if key in self._seen:
            return False
        self._seen[key] = None
        if len(self._seen) > _REMEMBERED:
            self._seen.popitem(last=False)
        return True

    def _leave_trace(self, channel: Channel) -> None:
        if channel.job not in self._traced:
            self._traced.add(channel.job)
            trace.leave_behind(channel.job, self.reporter.report(history=trace.RECENT_OPS))
