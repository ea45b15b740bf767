"""A rank's report on itself. Other ranks, `shoal status` and `shoal trace` read it.

Processes are named by their `PeerInfo.id`, and ranks are global ranks.
"""

from collections.abc import Mapping
from typing import Annotated

import msgspec

from shoal._diagnosis.oplog import OpRecord
from shoal._diagnosis.totals import Totals
from shoal._errors import Fault
from shoal._mesh.node import JoinProgress
from shoal._mesh.peer import PeerInfo


class Query(msgspec.Struct, frozen=True):
    """Asks for a report, and says which optional parts it should have."""

    history: Annotated[int, msgspec.Meta(ge=0)] = 0  # how many recent ops
    op: int = 0  # the id of one op, which is then the whole history
    parted: int | None = None  # the id of a group, whose `OpLog.parted` is then the whole history
    collective: tuple[int, int] | None = None  # a watched group's id and a number: that op is the whole history
    stacks: bool = False
    members: bool = False
    totals: bool = False


class Member(msgspec.Struct):
    rank: int | None
    peer: PeerInfo


class GroupReport(msgspec.Struct):
    started: int  # collectives
    fault: Fault | None = None
    # Only for a group with pending ops:
    members: dict[str, int] = {}
    left: list[str] = []


class RpcRecord(msgspec.Struct, gc=False):
    name: str  # of the function
    peer: str  # the callee's name
    site: str
    start_ns: int
    end_ns: int | None


class RpcReport(msgspec.Struct):
    name: str  # of this worker
    pending: list[RpcRecord]
    recent: list[RpcRecord]


class Report(msgspec.Struct):
    peer: PeerInfo
    rank: int | None
    time_ns: int
    job: str | None = None
    command: list[str] = []
    master: str | None = None  # MASTER_ADDR:MASTER_PORT
    ops_started: int = 0
    threads: dict[int, str] = {}  # by native id, the names of those that have used a group
    other_threads: int = 0
    free_agents: list[str] = []  # what else could make a call while those threads are blocked
    groups: dict[int, GroupReport] = {}
    pending: list[OpRecord] = []
    silent: dict[str, float] = {}  # the seconds since each silent peer's last heartbeat
    departed: dict[str, str] = {}  # how each went
    stopped_by: Fault | None = None  # what its last call raised
    mismatch: Fault | None = None  # of a watched group
    joining: JoinProgress | None = None
    rpc: RpcReport | None = None
    # As the query asks:
    history: list[OpRecord] | None = None
    stacks: dict[str, str] | None = None
    totals: Totals | None = None
    members: list[Member] = []  # the other processes of the job

    @property
    def id(self) -> str:
        return self.peer.id

    @property
    def fault(self) -> Fault | None:
        return self.mismatch or next((group.fault for group in self.groups.values() if group.fault), None)


Reports = Mapping[str, Report]
