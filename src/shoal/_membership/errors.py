"""What a regroup says when it waits, fails, or interrupts a rank."""

from collections.abc import Sequence

from shoal import _errors, _wording
from shoal._errors import Fault
from shoal._mesh.peer import Departure, Peer

_END = "It cannot rejoin: let this process end."


def expelled(own: Peer, departure: Departure) -> _errors.PeerLost:
    text = f"this rank is out of the job: the others found that {own.name} {departure.describe()}\n{_END}"
    return _errors.PeerLost(text, _numbers([own]))


def cut_off(own: Peer, by: Sequence[Peer]) -> _errors.PeerLost:
    text = f"this rank is out of the job: {_named(by)} gave up on {own.name}\n{_END}"
    return _errors.PeerLost(text, _numbers([own]))


def no_quorum(kept: Sequence[Peer], doubtful: Sequence[Peer]) -> _errors.PeerLost:
    return _errors.PeerLost(
        f"this rank is out of the job: {_named(kept)} cannot go on, being no majority of the "
        f"{len(kept) + len(doubtful)} ranks that may be alive\n{_fates(doubtful, '  ')}\n"
        "Only a rank on the same host can prove a death, and ranks beyond a broken network may go on without "
        "this one. If none does, restart the job from its last checkpoint.",
        _numbers(doubtful),
    )


def waiting(late: Sequence[Peer], timeout_s: float) -> str:
    return f"shoal.regroup() waits for {_named(late)} to call it too, for up to {timeout_s:g} s."


def too_many_late(late: Sequence[Peer], timeout_s: float) -> _errors.Timeout:
    return _errors.Timeout(
        f"{_named(late)} did not call shoal.regroup() within {timeout_s:g} s, and the rest are no majority\n"
        "Every survivor must call it. If a step can take this long, give it a longer timeout.",
        _numbers(late),
    )


def interruption(lost: Sequence[Peer], callers: Sequence[Peer]) -> Fault:
    cause = _fates(lost, "") or f"{_named(callers)} left this world"
    text = f"{cause}\nThe others are forming a new one: call shoal.regroup() to be in it."
    return Fault("PeerLost", _numbers(lost or callers), text)


def _fates(peers: Sequence[Peer], indent: str) -> str:
    return "\n".join(f"{indent}{peer.name} {peer.departure.describe()}" for peer in peers if peer.departure)


def _numbers(peers: Sequence[Peer]) -> list[int]:
    return [peer.rank for peer in peers if peer.rank is not None]


def _named(peers: Sequence[Peer]) -> str:
    replacements = [peer.name for peer in peers if peer.rank is None]
    return " and ".join(([_wording.ranks(_numbers(peers))] if _numbers(peers) else []) + replacements)
