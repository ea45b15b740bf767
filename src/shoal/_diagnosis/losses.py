"""Says which ops can no longer finish because a member has gone, and why."""

from shoal import _wording
from shoal._core.engine import ANY_RANK, Record
from shoal._diagnosis.channel import Channel
from shoal._diagnosis.reports import describe, to_call
from shoal._errors import Fault

_CURES = {
    "died": "Read its output, and look for the out-of-memory killer in that host's log (dmesg).",
    "silent": "If such pauses are expected, raise SHOAL_PEER_TIMEOUT.",
    "unreachable": "`shoal doctor` can test the link.",
    "raised": "The cause is in that rank's traceback.",
    "exited": "Every rank must make the same calls. Look for a loop that ends early, as with uneven data.",
}


def find_crash(channel: Channel) -> Fault | None:
    """A member that went without a word fails the whole channel, needed or not."""
    if expelled := channel.node.liveness.expelled:
        own = channel.ranks[channel.rank]
        return Fault("PeerLost", [own], f"the other ranks gave this one up: rank {own} {expelled.describe()}")
    crashed = [
        (channel.peers.index(peer), peer.departure)
        for peer in channel.node.liveness.departed
        if peer.departure and not peer.departure.orderly and peer in channel.peers
    ]
    crashed = [(rank, departure) for rank, departure in crashed if rank not in channel.left]
    if not crashed:
        return None
    if failed := [rank for rank, leave in channel.left.items() if leave.failed and rank != channel.rank]:
        return explain(channel, failed[0])  # a launcher kills the rest when one rank fails
    first, departure = crashed[0]
    fault = explain(channel, first)
    # A host that drops off the network takes all its ranks with it.
    silent = [channel.ranks[rank] for rank, other in crashed if other.kind == "silent"]
    if departure.kind != "silent" or len(silent) == 1:
        return fault
    return Fault(fault.kind, silent, add_line(fault.text, f"silent too: {_wording.ranks(silent[1:])}"))


def find_absentee(channel: Channel, record: Record) -> int | None:
    """A member that has left, and without which this stalled op cannot finish."""
    gone = {rank: leave.finished for rank, leave in channel.left.items() if rank != channel.rank}
    for rank, peer in enumerate(channel.peers):
        if peer.departure:
            gone.setdefault(rank, 0)
    if record.type == "collective":
        needed = [rank for rank, finished in gone.items() if finished <= record.number]
    elif record.rank != ANY_RANK:
        needed = [record.rank] if record.rank in gone else []
    else:
        failed = [rank for rank in gone if rank in channel.left and channel.left[rank].failed]
        needed = failed or (list(gone) if len(gone) == len(channel.peers) - 1 else [])
    return needed[0] if needed else None


def explain(channel: Channel, rank: int) -> Fault:
    peer, leave = channel.peers[rank], channel.left.get(rank)
    culprits = [channel.ranks[rank]]
    if leave and (cause := leave.cause):
        return Fault("PeerLost", cause.ranks, add_line(cause.text, f"that made rank {culprits[0]} leave too"))
    if leave and leave.exception:
        what, cure = f"raised {leave.exception}", _CURES["raised"]
    elif leave and leave.aborted:
        what, cure = f'aborted group "{channel.name}"', "Destroy the group, and make a new one."
    elif leave:
        when = f"after collective {leave.finished}" if leave.finished else "before the first collective"
        what, cure = f'finished {when} of group "{channel.name}", and the others need it', _CURES["exited"]
    else:
        assert peer.departure is not None
        what, cure = peer.departure.describe(), _CURES[peer.departure.kind]
    return Fault("PeerLost", culprits, f"rank {culprits[0]} ({peer.card.process}) {what}\n{cure}")


def add_own_call(channel: Channel, text: str, pending: list[Record]) -> str:
    if not pending:
        return text
    call = to_call(next((record for record in pending if record.waiters), pending[0]), channel)
    own = channel.ranks[channel.rank]
    return add_line(text, f'rank {own} was in {describe(call)} of group "{channel.name}" at {call["site"]}')


def add_line(text: str, line: str) -> str:
    """The cure stays last."""
    head, _, cure = text.rpartition("\n")
    return f"{head}\n  {line}\n{cure}" if head else f"{text}\n  {line}"
