"""What a process knows about another."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Card:
    """Who a process is, and how to reach it."""

    id: str  # random; also names its unix socket
    host: str  # see _host.identity
    hostname: str  # for people only: it is never looked up
    pid: int
    cpus: int  # its affinity, as a bit mask
    cpu_quota: float | None
    shares_memory: bool  # false under SHOAL_TRANSPORT=tcp
    addresses: tuple[str, ...] = ()  # empty until it listens on TCP
    port: int = 0

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "cpus": hex(self.cpus)}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Card":
        known = {field.name: fields[field.name] for field in dataclasses.fields(cls)}
        return cls(**{**known, "cpus": int(known["cpus"], 16), "addresses": tuple(known["addresses"])})

    @property
    def machine(self) -> str:
        """The same for hosts that share CPUs, such as containers."""
        return self.host.partition("/")[0]

    @property
    def process(self) -> str:
        return f"pid {self.pid} on {self.hostname}"

    def is_same_process(self, other: "Card") -> bool:
        return (self.host, self.pid) == (other.host, other.pid)

    def can_share_memory_with(self, other: "Card") -> bool:
        return self.host == other.host and self.shares_memory and other.shares_memory


@dataclass(frozen=True)
class Departure:
    """How a peer went."""

    kind: Literal["exited", "raised", "died", "silent", "unreachable"]
    detail: str = ""  # the exception, the length of the silence, or what went wrong with the link
    last_words: dict[str, Any] = dataclasses.field(default_factory=dict)  # see Node.last_words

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
    card: Card
    secret: bytes | None  # what to prove when dialing it over TCP
    rank: int | None = None  # its global rank, once it has one
    link: Literal["none", "dialing", "up"] = "none"
    trouble: str = ""  # why the last attempt to dial it failed
    departure: Departure | None = None

    @property
    def name(self) -> str:
        return self.card.process if self.rank is None else f"rank {self.rank} ({self.card.process})"
