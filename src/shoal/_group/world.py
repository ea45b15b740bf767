"""Makes the default group, and keeps what must outlive it so that its ranks can regroup."""

import contextlib
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from shoal._errors import Fault
from shoal._group.create import JOIN_NAME, join_on
from shoal._group.group import Group
from shoal._group.runtime import Runtime
from shoal._lifecycle import forks
from shoal._membership import replacement
from shoal._membership.protocol import Formed, Membership
from shoal._mesh.join.dropout import announcing_shortage
from shoal._mesh.join.secret import secret_to_text
from shoal._mesh.membership_file import MembershipFile, WorldView
from shoal._mesh.peer import Departure, Peer


class DefaultGroupState:
    membership: Membership  # set by the first `open`

    def __init__(self) -> None:
        self.membership_file: MembershipFile | None = None
        self.agreed: Formed | None = None  # set by a regroup while it has torch make the next default group
        self.store: Any = None  # the one that the last regroup made
        self.opened: Group | None = None  # set while torch makes a default group whose ranks have met already
        self.guarded: Group | None = None  # of all ranks, once the world's gloo and NCCL groups raise PeerLost
        self.before_stopping: list[Callable[[], None]] = []  # called when shoal is about to fail those groups
        self._generation = 0  # how often the program itself has made a default group

    def open(self, store: Any, rank: int, size: int, timeout_s: float) -> Group:
        if self.opened:
            return self.opened
        with announcing_shortage(store, JOIN_NAME, rank), Runtime.acquire() as runtime:
            node = runtime.node
            if self.agreed:
                return _open(runtime, self.agreed.token, self.agreed.peers, timeout_s)
            # It must listen before the join ends: another rank may be through the join, and regroup at once.
            if not hasattr(self, "membership") or self.membership.node is not node:
                self.membership = node.loop.call(Membership, node)
            self.membership_file = file = self.membership_file or MembershipFile.take()
            if file and file.is_replacement and not self._generation:
                return self._open_placeholder(runtime, file, rank, size, timeout_s)
            group = join_on(runtime, store, rank, size, timeout_s, "world", range(size))
            members = group.log.members
            # A world of one rank may grow, and then its secret is the one that it listens with.
            secret = next(filter(None, (*(peer.secret for peer in members), *node.listener.secrets[-1:])), None)
            node.loop.call(self.membership.begin, group.log.job, members, secret)
            self._generation += 1
            self.store = None
            self._publish(0, members)
            return group

    def agree(self, patience_s: float) -> Formed:
        """Waits for the next world, after `Membership.open`. A replacement first asks to be admitted."""
        loop = self.membership.node.loop
        if self.membership_file and not self.membership.has_joined:
            loop.run(replacement.ask_for_admission(self.membership, self.membership_file))
        return loop.run(self.membership.outcome(patience_s))

    @contextlib.contextmanager
    def entering(self, formed: Formed) -> Iterator[None]:
        """Inside the block, `open` gives this world's group."""
        node = self.membership.node
        for peer in node.liveness.departed:
            peer.rank = None  # another process has its number now
        for number, peer in enumerate(formed.peers):
            peer.rank = number
        node.update_crowding()
        node.failed, self.agreed = False, formed
        try:
            yield
        finally:
            self.agreed = None
        self._publish(formed.epoch, formed.peers)

    def _publish(self, epoch: int, members: Sequence[Peer]) -> None:
        """Tells `shoal run --min-ranks`, and through it any replacement, who is in the job."""
        if self.membership_file:
            membership = self.membership
            view = WorldView(
                own=membership.node.me.id,
                job=membership.job,
                generation=self._generation,
                epoch=epoch,
                members=[peer.info for peer in members],
                expelled=membership.node.loop.call(membership.expelled),
                secret=secret_to_text(membership.secret),
            )
            self.membership_file.write(view)

    def _open_placeholder(
        self, runtime: Runtime, file: MembershipFile, rank: int, size: int, timeout_s: float
    ) -> Group:
        """A replacement's first default group. Every call on it fails, which leads the program to `regroup`."""
        node, view = runtime.node, file.newest_view()
        node.loop.call(self.membership.begin, view.job, None, replacement.listen(node, file, view))
        self._generation = view.generation
        made_up = [
            node.peers.add(msgspec.structs.replace(node.me.info, id=secrets.token_hex(16)), None)
            for _ in range(size - 1)
        ]
        group = _open(runtime, int(node.me.id[:15], 16), [*made_up[:rank], node.me, *made_up[rank:]], timeout_s)

        def fail() -> None:
            cure = "Make every collective call inside the loop that calls shoal.regroup()."
            group.log.fail(Fault("PeerLost", [], f"{replacement.NOT_JOINED}\n{cure}"))
            for peer in made_up:  # so that subgroups fail too
                node.liveness.record(peer, Departure("died", f"is out of reach: {replacement.NOT_JOINED}"))

        node.loop.call(fail)
        return group


def _open(runtime: Runtime, token: int, members: Sequence[Peer], timeout_s: float) -> Group:
    return runtime.open_group(token, token, "world", members, range(len(members)), timeout_s)


default_group = DefaultGroupState()
forks.in_child(default_group.__init__)  # type: ignore[misc]
