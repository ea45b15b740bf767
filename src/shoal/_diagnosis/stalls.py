"""Puts a long wait into words."""

import textwrap
from collections.abc import Mapping, Sequence

from shoal import _wording
from shoal._diagnosis import stacks, waits
from shoal._diagnosis.losses import add_line
from shoal._diagnosis.oplog import OpRecord
from shoal._diagnosis.reports import Report, Reports
from shoal._diagnosis.waits import Wait
from shoal._errors import Fault

_STACKS_SHOWN = 3


class Stall:
    """One of this rank's ops, and the chain of waits behind it."""

    def __init__(self, op: OpRecord, own: Report, reports: Reports) -> None:
        self.op = op
        self.own = own
        self.reports = reports
        self.waits = {member: waits.blocking_waits(report, reports) for member, report in reports.items()}
        self.waits[own.id] = [waits.wait_of(op, own, reports)]
        chain = waits.reachable([own.id], self.waits)
        awaited = {m: rank for member in chain for w in self.waits.get(member, []) for m, rank in w.awaited.items()}
        # Ranks that wait for the same ones belong to the same event.
        beside = {m for m, found in self.waits.items() if any(awaited.keys() & wait.awaited for wait in found)}
        for member, report in reports.items() if op.foreign else ():  # not every wait in a watched group is seen
            if member not in awaited and (same := waits.same_collective(op, report)):
                self.waits[member] = self.waits[member] or [waits.wait_of(same, report, reports)]
                beside.add(member)
        if op.foreign:
            beside |= waits.connected_to(own.id, self.waits).keys()
        self.waiting = {member: self.waits[member] for member in chain | beside if self.waits.get(member)}
        elsewhere = {member: rank for member, rank in awaited.items() if member not in self.waiting}
        self.culprits = elsewhere or awaited

    def timeout(self, waited_s: float) -> Fault:
        for member, rank in self.culprits.items():
            # It is late because it has just given up on another rank, in another group.
            cause = self.reports[member].stopped_by if member in self.reports else None
            if cause and cause.ranks and rank not in cause.ranks and member not in self.waiting:
                line = f'that kept rank {rank} from {self.op.describe()} of group "{self.op.group_name}"'
                return Fault("Timeout", cause.ranks, add_line(cause.text, f"{line} at {self.op.site}"))
        cure = "Find what holds it up, or give the group a longer timeout."
        return Fault("Timeout", sorted(self.culprits.values()), f"{self.explain(waited_s)}\n{cure}")

    def explain(self, waited_s: float) -> str:
        who = _wording.ranks(self.culprits.values()) if self.culprits else "data, although all ranks have entered it"
        head = f'{self.op.describe()} of group "{self.op.group_name}" has waited {waited_s:.3g} s for {who}'
        absent = sorted((rank, member) for member, rank in self.culprits.items() if member not in self.waiting)
        places = [self._whereabouts(member, rank) for rank, member in absent[:_STACKS_SHOWN]]
        if self.op.foreign and not self.culprits:
            places.append(self._below_python())
        return "\n".join([head, table_of(self.waiting, self.reports), *places])

    def is_silent(self, member: str) -> bool:
        return any(member in report.silent for report in self.reports.values())

    def _below_python(self) -> str:
        ops = {_rank_of(self.reports[m]): waits.same_collective(self.op, self.reports[m]) for m in self.waiting}
        if late := [rank for rank, op in ops.items() if op and op.begun is False]:
            where = f"the GPU has not begun it on {_wording.ranks(late)}. Look there for a kernel that does not end"
            return f"The cause lies below Python: {where}."
        return "The cause lies below Python: in the backend, a driver or the network."

    def _whereabouts(self, member: str, rank: int) -> str:
        report = self.reports.get(member)
        if report is None:
            if member in self.own.departed:
                return f"  rank {rank} {self.own.departed[member]}"
            if self.is_silent(member):
                return f"  rank {rank} sends no heartbeats: it is frozen, or its network is down"
            return f"  rank {rank} is alive but does not answer: one of its threads holds the GIL"
        threads = [f"thread {name!r}:\n{stack}" for name, stack in (report.stacks or {}).items()]
        shown = textwrap.indent("".join(threads[:_STACKS_SHOWN]).rstrip(), "    ")
        return f"  rank {rank} ({report.peer.process}) is elsewhere:\n{shown}"


def explain_deadlock(stuck: Mapping[str, list[Wait]], reports: Reports) -> Fault:
    culprits = sorted(_rank_of(reports[member]) for member in waits.in_cycles(stuck))
    head = f"{_wording.ranks(culprits)} {'wait for each other' if len(culprits) > 1 else 'waits for itself'}"
    cure = "Make the ranks reach these calls in one order, or start them with async_op=True, isend or irecv."
    return Fault("Deadlock", culprits, f"{head}\n{table_of(stuck, reports)}\n{cure}")


def add_stacks(fault: Fault, stuck: Mapping[str, list[Wait]], reports: Reports) -> Fault:
    """For a deadlock that no rank will raise, so that no traceback shows where each side is."""
    found = {}
    for member, (wait, *_) in stuck.items():
        own = reports[member].stacks or {}
        found[_rank_of(reports[member])] = own.get(wait.op.thread) or next(iter(own.values()), "")
    sides = stacks.of_sides(found, fault.ranks)
    return Fault(fault.kind, fault.ranks, add_line(fault.text, sides)) if sides else fault


def explain_doubt(members: Sequence[str], reports: Reports, idle_s: float) -> str:
    """Why a cycle that is not proven is only a warning."""
    agents = [(member, agent) for member in members for agent in waits.free_agents(reports[member], idle_s)]
    for member in members:
        ops = [op for op in reports[member].pending if op.has_future and not op.waiters]
        agents += [(member, f"a callback of {op.describe()}") for op in ops]
    if not agents:
        return "A rank that they wait for could yet act, so shoal waits."
    return f"On rank {reports[agents[0][0]].rank}, {agents[0][1]} could yet make the missing call, so shoal waits."


def _rank_of(report: Report) -> int:
    assert report.rank is not None  # as it waits in a group
    return report.rank


def table_of(waiting: Mapping[str, list[Wait]], reports: Reports) -> str:
    rows: dict[tuple[str, str, str], list[int]] = {}
    for member, found in waiting.items():
        for op, awaited, any_will_do in found:
            whom = f"waits for {'any of ' * any_will_do}{_wording.ranks(awaited.values())}" if awaited else ""
            key = (f'{op.describe()} of group "{op.group_name}"', op.site, whom)
            rows.setdefault(key, []).append(_rank_of(reports[member]))
    ordered = sorted(rows.items(), key=lambda row: min(row[1]))
    return _wording.table([(_wording.ranks(ranks), *key) for key, ranks in ordered])
