"""The contents of a memory:// or file:// store, built from records. There is no I/O here."""

import enum
from collections import deque
from typing import NamedTuple

_BACKLOG_BYTES = 256 << 20
_EVENT_OVERHEAD_BYTES = 256


class Kind(enum.IntEnum):
    """These numbers are stored in files."""

    PUT = 0
    PUT_EPHEMERAL = 1
    UPDATE = 2  # a put that leaves an ephemeral key with its owner
    APPEND = 3
    DELETE = 4
    PUSH = 5
    POP = 6
    JOIN = 7
    JOIN_AS_GUEST = 8
    LEAVE = 9


class Record(NamedTuple):
    kind: Kind
    key: bytes = b""
    value: bytes = b""


class Backlog:
    """The events that one watch has yet to take."""

    def __init__(self, prefix: bytes, existing: list[tuple[bytes, bytes | None]]) -> None:
        self.prefix = prefix
        self.overrun = False
        self._events = existing
        self._bytes = 0

    def add(self, key: bytes, value: bytes | None) -> None:
        self._bytes += _EVENT_OVERHEAD_BYTES + len(key) + len(value or b"")
        self.overrun |= self._bytes > _BACKLOG_BYTES
        if self.overrun:
            self._events.clear()
        else:
            self._events.append((key, value))

    def take(self) -> list[tuple[bytes, bytes | None]]:
        events, self._events, self._bytes = self._events, [], 0
        return events


class Table:
    """Clients are numbered from 1, in the order of their joining."""

    def __init__(self) -> None:
        self.values: dict[bytes, bytes] = {}
        self.queues: dict[bytes, deque[bytes]] = {}  # none is empty
        self.ephemeral: dict[int, set[bytes]] = {}  # by owner
        self.last_client = 0
        self.members: set[int] = set()  # the clients, guests aside, that have joined and not left
        self.members_gone = 0
        self.backlogs: set[Backlog] = set()
        self._owners: dict[bytes, int] = {}

    def has(self, key: bytes) -> bool:
        return key in self.values or key in self.queues

    def follow(self, prefix: bytes) -> Backlog:
        keys = sorted(key for key in self.values if key.startswith(prefix))
        backlog = Backlog(prefix, [(key, self.values[key]) for key in keys])
        self.backlogs.add(backlog)
        return backlog

    def apply(self, client: int, records: list[Record]) -> None:
        for kind, key, value in records:
            match kind:
                case Kind.PUT | Kind.PUT_EPHEMERAL:
                    self._disown(key)
                    if kind == Kind.PUT_EPHEMERAL:
                        self._owners[key] = client
                        self.ephemeral.setdefault(client, set()).add(key)
                    self._put(key, value)
                case Kind.UPDATE:
                    self._put(key, value)
                case Kind.APPEND:
                    self._put(key, self.values.get(key, b"") + value)
                case Kind.DELETE:
                    self._delete(key)
                case Kind.PUSH:
                    self.queues.setdefault(key, deque()).append(value)
                case Kind.POP:
                    self.queues[key].popleft()
                    if not self.queues[key]:
                        del self.queues[key]
                case Kind.JOIN | Kind.JOIN_AS_GUEST:
                    self.last_client = client
                    if kind == Kind.JOIN:
                        self.members.add(client)
                case Kind.LEAVE:
                    for owned in sorted(self.ephemeral.get(client, ())):
                        self._delete(owned)
                    self.members_gone += client in self.members
                    self.members.discard(client)

    def _put(self, key: bytes, value: bytes) -> None:
        self.values[key] = value
        self._publish(key, value)

    def _delete(self, key: bytes) -> None:
        self._disown(key)
        del self.values[key]
        self._publish(key, None)

    def _disown(self, key: bytes) -> None:
        if owner := self._owners.pop(key, None):
            self.ephemeral[owner].discard(key)
            if not self.ephemeral[owner]:
                del self.ephemeral[owner]

    def _publish(self, key: bytes, value: bytes | None) -> None:
        for backlog in list(self.backlogs):  # a watch that is garbage may remove itself meanwhile
            if key.startswith(backlog.prefix):
                backlog.add(key, value)
