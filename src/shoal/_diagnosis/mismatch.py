"""After two ranks have been seen to disagree: finds what each rank called, and the odd one out."""

import asyncio
import time
from collections import Counter

from shoal import _site, _wording
from shoal._diagnosis.groups import TrackedGroup
from shoal._diagnosis.oplog import OpLog, OpRecord
from shoal._diagnosis.reports import Query
from shoal._diagnosis.survey import Surveyor
from shoal._errors import Fault
from shoal._signature import Signature

_WAIT_FOR_LATE_RANKS_S = 0.4
_WAIT_FOR_A_MAJORITY_S = 0.7
_WAIT_FOR_ANSWERS_S = 3.0  # of ranks that may well be there, when they could change who is blamed
_ANSWER_S = 0.3
_OPS_SHOWING_THREADS = 256


async def investigate(surveyor: Surveyor, group: TrackedGroup, own: OpRecord, other: int, send_id: int) -> Fault:
    """`other` is the rank in the group that disagrees, and `send_id` its send if `own` is a recv."""
    log = group.log
    if not own.is_collective:
        return _explain_transfer(log, own, other, await _find_send(surveyor, group, other, send_id))

    ops = {log.rank: own}
    began, answer_s = time.monotonic(), _ANSWER_S
    while not log.fault:
        missing = {rank: peer for rank, peer in enumerate(log.members) if rank not in ops}
        reports = await surveyor.survey(missing.values(), answer_s, Query())
        for rank, peer in missing.items():
            for op in reports[peer.id].pending if peer.id in reports else ():
                if (op.group, op.number) == (own.group, own.number):
                    ops[rank] = op
        if _has_majority(ops, len(log.members)):
            patience_s = _WAIT_FOR_LATE_RANKS_S
        elif len(reports) == sum(not peer.departure for peer in missing.values()):
            patience_s = _WAIT_FOR_A_MAJORITY_S
        else:
            patience_s, answer_s = _WAIT_FOR_ANSWERS_S, 2 * answer_s
        if len(ops) == len(log.members) or time.monotonic() - began > patience_s:
            break
        await asyncio.sleep(0.05)
    return explain_collective(log, other, ops, await find_racing_threads(surveyor, log, ops))


async def find_racing_threads(surveyor: Surveyor, log: OpLog, ops: dict[int, OpRecord]) -> list[str]:
    """The ranks' calls came from different threads, and some rank has used the group from both."""
    ranks = {op.thread: rank for rank, op in ops.items() if op.thread and not op.thread.startswith("shoal-")}
    if len(ranks) > 1:
        peers = [log.members[rank] for rank in ranks.values()]
        for report in (await surveyor.survey(peers, _ANSWER_S, Query(history=_OPS_SHOWING_THREADS))).values():
            used = {op.thread for op in report.history or () if op.group == log.id and op.is_collective}
            if len(racing := sorted(used & ranks.keys())) > 1:
                return racing
    return []


async def _find_send(surveyor: Surveyor, group: TrackedGroup, sender: int, send_id: int) -> OpRecord | None:
    """A small send is over as soon as it is made, and its rank may have left since."""
    reports = await surveyor.survey([group.log.members[sender]], _WAIT_FOR_A_MAJORITY_S, Query(op=send_id))
    sends = [op for report in reports.values() for op in report.history or ()]
    sends += group.left[sender].sends if sender in group.left else []
    return next((op for op in sends if op.id == send_id), None)


def _has_majority(ops: dict[int, OpRecord], size: int) -> bool:
    sides = Counter(op.signature.common() for op in ops.values())
    return len(sides) > 1 and max(sides.values()) > size / 2


def explain_collective(log: OpLog, other: int, ops: dict[int, OpRecord], racing: list[str]) -> Fault:
    sides: dict[Signature, list[int]] = {}
    lines: dict[str, list[int]] = {}
    rows: dict[tuple[str, ...], list[int]] = {}
    for rank, op in sorted(ops.items()):
        sides.setdefault(op.signature.common(), []).append(log.ranks[rank])
        if line := _site.line_of(op.site):
            lines.setdefault(line, []).append(log.ranks[rank])
        rows.setdefault((op.name, op.site, f"in thread {op.thread!r}" * bool(racing)), []).append(log.ranks[rank])
    table = [(_wording.ranks(ranks), *row) for row, ranks in rows.items()]
    if unknown := [log.ranks[rank] for rank in range(len(log.members)) if rank not in ops]:
        table.append((_wording.ranks(unknown), "(not there yet, or too busy to answer)", ""))

    if len(sides) > 1:
        culprits = _wording.minority(list(sides.values()))
        if len({signature.kind for signature in sides}) > 1:
            who = _wording.ranks(culprits) if len(culprits) < len(ops) else "some ranks"
            cure = (
                "Every rank must call the same collectives in the same order. "
                f"Look for a branch that only {who} {'takes' if who.startswith('rank ') else 'take'}."
            )
        else:
            cure = "Every rank must give the same dtype, size, operator and root. Check what differs above."
    elif pairs := _pairs_whose_splits_differ(ops):
        culprits = [log.ranks[rank] for rank in set.intersection(*pairs) or set.union(*pairs)]
        cure = "Each rank must send to another as much as that one expects from it. Check the splits."
    elif len(lines) > 1 and other in ops:
        culprits = _wording.minority(list(lines.values()))
        cure = "With SHOAL_CHECK=lines, every rank must call a collective from the same line. Look for a stray call."
    else:
        culprits = [log.ranks[other]]
        cure = f"Rank {culprits[0]} made another call, and did not say which. `shoal trace` shows it."
    if racing:
        cure = (
            f"The threads {' and '.join(map(repr, racing))} race on this group, so their calls interleave differently "
            "on each rank. Give each thread its own group from dist.new_group(), as dcp.async_save's process_group."
        )
    head = f'the ranks of group "{log.name}" disagree at collective {next(iter(ops.values())).number}'
    return Fault("Mismatch", sorted(culprits), f"{head}\n{_wording.table(table)}\n{cure}")


def _pairs_whose_splits_differ(ops: dict[int, OpRecord]) -> list[set[int]]:
    splits = [(rank, *both) for rank, op in ops.items() if (both := op.signature.splits)]
    return [{a, b} for a, sent, _ in splits for b, _, received in splits if sent[b] != received[a]]


def _explain_transfer(log: OpLog, recv: OpRecord, other: int, send: OpRecord | None) -> Fault:
    sender, receiver = log.ranks[other], log.ranks[log.rank]
    table = [
        (f"rank {sender}", *((send.name, send.site) if send else ("a longer send, or another dtype", ""))),
        (f"rank {receiver}", recv.name, recv.site),
    ]
    text = (
        f'a recv does not fit its send in group "{log.name}"\n{_wording.table(table)}\n'
        "A recv needs its send's dtype, and at least as many elements. Sends with one tag arrive in order."
    )
    return Fault("Mismatch", sorted({sender, receiver}), text)
