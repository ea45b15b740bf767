"""Decides when a channel has failed, and makes all its members fail for the same reason."""

import asyncio
import dataclasses
import logging
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from shoal import _errors
from shoal._core.engine import Event, Record
from shoal._diagnosis import losses, mismatch, trace
from shoal._diagnosis.channel import FAILED, Channel, Leave
from shoal._diagnosis.reports import Reporter, to_call
from shoal._diagnosis.survey import Surveyor
from shoal._diagnosis.watchdog import Watchdog
from shoal._errors import Fault
from shoal._lifecycle import exits
from shoal._mesh.node import Node
from shoal._mesh.peer import Peer
from shoal._mesh.recent import Recent

_REMEMBERED = 4096
_CLOSED_CHANNELS = 256
_LAST_SENDS = 16
_SETTLE_S = 0.03
_MAX_SETTLE_S = 0.5

_log = logging.getLogger("shoal")
_monitors: "weakref.WeakKeyDictionary[Node, weakref.ref[Monitor]]" = weakref.WeakKeyDictionary()
_monitors_lock = threading.Lock()


class Monitor:
    """One for each node. It runs on the mesh's thread, but for `of`, `open`, `close` and making a call's error."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.channels: dict[int, Channel] = {}
        self.ops_overcome = 0  # how many had started at the last regroup
        self.reporter = Reporter(self)
        self.surveyor = Surveyor(node, self.reporter)
        self.watchdog = Watchdog(self)
        self._closed: Recent[int, Channel] = Recent(_CLOSED_CHANNELS)  # history still speaks of them
        self._early: Recent[int, list[tuple[Peer, dict[str, Any]]]] = Recent(_REMEMBERED)  # unopened channels
        self._warned: Recent[str, None] = Recent(_REMEMBERED)
        self._traced: set[int] = set()  # jobs
        self._last_raised: tuple[int, Fault] | None = None  # with the number of ops started until then
        node.handlers.update(fault=self._on_news, left=self._on_news, warning=self._on_warning)
        node.observers.append(self._on_event)
        node.greeters.append(self._on_link)
        node.on_departure(self._on_departure)

    @classmethod
    def of(cls, node: Node) -> "Monitor":
        with _monitors_lock:
            monitor = _monitors[node]() if node in _monitors else None
            if monitor is None:
                monitor = Monitor(node)  # the node's handlers keep it alive
                _monitors[node] = weakref.ref(monitor)
            return monitor

    def open(self, channel: Channel) -> None:
        self.node.engine.open_channel(channel.id, [peer.index for peer in channel.peers])
        self.node.loop.call(self._register, channel)

    def close(self, channel: Channel, error: BaseException | None) -> None:
        def close() -> None:
            self.leave(channel, error, False)
            self.node.engine.close_channel(channel.id)
            self._closed[channel.id] = self.channels.pop(channel.id)
            if isinstance(error, Exception) and len(channel.peers) > 1:
                self._leave_trace(channel)

        if not self.node.closed:
            self.node.loop.call(close)

    def find(self, channel_id: int) -> Channel | None:
        """A channel that is open, or was lately."""
        return self.channels.get(channel_id) or self._closed.get(channel_id)

    def leave(self, channel: Channel, error: BaseException | None, aborted: bool) -> None:
        if channel.rank in channel.left:
            return
        engine = self.node.engine
        sends = [r for r in engine.history(_LAST_SENDS) if r.type == "send" and r.channel == channel.id]
        leave = channel.left[channel.rank] = Leave(
            engine.counts(channel.id)[1],
            exits.quote(error),
            aborted,
            self._cause_of_leaving(error),
            [to_call(record, channel) for record in sends],
        )
        self.node.last_words[str(channel.id)] = dataclasses.asdict(leave)
        self._tell_left(channel, [peer for peer in channel.peers if peer.index and peer.link == "up"])

    def hand_out(self, channel: Channel, fault: Fault) -> _errors.Error:
        """The error for a call. A fault that no call runs into has failed nothing, and leaves no trace."""
        if fault.ranks:
            self._last_raised = (self.node.engine.ops_started(), fault)
            if channel.job not in self._traced:
                self.node.loop.call_soon(self._leave_trace, channel)
        return fault.error()

    def overcome(self, error: BaseException | None) -> None:
        """The job goes on, perhaps with other ranks: no fault so far explains a later one, nor does this error."""
        self.ops_overcome = self.node.engine.ops_started()
        self._last_raised = None
        for found in _with_culprits(error):
            found._overcome = True

    def fail(self, channel: Channel, fault: Fault) -> None:
        """Fails the channel on all its members. The first fault stands."""
        if not channel.fault:
            self.spread(channel.id, fault)

    def spread(self, channel_id: int, fault: Fault) -> None:
        """The same, for a channel that this rank need not be in."""
        news = {"type": "fault", "channel": channel_id, **dataclasses.asdict(fault)}
        self.node.flood(f"fault {channel_id}", news)

    def warn(self, speaker: Peer, key: str, text: str) -> None:
        """Has one rank log a warning, however many ranks come to the same one."""
        self.node.tell(speaker, {"type": "warning", "key": key, "text": text})

    def explain_absence(self, channel: Channel, rank: int) -> Fault:
        return losses.explain(channel, rank)

    def _cause_of_leaving(self, error: BaseException | None) -> Fault | None:
        """One of shoal's errors that is on its way up, or that was caught with no call made since."""
        if self._last_raised and self._last_raised[0] == self.node.engine.ops_started():
            return self._last_raised[1]
        return next((Fault.of(found) for found in _with_culprits(error) if not found._overcome), None)

    def _tell_left(self, channel: Channel, peers: Sequence[Peer]) -> None:
        news = {
            "type": "left",
            "channel": channel.id,
            "leave": dataclasses.asdict(channel.left[channel.rank]),
        }
        for peer in peers:
            self.node.tell(peer, news)

    def _on_link(self, peer: Peer) -> None:
        for channel in (*self._closed.values(), *self.channels.values()):
            if channel.rank in channel.left and peer in channel.peers:
                self._tell_left(channel, [peer])

    def _register(self, channel: Channel) -> None:
        self.channels[channel.id] = channel
        for sender, fields in self._early.pop(channel.id, []):
            self._on_news(sender, fields)
        for peer in self.node.liveness.departed:
            self._read_last_words(channel, peer)
        if fault := losses.find_crash(channel):
            self.fail(channel, fault)

    def _read_last_words(self, channel: Channel, peer: Peer) -> None:
        if peer.departure and (fields := peer.departure.last_words.get(str(channel.id))):
            channel.left.setdefault(channel.peers.index(peer), Leave.from_json(fields))

    def _on_news(self, sender: Peer, fields: dict[str, Any]) -> None:
        channel = self.channels.get(fields["channel"])
        if channel is None:
            if fields["channel"] not in self._closed:
                self._early[fields["channel"]] = [*self._early.get(fields["channel"], []), (sender, fields)]
        elif fields["type"] == "left":
            channel.left[channel.peers.index(sender)] = Leave.from_json(fields["leave"])
            self.watchdog.wake()
        elif not channel.fault:
            text = fields["text"]
            if fields["kind"] == "PeerLost":
                text = losses.add_own_call(channel, text, self._pending(channel))
            channel.fault = Fault(fields["kind"], fields["ranks"], text)
            self.node.failed = True
            self.node.engine.fail_channel(channel.id, FAILED)

    def _on_warning(self, _: Peer, fields: dict[str, Any]) -> None:
        if fields["key"] not in self._warned:
            self._warned[fields["key"]] = None
            _log.warning("shoal: %s", fields["text"])

    def _on_event(self, event: Event) -> None:
        if event.type == "attention":
            return self.watchdog.wake()
        for record in self.node.engine.pending():
            if record.id == event.op and (channel := self.channels.get(record.channel)) and not channel.disputed:
                channel.disputed = True
                self.node.loop.spawn(self._investigate(channel, record, event))

    async def _investigate(self, channel: Channel, record: Record, event: Event) -> None:
        other = channel.peers.index(self.node.peers[event.peer])
        try:
            self.fail(channel, await mismatch.investigate(channel, record, other, event.number))
        finally:
            channel.disputed = False

    def _on_departure(self, peer: Peer) -> None:
        assert peer.departure is not None
        self.watchdog.wake()
        for channel in list(self.channels.values()):
            self._read_last_words(channel, peer)
            if not peer.departure.orderly and peer in channel.peers and not channel.fault:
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

    def _leave_trace(self, channel: Channel) -> None:
        if channel.job not in self._traced:
            self._traced.add(channel.job)
            trace.leave_behind(channel.job, self.reporter.report(history=trace.RECENT_OPS))


def _with_culprits(error: BaseException | None) -> Iterator[_errors.RankError]:
    """Those of an exception and its causes that name ranks."""
    seen = set()
    while error and id(error) not in seen:
        if isinstance(error, _errors.RankError) and error.ranks:
            yield error
        seen.add(id(error))
        error = error.__cause__ or error.__context__
