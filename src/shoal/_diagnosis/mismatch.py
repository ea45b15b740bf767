"""After the engine has seen two ranks disagree: finds what each rank called, and the odd one out."""

import asyncio
import json
import re
import time
from collections import Counter

from shoal import _wording
from shoal._core.engine import Record
from shoal._diagnosis.channel import Channel
from shoal._diagnosis.reports import Call, Report, to_call
from shoal._errors import Fault

_WAIT_FOR_LATE_RANKS_S = 0.4
_WAIT_FOR_A_MAJORITY_S = 0.7
_WAIT_FOR_ANSWERS_S = 3.0  # of ranks that may well be there, when they could change who is blamed
_ANSWER_S = 0.3
_SPLITS = re.compile(r" sends (\[.*?\]) receives (\[.*?\])$")


async def investigate(channel: Channel, record: Record, other: int, send_id: int) -> Fault:
    """`other` is the rank in the group that disagrees, and `send_id` its send if the record is a recv."""
    own = to_call(record, channel)
    if record.type == "recv":
        return _explain_transfer(channel, own, other, await _find_send(channel, other, send_id))

    calls = {channel.rank: own}
    began, answer_s = time.monotonic(), _ANSWER_S
    while not channel.fault:
        missing = {rank: peer for rank, peer in enumerate(channel.peers) if rank not in calls}
        reports = await channel.monitor.surveyor.survey(missing.values(), answer_s)
        for rank, peer in missing.items():
            if call := _find(reports.get(peer.card.id), own):
                calls[rank] = call
        if _has_majority(calls, len(channel.peers)):
            patience_s = _WAIT_FOR_LATE_RANKS_S
        elif len(reports) == sum(not peer.departure for peer in missing.values()):
            patience_s = _WAIT_FOR_A_MAJORITY_S
        else:
            patience_s, answer_s = _WAIT_FOR_ANSWERS_S, 2 * answer_s
        if len(calls) == len(channel.peers) or time.monotonic() - began > patience_s:
            break
        await asyncio.sleep(0.05)
    return _explain_collective(channel, own, other, calls)


async def _find_send(channel: Channel, sender: int, send_id: int) -> Call | None:
    """A small send is over as soon as it is made, and its rank may have left since."""
    reports = await channel.monitor.surveyor.survey([channel.peers[sender]], _WAIT_FOR_A_MAJORITY_S, op=send_id)
    calls = [call for report in reports.values() for call in report["op"]]
    calls += channel.left[sender].sends if sender in channel.left else []
    return next((call for call in calls if call["id"] == send_id), None)


def _has_majority(calls: dict[int, Call], size: int) -> bool:
    sides = Counter(_SPLITS.sub("", call["name"]) for call in calls.values())
    return len(sides) > 1 and max(sides.values()) > size / 2


def _find(report: Report | None, own: Call) -> Call | None:
    calls = report["pending"] if report else []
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
            cure = (
                "Every rank must call the same collectives in the same order. "
                f"Look for a branch that only {who} {'takes' if who.startswith('rank ') else 'take'}."
            )
        else:
            cure = "Every rank must give the same dtype, size, operator and root. Check what differs above."
    elif pairs := _misfit_pairs(calls):
        culprits = [channel.ranks[rank] for rank in set.intersection(*pairs) or set.union(*pairs)]
        cure = "Each rank must send to another as much as that one expects from it. Check the splits."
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
        "A recv needs its send's dtype, and at least as many elements. Sends with one tag arrive in order."
    )
    return Fault("Mismatch", sorted({sender, receiver}), text)
