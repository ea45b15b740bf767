"""What a process knows about the others."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from shoal._errors import Fault
from shoal._mesh import shortage

_RECENT_DEPARTURES = 16


class PeerInfo(msgspec.Struct, frozen=True):
    """Who a process is, and how to reach it."""

    id: str  # random; also names its unix socket
    hostname: str  # for messages only: it is never looked up
    pid: int
    host: str = ""  # see _host.identity
    cpus: int = 0  # its affinity, as a bit mask
    cpu_quota: float | None = None
    shares_memory: bool = True  # false under SHOAL_TRANSPORT=tcp
    addresses: tuple[str, ...] = ()  # empty until it listens on TCP
    port: int = 0
    numa_node: int | None = None  # unknown if its affinity spans several

    @property
    def machine(self) -> str:
        """The same for hosts that share CPUs, such as containers."""
        return self.host.partition("/")[0]

    @property
    def process(self) -> str:
        return f"pid {self.pid} on {self.hostname}"

    def is_same_process(self, other: "PeerInfo") -> bool:
        return (self.host, self.pid) == (other.host, other.pid)

    def can_share_memory_with(self, other: "PeerInfo") -> bool:
        return self.host == other.host and self.shares_memory and other.shares_memory


class Departure(msgspec.Struct, frozen=True):
    """How a peer left the job.

    A link may fail for lack of descriptors or memory. The peer is then *exhausted* if the lack was its own, and
    *forgone* if it was this process's.
    """

    kind: Literal["exited", "raised", "died", "silent", "unreachable", "exhausted", "forgone"]
    detail: str = ""  # the exception, the length of the silence, what went wrong with the link, or what was lacking
    notes: dict[int, Any] = {}  # see Node.goodbye_notes
    cause: Fault | None = None  # the loss of another rank, if that is what it raised

    @property
    def orderly(self) -> bool:
        """Whether the peer had time to say goodbye."""
        return self.kind in ("exited", "raised")

    @property
    def never_linked(self) -> bool:
        """Whether a link could not be made, so that the peer may well be alive."""
        return self.kind in ("unreachable", "exhausted", "forgone")

    def describe(self) -> str:
        match self.kind:
            case "exited":
                return "has exited"
            case "raised":
                return f"raised {self.detail}"
            case "died":
                return self.detail or "was killed or crashed"
            case "silent":
                return f"has been silent for {self.detail}: it is frozen, or its network is down"
            case "unreachable":
                return f"cannot be reached: {self.detail}"
            case "exhausted":
                return self.detail
            case "forgone":
                return f"cannot be reached, as this process {self.detail}"


@dataclass(eq=False)
class Peer:
    index: int  # the engine's number for it
    info: PeerInfo
    secret: bytes | None  # what to prove when dialing it over TCP
    rank: int | None = None  # its global rank, once it has one
    link: Literal["none", "dialing", "up"] = "none"
    dial_error: str = ""  # why the last attempt to dial it failed
    departure: Departure | None = None

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def is_self(self) -> bool:
        return self.index == 0

    @property
    def forgone_for(self) -> str | None:
        """What this process ran out of, if that is why it has no link to the peer."""
        return self.departure.detail if self.departure and self.departure.kind == "forgone" else None

    @property
    def name(self) -> str:
        return self.info.process if self.rank is None else f"rank {self.rank} ({self.info.process})"


class PeerTable:
    """Every process that this one knows, itself included, by the engine's index. Any thread may use it.

    A peer that has left is forgotten once nothing else refers to it, and it is not among the last to have left. Those
    are at least as many as have ever been present at once, so the end of a whole job forgets none of its members.
    """

    def __init__(self, own: PeerInfo, add_to_engine: Callable[[], int]) -> None:
        self.me = Peer(0, own, None, link="up")
        self._add_to_engine = add_to_engine
        self._present: dict[int, Peer] = {}  # without this process
        self._departed: weakref.WeakValueDictionary[int, Peer] = weakref.WeakValueDictionary()
        self._last_to_leave: deque[Peer] = deque()
        self._most_present = 0
        self._by_id = weakref.WeakValueDictionary({own.id: self.me})
        self._lock = threading.RLock()

    def __getitem__(self, index: int) -> Peer:
        with self._lock:
            return self._present.get(index) or (self._departed[index] if index else self.me)

    def __iter__(self) -> Iterator[Peer]:
        return iter([self.me, *self.others()])

    def others(self) -> list[Peer]:
        with self._lock:
            return sorted([*self._present.values(), *self._departed.values()], key=lambda peer: peer.index)

    def linked(self) -> list[Peer]:
        """The living peers whose link is up or being dialed."""
        with self._lock:
            return [peer for peer in self._present.values() if peer.link != "none"]

    def departed(self) -> list[Peer]:
        """In the order in which this process heard of it."""
        with self._lock:
            return list(self._departed.values())

    def find(self, peer_id: str) -> Peer | None:
        return self._by_id.get(peer_id)

    def add(self, info: PeerInfo, secret: bytes | None) -> Peer:
        """Adds a peer, or updates the addresses of a known one. Nothing is dialed yet."""
        with self._lock:
            peer = self._by_id.get(info.id)
            if peer is None:
                peer = self._by_id[info.id] = Peer(self._add_to_engine(), info, secret)
                self._present[peer.index] = peer
                self._most_present = max(self._most_present, len(self._present))
                shortage.allow_descriptors(len(self._present))
            elif not peer.is_self and info.addresses:
                peer.info, peer.secret = info, secret or peer.secret
            return peer

    def mark_departed(self, peer: Peer, departure: Departure) -> None:
        with self._lock:
            peer.departure = departure
            self._present.pop(peer.index, None)
            self._departed[peer.index] = peer
            self._last_to_leave.append(peer)
            if len(self._last_to_leave) > _RECENT_DEPARTURES + self._most_present:
                self._last_to_leave.popleft()
