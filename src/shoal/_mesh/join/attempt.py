"""One process's state during a join, and its keys in the store, for rank 0 and the others alike."""

import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any

from shoal import _settings
from shoal._core.engine import call_site
from shoal._mesh.join.dropout import Dropouts, peek
from shoal._mesh.join.messages import Claim, Contact
from shoal._mesh.node import JoinProgress, Node
from shoal._net import addresses, records
from shoal._version import __version__

GRACE_S = 2.0  # how long past its own deadline a rank waits to hear who is missing


class Attempt:
    """Store calls stay on the caller's thread."""

    def __init__(
        self, node: Node, store: Any, name: str, global_ranks: list[int], rank: int, timeout_s: float, payload: Any
    ) -> None:
        self.node = node
        self.global_ranks = global_ranks
        self.rank = rank
        self.timeout_s = timeout_s
        self.deadline = time.monotonic() + timeout_s
        self.token = secrets.randbits(63)  # the other ranks take over rank 0's
        self.secret = _settings.secret()
        self.missing: Callable[[], list[int]] = list
        self.find_dropout = Dropouts(store, name).find
        self._store = store
        self._store_host = host_of(store)
        self._key = f"shoal/join/{name}"
        self._payload = payload
        self._site = call_site()
        if _settings.interface():
            addresses.advertised(None)  # a wrong name raises here, and not on the mesh's thread

    def claim(self) -> Claim:
        return Claim(self.rank, len(self.global_ranks), __version__, self.node.me.info, self._payload)

    def progress(self) -> JoinProgress:
        return JoinProgress(f"{self.token:016x}", self.global_ranks[self.rank], self.missing(), self._site)

    def listen(self, on_network: bool) -> None:
        assert self.secret is not None
        self.node.listen(addresses.advertised(self._store_host) if on_network else addresses.loopback(), self.secret)

    def invite(self, secret: str | None = None) -> bytes:
        invitation = records.encode(Contact(self.node.me.info, secret, self.token))
        self._store.set(self._key, invitation.decode())
        return invitation

    def invitation(self) -> bytes | None:
        return peek(self._store, self._key)

    def ask_for_remote_access(self) -> None:
        """Asks rank 0 for an invitation that another host can follow."""
        self._store.set(f"{self._key}/remote/{self.token}", "1")

    def is_asked_for_remote_access(self) -> bool:
        return bool(self._store.check([f"{self._key}/remote/{self.token}"]))


def pauses(first_s: float) -> Iterator[float]:
    while True:
        yield first_s
        first_s = min(first_s * 1.5, 0.2)


def host_of(store: Any) -> str | None:
    """The host of a network store, under any number of prefixes."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None)
