"""Says which ops can no longer finish because a member has gone, and why."""

from shoal import _wording
from shoal._diagnosis.groups import Leave, TrackedGroup
from shoal._diagnosis.oplog import OpLog, OpRecord
from shoal._errors import Fault
from shoal._lifecycle import exits
from shoal._mesh import shortage
from shoal._mesh.liveness import Liveness

CURES = {
    "died": "Read its output, and look for the out-of-memory killer in that host's log (dmesg).",
    "silent": "If such pauses are expected, raise SHOAL_PEER_TIMEOUT.",
    "unreachable": "`shoal doctor` can test the link.",
    "exhausted": shortage.CURE,
    "raised": "The cause is in that rank's traceback.",
    "exited": "Every rank must make the same calls. Look for a loop that ends early, as with uneven data.",
}


def find_crash(group: TrackedGroup, liveness: Liveness) -> Fault | None:
    """A member that went without a goodbye fails the whole group, whether or not an op needs it."""
    log = group.log
    if expelled := liveness.expelled:
        own = log.ranks[log.rank]
        return Fault("PeerLost", [own], f"the other ranks gave this one up: rank {own} {expelled.describe()}")
    crashed = [
        (log.members.index(peer), peer.departure)
        for peer in liveness.departed
        if peer.departure and not peer.departure.orderly and peer in log.members
    ]
    crashed = [(rank, departure) for rank, departure in crashed if rank not in group.left]
    if not crashed:
        return None
    if failed := [rank for rank, leave in group.left.items() if (leave.exception or leave.cause) and rank != log.rank]:
        return explain(group, failed[0])  # a launcher kills the rest when one rank fails
    first, departure = crashed[0]
    fault = explain(group, first)
    # A host that drops off the network takes all its ranks with it.
    silent = [log.ranks[rank] for rank, other in crashed if other.kind == "silent"]
    if departure.kind != "silent" or len(silent) == 1:
        return fault
    return Fault(fault.kind, silent, add_line(fault.text, f"silent too: {_wording.ranks(silent[1:])}"))


def find_absentee(group: TrackedGroup, op: OpRecord) -> int | None:
    """A member that has left, and without which this stalled op cannot finish."""
    log = group.log
    gone = {rank: leave.finished for rank, leave in group.left.items() if rank != log.rank}
    for rank, peer in enumerate(log.members):
        if peer.departure and peer.departure.orderly and log.foreign:
            continue  # only its notice says how far it got
        if peer.departure and (peer.departure.orderly or not op.may_finish):  # it may have crashed after its part
            gone.setdefault(rank, 0)
    if op.number is not None:
        needed = [rank for rank, finished in gone.items() if finished < op.number]
    elif op.peer is not None:
        needed = [rank for rank in gone if log.ranks[rank] == op.peer]
    else:
        failed = [rank for rank in gone if has_failed(group, rank)]
        needed = failed or (list(gone) if len(gone) == len(log.members) - 1 else [])
    return needed[0] if needed else None


def explain(group: TrackedGroup, rank: int) -> Fault:
    """Why the member with this rank in the group is gone."""
    log = group.log
    peer, leave = log.members[rank], group.left.get(rank)
    culprits = [log.ranks[rank]]
    # A rank that raised inside init_process_group had no group to leave.
    if cause := leave.cause if leave else peer.departure and peer.departure.cause:
        return Fault("PeerLost", cause.ranks, add_line(cause.text, f"that made rank {culprits[0]} leave too"))
    if leave and leave.in_handler and not has_failed(group, rank):
        what = f'raised {leave.exception}\n  and destroyed group "{log.name}" {_when(leave)}, while handling that'
        cure = f"If the exception ended it, read its traceback. If not: {CURES['exited']}"
    elif leave and leave.exception:
        what, cure = f"raised {leave.exception}", CURES["raised"]
    elif leave and leave.aborted:
        what, cure = f'aborted group "{log.name}"', "Destroy the group, and make a new one."
    elif leave:
        what, cure = f'finished {_when(leave)} of group "{log.name}", and the others need it', CURES["exited"]
    elif peer.forgone_for:
        what, cure = f"{peer.forgone_for} as it linked to rank {culprits[0]}", shortage.CURE
        peer, culprits = log.members[log.rank], [log.ranks[log.rank]]
    else:
        assert peer.departure is not None
        what, cure = peer.departure.describe(), CURES[peer.departure.kind]
    return Fault("PeerLost", culprits, f"rank {culprits[0]} ({peer.info.process}) {what}\n{cure}")


def explain_own_error(log: OpLog, error: BaseException) -> Fault:
    """For the others to hear, where no error of theirs will say so."""
    rank, peer = log.ranks[log.rank], log.members[log.rank]
    return Fault(
        "PeerLost", [rank], f"rank {rank} ({peer.info.process}) raised {exits.quote(error)}\n{CURES['raised']}"
    )


def has_failed(group: TrackedGroup, rank: int) -> bool:
    """Whether a member left because of an error. For an exception that it was handling, only its goodbye shows that."""
    leave, departure = group.left.get(rank), group.log.members[rank].departure
    return leave is not None and (leave.failed or (leave.in_handler and bool(departure and departure.kind == "raised")))


def blames_only_finishers(group: TrackedGroup, fault: Fault) -> bool:
    """Whether it is a PeerLost whose ranks have all left the group without an error."""
    finished = {group.log.ranks[rank] for rank in group.left if not has_failed(group, rank)}
    return fault.kind == "PeerLost" and finished.issuperset(fault.ranks)


def _when(leave: Leave) -> str:
    return f"after collective {leave.finished}" if leave.finished else "before the first collective"


def add_own_call(log: OpLog, fault: Fault) -> Fault:
    """A PeerLost also says what this rank was doing."""
    if (
        fault.kind != "PeerLost"
        or (log.foreign and log.ranks[log.rank] in fault.ranks)
        or not (pending := log.pending())
    ):
        return fault
    op = next((op for op in pending if op.waiters), pending[0])
    line = f'rank {log.ranks[log.rank]} was in {op.describe()} of group "{log.name}" at {op.site}'
    return Fault(fault.kind, fault.ranks, add_line(fault.text, line))


def add_line(text: str, line: str) -> str:
    """Adds a line to an error's text, above the advice that ends it."""
    head, _, cure = text.rpartition("\n")
    return f"{head}\n  {line}\n{cure}" if head else f"{text}\n  {line}"
