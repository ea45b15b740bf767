"""A process that `shoal run --min-ranks` started in place of a lost rank, until the job admits it."""

import asyncio
import logging
import math
import time

from shoal import _errors, _settings
from shoal._membership.protocol import AdmissionRequest, Membership
from shoal._mesh.join.secret import secret_from_text
from shoal._mesh.membership_file import MembershipFile, WorldView
from shoal._mesh.node import Node
from shoal._mesh.peer import Peer
from shoal._net import addresses

NOT_JOINED = "this process replaces a lost rank, and has yet to join the job"

_LOOK_EVERY_S = 0.005
_READ_EVERY_S = 0.2
_WARN_AFTER_S = 10.0

_log = logging.getLogger("shoal")


def listen(node: Node, file: MembershipFile, view: WorldView) -> bytes | None:
    """Listens where the ranks of this host do, and returns the job's secret."""
    secret, hub = secret_from_text(view.secret), _settings.run_hub() or ""
    if neighbour := file.neighbour():
        host, own = neighbour.host, neighbour.addresses
    else:  # A new host may be a clone of another, and no join has compared them. So it counts as like no other.
        host = f"{node.me.info.host}/{file.path.parent.name}"
        own = addresses.loopback() if addresses.is_loopback(hub) else addresses.advertised(hub)
    node.set_host(host)
    if secret and own:
        node.listen(own, secret)
    return secret


async def ask_for_admission(membership: Membership, membership_file: MembershipFile) -> None:
    """Asks every member that this host knows of, and returns when one has answered.

    It first links to those on other hosts. Once admitted, it would have the others exclude any that it cannot reach.
    """
    node, warn_at = membership.node, time.monotonic() + _WARN_AFTER_S
    asked: set[Peer] = set()
    while True:
        members = [node.peers.add(member, membership.secret) for member in membership_file.newest_view().members]
        for peer in members:
            node.connect(peer)
        for _ in range(round(_READ_EVERY_S / _LOOK_EVERY_S)):
            if membership.has_joined or node.liveness.expelled:
                return
            if not (far := [peer for peer in members if _is_out_of_reach(node, peer)]):
                for peer in set(members) - asked:
                    node.send(peer, AdmissionRequest())
                asked.update(members)
            await asyncio.sleep(_LOOK_EVERY_S)
        trouble = "".join(
            f"\n  {peer.info.process} cannot be reached: {peer.dial_error or 'no answer'}" for peer in far
        )
        if all(peer.departure for peer in members):
            raise _errors.PeerLost(f"{NOT_JOINED}, but the ranks of that job have all gone{trouble}")
        if far and time.monotonic() > warn_at:
            warn_at = math.inf
            _log.warning("shoal: %s. It waits until the job has only ranks that it can reach:%s", NOT_JOINED, trouble)


def _is_out_of_reach(node: Node, peer: Peer) -> bool:
    is_settled = not peer.departure.never_linked if peer.departure else peer.link == "up"
    return peer.info.host != node.me.info.host and not is_settled
