"""What rank 0 and its guests share: one process's part in a join, and the two keys in the store."""

import json
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any

from shoal import _settings
from shoal._core.engine import call_site
from shoal._mesh.node import Node
from shoal._net import addresses
from shoal._version import __version__

LAST_WORD_S = 2.0  # how long past its own deadline a rank waits to hear who is missing


class Attempt:
    """Store calls stay on the caller's thread."""

    def __init__(
        self, node: Node, store: Any, key: str, names: list[int], rank: int, timeout_s: float, info: Any
    ) -> None:
        self.node = node
        self.names = names  # the members' global ranks
        self.rank = rank
        self.timeout_s = timeout_s
        self.deadline = time.monotonic() + timeout_s
        self.token = secrets.randbits(63)  # a guest takes over that of the invitation
        self.secret = _settings.secret()
        self.missing: Callable[[], list[int]] = list  # only rank 0 knows
        self._store = store
        self._store_host = host_of(store)
        self._key = key
        self._knock_key = f"{key}/from-afar"
        self._info = info
        self._site = call_site()
        if _settings.interface():
            addresses.advertised(None)  # a wrong name is an error here, and not on the mesh's thread

    def claim(self) -> dict[str, Any]:
        """For `Claim.from_json`."""
        card = self.node.card.to_json()
        return {"rank": self.rank, "size": len(self.names), "version": __version__, "info": self._info, "card": card}

    def report(self) -> dict[str, Any]:
        """For `shoal status`."""
        rank = self.names[self.rank]
        return {"job": f"{self.token:016x}", "rank": rank, "missing": self.missing(), "site": self._site}

    def listen(self, wide: bool) -> None:
        """On TCP: for other hosts, or only on loopback."""
        assert self.secret is not None
        self.node.listen(addresses.advertised(self._store_host) if wide else addresses.loopback(), self.secret)

    def invite(self, **extras: str) -> bytes:
        text = json.dumps({"token": self.token, "card": self.node.card.to_json(), **extras})
        self._store.set(self._key, text)
        return text.encode()

    def invitation(self) -> bytes | None:
        return self._read(self._key)

    def knock(self) -> None:
        """Asks rank 0 for an invitation that another host can follow."""
        self._store.set(self._knock_key, str(self.token))

    def has_knock(self) -> bool:
        return self._read(self._knock_key) == str(self.token).encode()

    def _read(self, key: str) -> bytes | None:
        """A store's own `wait` may ignore Ctrl-C, so never wait in it."""
        return bytes(self._store.get(key)) if self._store.check([key]) else None


def service_of(token: int) -> str:
    """What to ask rank 0's listener for."""
    return f"join {token}"


def pauses(first_s: float) -> Iterator[float]:
    while True:
        yield first_s
        first_s = min(first_s * 1.5, 0.2)


def host_of(store: Any) -> str | None:
    """The host of a network store, under any number of prefixes."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None)
