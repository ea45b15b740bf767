"""A rank's report on itself, as JSON. Other ranks and `shoal status` read it.

`Reporter.report` shows what one holds. Ranks in it are global ranks.
"""

import dataclasses
import os
import sys
import threading
import time
from typing import TYPE_CHECKING, Any

from shoal._core.engine import ANY_RANK, PENDING, Record
from shoal._diagnosis import stacks as thread_stacks
from shoal._diagnosis.channel import Channel
from shoal._mesh.peer import Peer

if TYPE_CHECKING:
    from shoal._diagnosis.monitor import Monitor

Report = dict[str, Any]
Call = dict[str, Any]

_SLACK = 64  # ops that may start while a report is made


class Reporter:
    def __init__(self, monitor: "Monitor") -> None:
        self.excused: set[int] = set()  # shoal's own threads, while they run no code of the user's
        self._monitor = monitor
        self._node = monitor.node

    def report(self, *, history: int = 0, op: int = 0, stacks: bool = False, peers: bool = False) -> Report:
        node, engine, channels = self._node, self._node.engine, self._monitor.channels
        ops_started, pending = engine.ops_started(), engine.pending()
        busy = {record.channel for record in pending}
        names = {thread.native_id: thread.name for thread in threading.enumerate()}
        users = [thread for thread in engine.threads() if thread not in self.excused]
        first = next(iter(channels.values()), None)
        report: Report = {
            "id": node.card.id,
            "card": node.card.to_json(),
            "job": f"{first.job:016x}" if first else None,
            "rank": node.peers[0].rank,
            "command": sys.argv,
            "master": "{MASTER_ADDR}:{MASTER_PORT}".format_map(os.environ) if _has_master() else None,
            "time_ns": time.time_ns(),
            "ops_started": ops_started,
            # Those that have used a group, and so could yet make a missing call.
            "threads": {str(thread): names.get(thread, "a native thread") for thread in users},
            "other_threads": sum(t not in users and not name.startswith("shoal-") for t, name in names.items()),
            "groups": {str(key): self._group(channel, key in busy) for key, channel in channels.items()},
            "pending": _share_idleness(self._calls(pending)),
            "silent": {node.peers[index].card.id: seconds for index, seconds in engine.silences().items()},
            "departed": {p.card.id: p.departure.describe() for p in node.liveness.departed if p.departure},
            "stopped_by": self._fault_of_last_call(),
            "parts": {name: reporter() for name, reporter in list(node.reporters.items())},
        }
        if history:
            report["history"] = self._calls(engine.history(history))
        if op:
            report["op"] = self._calls([r for r in engine.history(max(0, ops_started - op) + _SLACK) if r.id == op])
        if stacks:
            report["stacks"] = thread_stacks.capture()
        if peers:
            report["peers"] = [{"rank": peer.rank, "card": peer.card.to_json()} for peer in self.members()]
        return report

    def members(self) -> list[Peer]:
        """The other processes of the job. Those that have gone count only while a group still has them."""
        grouped = {peer for channel in self._monitor.channels.values() for peer in channel.peers}
        return [peer for peer in self._node.peers[1:] if peer in grouped or not peer.departure]

    def _fault_of_last_call(self) -> dict[str, Any] | None:
        for record in self._node.engine.history(1):
            channel = self._monitor.find(record.channel)
            if record.outcome > 0 and record.id > self._monitor.ops_overcome and channel and channel.fault:
                return dataclasses.asdict(channel.fault)
        return None

    def _group(self, channel: Channel, with_members: bool) -> dict[str, Any]:
        started, finished = self._node.engine.counts(channel.id)
        group = {"name": channel.name, "started": started, "finished": finished}
        group["fault"] = channel.fault and f"{channel.fault.kind}: {channel.fault.text}"
        if with_members:
            group["members"] = dict(zip((peer.card.id for peer in channel.peers), channel.ranks, strict=True))
            group["left"] = [p.card.id for at, p in enumerate(channel.peers) if p.departure or at in channel.left]
        return group

    def _calls(self, records: list[Record]) -> list[Call]:
        return [to_call(record, channel) for record in records if (channel := self._monitor.find(record.channel))]


def to_call(record: Record, channel: Channel) -> Call:
    collective = record.type == "collective"
    other = None if collective or record.rank == ANY_RANK else channel.ranks[record.rank]
    name = record.description
    if not collective:
        dtype, _, itemsize = record.description.partition("/")
        side = f"{'to' if record.type == 'send' else 'from'} {'any rank' if other is None else f'rank {other}'}"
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
        "tag": record.tag,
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


def _share_idleness(calls: list[Call]) -> list[Call]:
    """A collective that is queued behind another has stood still for as long as that one."""
    first: dict[str, Call] = {}
    for call in calls:
        if call["type"] == "collective":
            call["idle_s"] = first.setdefault(call["channel"], call)["idle_s"]
    return calls


def _has_master() -> bool:
    return "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ
