"""How one rank's conclusion reaches the others: a fault goes to all, and a warning to the one that logs it."""

import logging

import msgspec

from shoal._diagnosis import parting
from shoal._diagnosis.groups import GroupTable, TrackedGroup
from shoal._diagnosis.oplog import OpLog
from shoal._diagnosis.survey import Surveyor
from shoal._errors import Fault
from shoal._mesh.node import Node
from shoal._mesh.peer import Peer
from shoal._mesh.recent import Recent

_REMEMBERED_WARNINGS = 4096

_log = logging.getLogger("shoal")


class GroupFault(msgspec.Struct):
    group: int
    fault: Fault
    dead: list[str] = []  # the ids of the members whose links the sender has seen end
    finished: int = 0  # the collectives that have succeeded at the sender


class StallWarning(msgspec.Struct):
    key: str
    text: str


class Notices:
    """Runs on the mesh's thread. The monitor handles each `GroupFault`, this process's own too."""

    def __init__(self, node: Node, groups: GroupTable, surveyor: Surveyor) -> None:
        self._node = node
        self._groups = groups
        self._surveyor = surveyor
        self._warned: Recent[str, None] = Recent(_REMEMBERED_WARNINGS)
        node.control.on(StallWarning, self._on_warning)

    def fail(self, log: OpLog, fault: Fault) -> None:
        """Fails the group on all its members. The first fault stands."""
        if not log.fault:
            self.fail_by_id(log.id, fault)

    def fail_by_id(self, group_id: int, fault: Fault) -> None:
        """The same, for a group that this rank need not be in."""
        group = self._groups.open.get(group_id)
        if not (group and group.log.parted()):
            self._flood(group_id, fault)
        elif not group.failing:
            group.failing = True
            self._node.loop.spawn(self._fail_with_parting(group, fault))

    async def warn_of_parting(self, log: OpLog) -> None:
        """For a rank that is failing by itself, perhaps over a wrong result. The first odd rank speaks for all."""
        found = await parting.investigate(self._surveyor, self._groups.open[log.id])
        if found and found.shifted and found.odd[0] == log.ranks[log.rank]:
            _log.warning("shoal: %s", found.text)

    def warn(self, speaker: Peer, key: str, text: str) -> None:
        """Has `speaker` log the warning once, however many ranks send it with this key."""
        self._node.send(speaker, StallWarning(key, text))

    async def _fail_with_parting(self, group: TrackedGroup, fault: Fault) -> None:
        try:
            fault = parting.add_to(fault, await parting.investigate(self._surveyor, group), group)
        finally:
            group.failing = False
            if not group.log.fault:
                self._flood(group.log.id, fault)

    def _flood(self, group_id: int, fault: Fault) -> None:
        notice = GroupFault(group_id, fault)
        if fault.kind == "PeerLost" and (group := self._groups.open.get(group_id)):
            notice.dead = [peer.id for peer in group.log.members if peer.departure and peer.departure.kind == "died"]
            notice.finished = group.log.counts()[1]
        self._node.control.flood(f"fault {group_id} {fault.kind}", notice)

    def _on_warning(self, _: Peer, warning: StallWarning) -> None:
        if warning.key not in self._warned:
            self._warned[warning.key] = None
            _log.warning("shoal: %s", warning.text)
