"""A process that `shoal run --min-ranks` started in place of a lost rank, until the job lets it in."""

import asyncio
import dataclasses
import secrets

from shoal import _errors
from shoal._diagnosis.channel import FAILED, Channel
from shoal._errors import Fault
from shoal._mesh.join.secret import secret_from_text
from shoal._mesh.membership_file import MembershipFile, WorldView
from shoal._mesh.node import Node
from shoal._mesh.peer import Card, Departure, Peer
from shoal._regroup.membership import Membership

_LOOK_EVERY_S = 0.005
_READ_EVERY_S = 0.5
_NOT_JOINED = "this process replaces a lost rank, and has yet to join the job"


def listen(node: Node, view: WorldView) -> bytes | None:
    """Listens where the ranks of this host do, and returns the job's secret."""
    secret = secret_from_text(view.secret)
    neighbour = next(Card.from_json(card) for card in view.cards if card["id"] == view.own)
    if secret and neighbour.addresses:
        node.listen(neighbour.addresses, secret)
    return secret


def absentees(node: Node, rank: int, size: int) -> list[Peer]:
    """Members for a group that never works: this process, and others that do not exist."""
    return [
        node.peers[0] if other == rank else node.meet(dataclasses.replace(node.card, id=secrets.token_hex(16)), None)
        for other in range(size)
    ]


def fail_calls(channel: Channel) -> None:
    """Fails the group of `absentees`, and any subgroup that is made from it."""
    cure = "Make every collective call inside the loop that calls shoal.regroup()."
    channel.fault = Fault("PeerLost", [], f"{_NOT_JOINED}\n{cure}")
    channel.node.engine.fail_channel(channel.id, FAILED)
    for peer in channel.peers:
        if peer.index:
            channel.node.liveness.record(peer, Departure("died", f"is out of reach: {_NOT_JOINED}"))


async def knock(membership: Membership, membership_file: MembershipFile) -> None:
    """Asks every member that this host knows of to be let in, and returns when one has answered."""
    node = membership.node
    asked: set[Peer] = set()
    while True:
        for card in membership_file.newest_view().cards:
            if (peer := node.meet(Card.from_json(card), membership.secret)) not in asked and peer.index:
                asked.add(peer)
                node.tell(peer, {"type": "knock"})
        for _ in range(round(_READ_EVERY_S / _LOOK_EVERY_S)):
            if membership.agreement.world.members or node.liveness.expelled:
                return
            await asyncio.sleep(_LOOK_EVERY_S)
        if all(peer.departure for peer in asked):
            raise _errors.PeerLost(f"{_NOT_JOINED}, but the ranks of that job have all gone")
