"""What a process knows about the others."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import msgspec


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
    """How a peer left the job."""

    kind: Literal["exited", "raised", "died", "silent", "unreachable"]
    detail: str = ""  # the exception, the length of the silence, or what went wrong with the link
    notes: dict[int, Any] = {}  # see Node.goodbye_notes

    @property
    def orderly(self) -> bool:
        """Whether the peer had time to say goodbye."""
        return self.kind in ("exited", "raised")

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
    def name(self) -> str:
        return self.info.process if self.rank is None else f"rank {self.rank} ({self.info.process})"


class PeerTable:
    """Every process that this one knows, itself included, by the engine's index. Any thread may use it."""

    def __init__(self, own: PeerInfo, add_to_engine: Callable[[], int]) -> None:
        self.me = Peer(0, own, None, link="up")
        self._add_to_engine = add_to_engine
        self._by_index = [self.me]
        self._by_id = {own.id: self.me}
        self._lock = threading.Lock()

    def __getitem__(self, index: int) -> Peer:
        return self._by_index[index]

    def __iter__(self) -> Iterator[Peer]:
        return iter(self._by_index)

    def others(self) -> list[Peer]:
        return self._by_index[1:]

    def linked(self) -> list[Peer]:
        """The living peers whose link is up or being dialed."""
        return [peer for peer in self.others() if peer.link != "none" and not peer.departure]

    def find(self, peer_id: str) -> Peer | None:
        return self._by_id.get(peer_id)

    def add(self, info: PeerInfo, secret: bytes | None) -> Peer:
        """Adds a peer, or updates the addresses of a known one. Nothing is dialed yet."""
        with self._lock:
            peer = self._by_id.get(info.id)
            if peer is None:
                peer = self._by_id[info.id] = Peer(len(self._by_index), info, secret)
                self._by_index.append(peer)
                self._add_to_engine()
            elif not peer.is_self and info.addresses:
                peer.info, peer.secret = info, secret or peer.secret
            return peer
