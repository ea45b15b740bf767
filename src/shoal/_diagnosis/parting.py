"""Finds the first collective that the ranks called from different lines.

A stray collective of the right shape pairs with the others' next one, and shifts every later result. Differing lines
are legal, so they are reported only once the job has failed for some other reason.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shoal import _site, _wording
from shoal._diagnosis.groups import TrackedGroup
from shoal._diagnosis.losses import add_line, blames_only_finishers
from shoal._diagnosis.oplog import OpRecord
from shoal._diagnosis.reports import Query
from shoal._diagnosis.survey import Surveyor
from shoal._errors import Fault

_ANSWER_S = 0.3
_ASKED = 256  # members; the first ones of a larger group stand for the rest


class Parting(NamedTuple):
    text: str
    odd: list[int]  # the ranks that left the common path
    shifted: bool  # one side came to the other's line later, as after a stray or a skipped call


async def investigate(surveyor: Surveyor, group: TrackedGroup) -> Parting | None:
    log = group.log
    reports = await surveyor.survey(log.members[:_ASKED], _ANSWER_S, Query(parted=log.id))
    ops = {log.ranks[rank]: leave.parted for rank, leave in group.left.items()}
    for rank, peer in zip(log.ranks, log.members, strict=True):
        if (report := reports.get(peer.id)) and report.history:
            ops[rank] = report.history
    return find(ops)


def add_to(fault: Fault, found: Parting | None, group: TrackedGroup) -> Fault:
    """A rank that has simply run out of calls is not to blame if another rank made one too many."""
    if found is None or found.text in fault.text:  # it may have come with the cause of a rank's leaving
        return fault
    text = add_line(fault.text, found.text)
    if found.shifted and blames_only_finishers(group, fault):
        head = text.rpartition("\n")[0]
        return Fault(
            fault.kind, found.odd, f"{head}\nLook for a stray or a missing call on {_wording.ranks(found.odd)}."
        )
    return Fault(fault.kind, fault.ranks, text)


def find(ops: Mapping[int, Sequence[OpRecord]]) -> Parting | None:
    """`ops` has some consecutive collectives of one group for each global rank, oldest first."""
    calls: dict[int, dict[str, dict[int, OpRecord]]] = {}  # by number, line and rank
    for rank, own in sorted(ops.items()):
        for op in own:
            if op.number and (line := _site.line_of(op.site)):
                calls.setdefault(op.number, {}).setdefault(line, {})[rank] = op
    number = min((number for number, lines in calls.items() if len(lines) > 1), default=None)
    if number is None:
        return None
    sides = calls[number]
    if len({op.signature.common() for ranks in sides.values() for op in ranks.values() if op.foreign}) > 1:
        return None  # a watched backend has let a mismatch pass, which has its own message
    later = [(line, ranks) for at, lines in calls.items() if at > number for line, ranks in lines.items()]
    shared = {line for line, ranks in later if line in sides and ranks.keys() - sides[line].keys()}
    if number == 1 and not shared:  # they had never agreed, as in a program whose ranks have roles
        return None
    strays = [rank for line, ranks in sides.items() if line not in shared for rank in ranks]
    odd = sorted(strays) if shared and strays else _wording.minority([list(ranks) for ranks in sides.values()])
    rows = [(ranks, next(iter(ranks.values()))) for ranks in sides.values()]
    rows.sort(key=lambda row: min(row[0]) not in odd)
    table = _wording.table([("", _wording.ranks(ranks), op.name, op.site) for ranks, op in rows])
    head = f'the ranks\' lines first parted at collective {number} of group "{rows[0][1].group_name}"'
    return Parting(f"{head}{', so results from there on may be wrong' * bool(shared)}:\n{table}", odd, bool(shared))
