"""Makes the default group: the first by a join, and each later one from what the survivors agreed on."""

import math
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shoal._backend import arguments, create
from shoal._backend.group import ShoalGroup
from shoal._backend.runtime import Runtime
from shoal._diagnosis.channel import Channel
from shoal._lifecycle import exits, forks
from shoal._mesh.join.secret import secret_to_text
from shoal._mesh.membership_file import MembershipFile, WorldView
from shoal._mesh.node import Node
from shoal._mesh.peer import Peer
from shoal._regroup import replacement, stores
from shoal._regroup.membership import Formed, Membership
from shoal._store.torch_store import TorchStore
from shoal._torch import regroup as private


@dataclass
class _Process:
    """What outlives any one default group."""

    membership: Membership | None = None
    membership_file: MembershipFile | None = None
    generation: int = 0  # how often the program itself has made a default group
    formed: Formed | None = None  # while torch is being asked to make its group
    store: TorchStore | None = None  # of the last regroup


_process = _Process()
forks.in_child(lambda: _process.__init__())  # type: ignore[misc]


def create_group(options: Any) -> ShoalGroup:
    """As the backend's own `create_group`, and a default group can then regroup."""
    if options.global_ranks_in_group:
        return create.create_group(options)
    if formed := _process.formed:
        return _open_group(options, formed.token, formed.peers)
    node = Node.acquire()
    try:
        # It must listen before the join ends: another rank may be through it, and regroup at once.
        if not _process.membership or _process.membership.node is not node:
            _process.membership = node.loop.call(Membership, node)
        _process.membership_file = membership_file = _process.membership_file or MembershipFile.take()
        if membership_file and membership_file.is_replacement and not _process.generation:
            return _stand_in(options, membership_file.newest_view())
        group = create.create_group(options)
        peers = group.channel.peers
        secret = next((peer.secret for peer in peers if peer.secret), None)
        node.loop.call(_process.membership.begin, group.channel.job, peers, secret)
        _process.generation += 1
        _process.store = None
        _report(0, peers)
        return group
    finally:
        node.release()


def has_joined() -> bool:
    """False in a replacement that the job has yet to let in."""
    return bool(_membership().agreement.world.members)


def has_newcomer() -> bool:
    return _membership().newcomer() is not None


def replace(patience_s: float, group_timeout_s: float) -> Formed:
    """Ends the default group, and makes the next one of the ranks that come within `patience_s`."""
    members, backend = _membership(), dist.get_backend()
    loop = members.node.loop
    runtime = Runtime.acquire()  # or the links would close with the last group
    try:
        loop.call(members.open)
        _destroy()
        loop.call(runtime.monitor.overcome, exits.exception_in_flight())
        if _process.membership_file and not has_joined():
            loop.run(replacement.knock(members, _process.membership_file))
        while not _install(formed := loop.run(members.outcome(patience_s)), backend, group_timeout_s):
            loop.call(members.open)
        return formed
    finally:
        runtime.release()


def _membership() -> Membership:
    assert _process.membership is not None
    return _process.membership


def _destroy() -> None:
    """Ends every group, and their store if shoal made it."""
    store = _process.store or private.store_of_init_method()
    dist.destroy_process_group()
    private.forget_world()
    if isinstance(store, TorchStore):
        store.set_timeout(stores.OUTSTAY_S)  # or its host would wait at exit for a frozen rank to leave
        store.close()
    _process.store = None


def _install(formed: Formed, backend: str, timeout_s: float) -> bool:
    """Makes it the default group, unless it loses a member before this rank has reached its store."""
    members = _membership()
    node, size = members.node, len(formed.peers)
    timeout = timedelta(seconds=timeout_s) if math.isfinite(timeout_s) else timedelta(0)
    if any(peer.departure and not peer.departure.orderly for peer in formed.peers):
        return False
    if (client := stores.connect(formed.peers, formed.store_port, members.secret, timeout_s)) is None:
        return False
    for peer in node.liveness.departed:
        peer.rank = None  # another process has its number now
    for number, peer in enumerate(formed.peers):
        peer.rank = number
    node.note_crowding()
    node.failed = False
    rank = formed.peers.index(node.peers[0])
    _process.store, _process.formed = TorchStore(client), formed
    try:
        dist.init_process_group(backend, store=_process.store, rank=rank, world_size=size, timeout=timeout)
    finally:
        _process.formed = None
    numbers = {"RANK": rank, "ROLE_RANK": rank, "WORLD_SIZE": size, "ROLE_WORLD_SIZE": size}
    os.environ.update({name: str(number) for name, number in numbers.items() if name in os.environ})
    _report(formed.epoch, formed.peers)
    return True


def _stand_in(options: Any, view: WorldView) -> ShoalGroup:
    """A replacement's first default group. Its calls fail, and so lead the program to `regroup`."""
    members = _membership()
    node = members.node
    node.loop.call(members.begin, view.job, None, replacement.listen(node, view))
    _process.generation = view.generation
    peers = replacement.absentees(node, options.group_rank, options.group_size)
    group = _open_group(options, int(node.card.id[:15], 16), peers)
    node.loop.call(replacement.fail_calls, group.channel)
    return group


def _open_group(options: Any, token: int, peers: list[Peer]) -> ShoalGroup:
    runtime = Runtime.acquire()
    timeout_s = arguments.timeout_s(options.timeout) or math.inf
    channel = Channel(runtime.monitor, token, token, "world", peers, range(len(peers)), timeout_s)
    return ShoalGroup(runtime, channel, None, options.store, "shoal", options.group_id)


def _report(epoch: int, peers: list[Peer]) -> None:
    """Tells `shoal run --min-ranks`, and through it any replacement, who is in the job."""
    if membership_file := _process.membership_file:
        members = _membership()
        membership_file.write(
            WorldView(
                own=members.node.card.id,
                job=members.job,
                generation=_process.generation,
                epoch=epoch,
                cards=[peer.card.to_json() for peer in peers],
                expelled=members.node.loop.call(members.expelled),
                secret=secret_to_text(members.secret),
            )
        )
