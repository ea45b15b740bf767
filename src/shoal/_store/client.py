"""The client of a `shoal://` store."""

from collections.abc import Sequence
from typing import Self

from shoal import _settings
from shoal._net import addresses
from shoal._store import errors, wire
from shoal._store.base import DEFAULT_TIMEOUT_S, MAX_CALL_BYTES, Duration, Store
from shoal._store.dialer import Dialer
from shoal._store.server import Server
from shoal._store.session import Session
from shoal._store.watch import Watch

_JOINED = b"\xffjoined"  # hidden from lists and watches, but counted by num_keys as torch's own key is


class Client(Store):
    """Connects within `timeout_s`, also to a server that has yet to start.

    `secret` is SHOAL_SECRET by default. `nearby` lists addresses to try before `host` is looked up. A host that
    has finished does not wait for a `guest`. `tcp_only` does what SHOAL_TRANSPORT=tcp does.
    """

    def __init__(
        self,
        host: str,
        port: int,
        timeout_s: Duration = DEFAULT_TIMEOUT_S,
        secret: bytes | None = None,
        *,
        nearby: Sequence[str] = (),
        guest: bool = False,
        tcp_only: bool = False,
    ) -> None:
        self.host, self.port = host, addresses.checked_port(port)
        if not self.port:
            raise ValueError("A client cannot connect to port 0. Give the `port` of the store that hosts.")
        key = (_settings.secret() if secret is None else secret) or b""
        dialer = Dialer(host, self.port, key, nearby, guest, tcp_only)
        super().__init__(dialer.url, timeout_s)
        self._session = Session(dialer, self.timeout_s)
        self._call = self._session.call

    @classmethod
    def of(cls, server: Server, timeout_s: Duration = DEFAULT_TIMEOUT_S, secret: bytes | None = None) -> Self:
        """A client of a server in this process, whether or not its host's name leads here."""
        nearby = addresses.LOOPBACK if server.address in ("::", "0.0.0.0") else [server.address]
        return cls(server.host, server.port, timeout_s, secret, nearby=nearby)

    def join(self, awaited: int = 0) -> None:
        """Counts this client as a worker, and waits until `awaited` workers have joined."""
        if self._add(_JOINED, 1) < awaited and not self._wait_count(_JOINED, awaited, self.timeout_s):
            raise errors.StoreTimeout(
                f"Timed out after {self.timeout_s:g} seconds waiting for clients. "
                f"{self._add(_JOINED, 0)}/{awaited} clients joined. Check that the others have started, "
                f"and that they can reach {self.url}."
            )

    def _set(self, keys: list[bytes], values: list[bytes], ephemeral: bool) -> None:
        if ephemeral:
            self._session.keep_alive()
        parts = keys + values
        parts[::2], parts[1::2] = keys, values
        self._call(wire.SET, int(ephemeral), parts, self.timeout_s)

    def _get(self, keys: list[bytes], timeout_s: float) -> list[bytes]:
        status, count, parts = self._call(wire.GET, 0, keys, timeout_s)
        if status == wire.MISSING:
            raise errors.missing(self.url, timeout_s, parts, count)
        if status:
            raise errors.too_much(MAX_CALL_BYTES)
        return parts

    def _add(self, key: bytes, amount: int) -> int:
        status, total, _ = self._call(wire.ADD, amount, [key], self.timeout_s)
        if status:
            raise errors.not_a_number(key) if status == wire.NOT_A_NUMBER else errors.overflow(key)
        return total

    def _compare_set(self, key: bytes, expected: bytes, desired: bytes, ephemeral: bool) -> bytes | None:
        if ephemeral:
            self._session.keep_alive()
        _, swapped, parts = self._call(wire.COMPARE_SET, int(ephemeral), [key, expected, desired], self.timeout_s)
        return desired if swapped else next(iter(parts), None)

    def _append(self, key: bytes, value: bytes) -> None:
        if self._call(wire.APPEND, 0, [key, value], self.timeout_s)[0]:
            raise errors.too_long(key, self.max_value_bytes)

    def _delete(self, key: bytes) -> bool:
        return bool(self._call(wire.DELETE, 0, [key], self.timeout_s)[1])

    def _check(self, keys: list[bytes]) -> bool:
        return bool(self._call(wire.CHECK, 0, keys, self.timeout_s)[1])

    def _wait(self, keys: list[bytes], timeout_s: float) -> None:
        status, count, parts = self._call(wire.WAIT, 0, keys, timeout_s)
        if status:
            raise errors.missing(self.url, timeout_s, parts, count)

    def _wait_count(self, key: bytes, count: int, timeout_s: float) -> bool:
        return self._call(wire.WAIT_COUNT, count, [key], timeout_s)[0] == wire.OK

    def _wait_item(self, key: bytes, timeout_s: float) -> bool:
        return self._call(wire.WAIT_ITEM, 0, [key], timeout_s)[0] == wire.OK

    def _count(self) -> int:
        return self._call(wire.COUNT, 0, [], self.timeout_s)[1]

    def _list(self) -> list[bytes]:
        return self._call(wire.LIST, 0, [], self.timeout_s)[2]

    def _push(self, key: bytes, value: bytes) -> None:
        self._call(wire.PUSH, 0, [key, value], self.timeout_s)

    def _pop(self, key: bytes) -> bytes | None:
        return next(iter(self._call(wire.POP, 0, [key], self.timeout_s)[2]), None)

    def _length(self, key: bytes) -> int:
        return self._call(wire.LENGTH, 0, [key], self.timeout_s)[1]

    def _watch(self, prefix: bytes) -> Watch:
        return _ServerWatch(self._session, prefix, self.timeout_s)

    def _release(self) -> None:
        self._session.close()


class _ServerWatch(Watch):
    """The server keeps the events in the watch's slot, so a dropped connection loses none."""

    def __init__(self, session: Session, prefix: bytes, timeout_s: float) -> None:
        self._session = session
        self._received = 0
        self._slot = session.new_slot()
        super().__init__(prefix)
        session.call_on(self._slot, wire.WATCH, 0, [prefix], timeout_s)

    def _fetch(self, timeout_s: float) -> list[tuple[bytes, bytes | None]]:
        status, _, parts = self._session.call_on(self._slot, wire.EVENTS, self._received, [], timeout_s)
        if status == wire.WATCH_LOST:
            raise errors.watch_lost(self._prefix)
        self._received += len(parts) // 2
        pairs = zip(parts[::2], parts[1::2], strict=True)
        return [(key[1:], value if key.startswith(b"+") else None) for key, value in pairs]

    def _release(self) -> None:
        self._session.end_slot(self._slot)
