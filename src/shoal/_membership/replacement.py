"""A process that `shoal run --min-ranks` started in place of a lost rank, until the job admits it."""

import asyncio

from shoal import _errors
from shoal._membership.protocol import AdmissionRequest, Membership
from shoal._mesh.join.secret import secret_from_text
from shoal._mesh.membership_file import MembershipFile, WorldView
from shoal._mesh.node import Node
from shoal._mesh.peer import Peer

NOT_JOINED = "this process replaces a lost rank, and has yet to join the job"

_LOOK_EVERY_S = 0.005
_READ_EVERY_S = 0.5


def listen(node: Node, view: WorldView) -> bytes | None:
    """Listens where the ranks of this host do, and returns the job's secret."""
    secret = secret_from_text(view.secret)
    neighbour = next(member for member in view.members if member.id == view.own)
    node.set_host(neighbour.host)
    if secret and neighbour.addresses:
        node.listen(neighbour.addresses, secret)
    return secret


async def ask_for_admission(membership: Membership, membership_file: MembershipFile) -> None:
    """Asks every member that this host knows of, and returns when one has answered."""
    node = membership.node
    asked: set[Peer] = set()
    while True:
        for member in membership_file.newest_view().members:
            if (peer := node.peers.add(member, membership.secret)) not in asked and not peer.is_self:
                asked.add(peer)
                node.send(peer, AdmissionRequest())
        for _ in range(round(_READ_EVERY_S / _LOOK_EVERY_S)):
            if membership.has_joined or node.liveness.expelled:
                return
            await asyncio.sleep(_LOOK_EVERY_S)
        if all(peer.departure for peer in asked):
            raise _errors.PeerLost(f"{NOT_JOINED}, but the ranks of that job have all gone")
