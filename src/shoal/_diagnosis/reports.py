"""A rank's report on itself, as JSON, and how to get those of the others. `shoal status` reads the same reports.

Report: id, card, job, rank, command, time_ns, ops_started, threads, groups, pending, silent, departed and parts, and on
request history, stacks and peers. `Reporter.report` shows what each holds. Ranks in it are global ranks.
"""

import asyncio
import contextlib
import sys
import threading
import time
import traceback
from collections import OrderedDict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from shoal._core.engine import ANY_RANK, PENDING, Record
from shoal._diagnosis.channel import Channel
from shoal._mesh.connection import Connection, dial
from shoal._mesh.peer import Peer

if TYPE_CHECKING:
    from shoal._diagnosis.monitor import Monitor

Report = dict[str, Any]
Call = dict[str, Any]

_CLOSED_GROUPS = 256
_STACK_FRAMES = 12
_AT_ONCE = 128


class Reporter:
    def __init__(self, monitor: "Monitor") -> None:
        self.excused: set[int] = set()  # shoal's own threads, while they run no code of the user's
        self._monitor = monitor
        self._node = monitor.node
        self._closed: OrderedDict[int, Channel] = OrderedDict()  # history still speaks of them
        self._node.listener.services["report"] = self._serve

    def remember(self, channel: Channel) -> None:
        self._closed[channel.id] = channel
        if len(self._closed) > _CLOSED_GROUPS:
            self._closed.popitem(last=False)

    def report(self, *, history: int = 0, stacks: bool = False, peers: bool = False) -> Report:
        node, engine, channels = self._node, self._node.engine, self._monitor.channels
        ops_started, pending = engine.ops_started(), engine.pending()
        busy = {record.channel for record in pending}
        names = {thread.native_id: thread.name for thread in threading.enumerate()}
        first = next(iter(channels.values()), None)
        report: Report = {
            "id": node.card.id,
            "card": node.card.to_json(),
            "job": f"{first.job:016x}" if first else None,
            "rank": node.peers[0].rank,
            "command": sys.argv,
            "time_ns": time.time_ns(),
            "ops_started": ops_started,
            # Those that have used a group, and so could yet make a missing call.
            "threads": {
                str(t): names.get(t, "a native thread") for t in engine.threads() if t not in self.excused
            },
            "groups": {str(key): self._group(channel, key in busy) for key, channel in channels.items()},
            "pending": self._calls(pending),
            "silent": {node.peers[index].card.id: seconds for index, seconds in engine.silences().items()},
            "departed": {p.card.id: p.departure.describe() for p in node.liveness.departed if p.departure},
            "parts": {name: reporter() for name, reporter in list(node.reporters.items())},
        }
        if history:
            report["history"] = self._calls(engine.history(history))
        if stacks:
            report["stacks"] = _stacks()
        if peers:
            report["peers"] = [
                {"rank": p.rank, "link": p.link, "card": p.card.to_json()} for p in node.peers[1:]
            ]
        return report

    async def survey(self, peers: Iterable[Peer], timeout_s: float, **wishes: Any) -> dict[str, Report]:
        """The reports of those peers that answer in time, by id."""
        reports: dict[str, Report] = {}
        turns = asyncio.Semaphore(_AT_ONCE)

        async def ask(peer: Peer) -> None:
            if peer.index == 0:
                reports[peer.card.id] = self.report(**wishes)
                return
            local = peer.card.host == self._node.card.host
            with contextlib.suppress(OSError):
                async with asyncio.timeout(timeout_s), turns:
                    with await dial(peer.card, peer.secret, local=local) as connection:
                        reports[peer.card.id] = await request_report(connection, **wishes)

        await asyncio.gather(*(ask(peer) for peer in peers if not peer.departure))
        return reports

    async def _serve(self, connection: Connection, request: dict[str, Any]) -> None:
        await connection.send(self.report(**request["wishes"]))

    def _group(self, channel: Channel, with_members: bool) -> dict[str, Any]:
        started, finished = self._node.engine.counts(channel.id)
        group = {"name": channel.name, "started": started, "finished": finished}
        group["fault"] = channel.fault and f"{channel.fault.kind}: {channel.fault.text}"
        if with_members:
            group["members"] = dict(zip((peer.card.id for peer in channel.peers), channel.ranks, strict=True))
        return group

    def _calls(self, records: list[Record]) -> list[Call]:
        known = {**self._closed, **self._monitor.channels}
        return [to_call(record, known[record.channel]) for record in records if record.channel in known]


async def request_report(connection: Connection, **wishes: Any) -> Report:
    await connection.send({"ask": "report", "wishes": wishes})
    return await connection.receive()


def to_call(record: Record, channel: Channel) -> Call:
    collective = record.type == "collective"
    other = None if collective or record.rank == ANY_RANK else channel.ranks[record.rank]
    name = record.description
    if not collective:
        dtype, _, itemsize = record.description.partition("/")
        side = (
            f"{'to' if record.type == 'send' else 'from'} {'any rank' if other is None else f'rank {other}'}"
        )
        tag = f" tag={record.tag}" if record.tag else ""
        name = f"{record.type} {dtype}[{record.bytes // int(itemsize)}] {side}{tag}"
    return {
        "id": record.id,
        "type": record.type,
        "name": name,
        "channel": str(record.channel),
        "group": channel.name,
        "number": record.number + 1 if collective else None,  # people count from 1
        "peer": other,
        "site": record.site,
        "start_ns": record.start_ns,
        "end_ns": None if record.outcome == PENDING else record.end_ns,
        "failed": record.outcome > 0,
        "idle_s": record.idle_s,
        "waiters": [str(thread) for thread in record.waiters],
    }


def describe(call: Call) -> str:
    name = call["name"] if len(call["name"]) <= 160 else call["name"][:157] + "..."
    return f"{name} (collective {call['number']})" if call["number"] else name


def _stacks() -> dict[str, str]:
    """By thread, the main one first. shoal's own threads are left out."""
    frames = sys._current_frames()
    return {
        thread.name: "".join(traceback.format_stack(frames[thread.ident], _STACK_FRAMES))
        for thread in threading.enumerate()
        if thread.ident in frames and not thread.name.startswith("shoal-")
    }
