"""After the engine has seen two ranks disagree: finds out what each rank called, and who is the odd one out."""

import asyncio
import json
import re
import time

from shoal import _wording
from shoal._core.engine import Record
from shoal._diagnosis.channel import Channel, Fault
from shoal._diagnosis.reports import Call, Report, to_call
from shoal._diagnosis.trace import RECENT_OPS

_WAIT_FOR_LATE_RANKS_S = 0.4
_ANSWER_S = 0.3
_SPLITS = re.compile(r" sends (\[.*?\]) receives (\[.*?\])$")


async def investigate(channel: Channel, record: Record, other: int, send_id: int) -> Fault:
    """`other` is the rank in the group that disagrees, and `send_id` its send if the record is a recv."""
    own = to_call(record, channel)
    survey = channel.monitor.reporter.survey
    if record.type == "recv":
        reports = await survey([channel.peers[other]], _ANSWER_S, history=RECENT_OPS)
        sends = [call for report in reports.values() for call in report["history"] if call["id"] == send_id]
        return _explain_transfer(channel, own, other, sends[0] if sends else None)

    calls = {channel.rank: own}
    deadline = time.monotonic() + _WAIT_FOR_LATE_RANKS_S
    while not channel.fault:
        missing = {rank: peer for rank, peer in enumerate(channel.peers) if rank not in calls}
        reports = await survey(missing.values(), _ANSWER_S, history=8)
        for rank, peer in missing.items():
            if call := _find(reports.get(peer.card.id), own):
                calls[rank] = call
        if len(calls) == len(channel.peers) or time.monotonic() > deadline:
            break
        await asyncio.sleep(0.05)
    return _explain_collective(channel, own, other, calls)


def _find(report: Report | None, own: Call) -> Call | None:
    calls = [*report["pending"], *report["history"]] if report else []
    return next((c for c in calls if (c["channel"], c["number"]) == (own["channel"], own["number"])), None)


def _explain_collective(channel: Channel, own: Call, other: int, calls: dict[int, Call]) -> Fault:
    sides: dict[str, list[int]] = {}
    rows: dict[tuple[str, str], list[int]] = {}
    for rank, call in sorted(calls.items()):
        sides.setdefault(_SPLITS.sub("", call["name"]), []).append(channel.ranks[rank])
        rows.setdefault((call["name"], call["site"]), []).append(channel.ranks[rank])
    table = [(_wording.ranks(ranks), name, site) for (name, site), ranks in rows.items()]
    if unknown := [channel.ranks[rank] for rank in range(len(channel.peers)) if rank not in calls]:
        table.append((_wording.ranks(unknown), "(not there yet, or too busy to answer)", ""))

    if len(sides) > 1:
        culprits = _wording.minority(list(sides.values()))
        if len({name.split()[0] for name in sides}) > 1:
            who = _wording.ranks(culprits) if len(culprits) < len(calls) else "some ranks"
            cure = f"Every rank must call the same collectives in the same order. Look for a branch only on {who}."
        else:
            cure = "Every rank must give the same dtype, size, operator and root. Check what differs above."
    elif pairs := _misfit_pairs(calls):
        culprits = [channel.ranks[rank] for rank in set.intersection(*pairs) or set.union(*pairs)]
        cure = "What each rank sends to another must be as long as what that one expects from it. Check the splits."
    else:
        culprits = [channel.ranks[other]]
        cure = f"Rank {culprits[0]} made another call, and did not say which. `shoal trace` shows it."
    head = f'the ranks of group "{channel.name}" disagree at collective {own["number"]}'
    return Fault("Mismatch", sorted(culprits), f"{head}\n{_wording.table(table)}\n{cure}")


def _misfit_pairs(calls: dict[int, Call]) -> list[set[int]]:
    matches = {rank: _SPLITS.search(call["name"]) for rank, call in calls.items()}
    splits = {rank: [json.loads(part) for part in match.groups()] for rank, match in matches.items() if match}
    return [{a, b} for a in splits for b in splits if splits[a][0][b] != splits[b][1][a]]


def _explain_transfer(channel: Channel, recv: Call, other: int, send: Call | None) -> Fault:
    sender, receiver = channel.ranks[other], channel.ranks[channel.rank]
    table = [
        (
            f"rank {sender}",
            *((send["name"], send["site"]) if send else ("a longer send, or another dtype", "")),
        ),
        (f"rank {receiver}", recv["name"], recv["site"]),
    ]
    text = (
        f'a recv does not fit its send in group "{channel.name}"\n{_wording.table(table)}\n'
        "A recv needs the dtype of its send, and at least as many elements. Sends with one tag arrive in order."
    )
    return Fault("Mismatch", sorted({sender, receiver}), text)
