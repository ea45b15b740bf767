"""The stores with no server, memory:// and file://. Each client reads and changes a Table under a lock."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from shoal._store import errors
from shoal._store.base import MAX_CALL_BYTES, Duration, Store
from shoal._store.counts import number, total
from shoal._store.table import Kind, Record, Table
from shoal._store.watch import Watch

T = TypeVar("T")


class Journal(Protocol):
    """One client's access to a Table that it shares with others."""

    def locked(self, timeout_s: float) -> AbstractContextManager[Table]:
        """The table, up to date, and this thread's alone."""

    def commit(self, *records: Record) -> None:
        """Applies all the records or none. The table must be locked."""

    def pause(self, waited_s: float, left_s: float) -> Table:
        """Unlocks the table until it may have changed, for `left_s` at most. Returns it locked; it may be a new one."""

    def wake(self) -> None:
        """Ends every pause soon."""

    def close(self) -> None: ...


class LocalStore(Store):
    def __init__(self, url: str, timeout_s: Duration, journal: Journal) -> None:
        super().__init__(url, timeout_s)
        self._journal = journal

    def _table(self) -> AbstractContextManager[Table]:
        return self._journal.locked(self.timeout_s)

    def _until(self, attempt: Callable[[Table, bool], T | None], timeout_s: float) -> T | None:
        """The first result of `attempt(table, is_last)` that is not None."""
        started = time.monotonic()
        with self._table() as table:
            while True:
                if not self._clones:
                    raise errors.closed(self.url)
                waited_s = time.monotonic() - started
                is_last = waited_s >= timeout_s
                if (result := attempt(table, is_last)) is not None or is_last:
                    return result
                table = self._journal.pause(waited_s, timeout_s - waited_s)

    def _set(self, keys: list[bytes], values: list[bytes], ephemeral: bool) -> None:
        kind = Kind.PUT_EPHEMERAL if ephemeral else Kind.PUT
        with self._table():
            self._journal.commit(*(Record(kind, *pair) for pair in zip(keys, values, strict=True)))

    def _wait_for(self, keys: list[bytes], has: Callable[[Table, bytes], bool], timeout_s: float) -> list[bytes]:
        """Waits until the table `has` every key, and returns their values at that moment."""

        def attempt(table: Table, is_last: bool) -> list[bytes] | None:
            if all(has(table, key) for key in keys):
                return [table.values.get(key, b"") for key in keys]
            if is_last:
                raise errors.missing(self.url, timeout_s, [key for key in keys if not has(table, key)])
            return None

        return self._until(attempt, timeout_s) or []

    def _get(self, keys: list[bytes], timeout_s: float) -> list[bytes]:
        values = self._wait_for(keys, lambda table, key: key in table.values, timeout_s)
        if sum(map(len, values)) > MAX_CALL_BYTES:
            raise errors.too_much(MAX_CALL_BYTES)
        return values

    def _add(self, key: bytes, amount: int) -> int:
        with self._table() as table:
            result = total(key, table.values.get(key), amount)
            self._journal.commit(Record(Kind.UPDATE, key, b"%d" % result))
            return result

    def _compare_set(self, key: bytes, expected: bytes, desired: bytes, ephemeral: bool) -> bytes | None:
        with self._table() as table:
            if table.values.get(key, b"") == expected:
                self._journal.commit(Record(Kind.PUT_EPHEMERAL if ephemeral else Kind.UPDATE, key, desired))
            return table.values.get(key)

    def _append(self, key: bytes, value: bytes) -> None:
        with self._table() as table:
            if len(table.values.get(key, b"")) + len(value) > self.max_value_bytes:
                raise errors.too_long(key, self.max_value_bytes)
            self._journal.commit(Record(Kind.APPEND, key, value))

    def _delete(self, key: bytes) -> bool:
        with self._table() as table:
            if exists := key in table.values:
                self._journal.commit(Record(Kind.DELETE, key))
            return exists

    def _check(self, keys: list[bytes]) -> bool:
        with self._table() as table:
            return all(map(table.has, keys))

    def _wait(self, keys: list[bytes], timeout_s: float) -> None:
        self._wait_for(keys, Table.has, timeout_s)

    def _wait_count(self, key: bytes, count: int, timeout_s: float) -> bool:
        return bool(self._until(lambda table, _: (number(table.values.get(key)) or 0) >= count or None, timeout_s))

    def _wait_item(self, key: bytes, timeout_s: float) -> bool:
        return bool(self._until(lambda table, _: key in table.queues or None, timeout_s))

    def _count(self) -> int:
        with self._table() as table:
            return len(table.values)

    def _list(self) -> list[bytes]:
        with self._table() as table:
            return list(table.values)

    def _push(self, key: bytes, value: bytes) -> None:
        with self._table():
            self._journal.commit(Record(Kind.PUSH, key, value))

    def _pop(self, key: bytes) -> bytes | None:
        with self._table() as table:
            if key not in table.queues:
                return None
            item = table.queues[key][0]
            self._journal.commit(Record(Kind.POP, key))
            return item

    def _length(self, key: bytes) -> int:
        with self._table() as table:
            return len(table.queues.get(key, ()))

    def _watch(self, prefix: bytes) -> Watch:
        return _TableWatch(self, prefix)

    def _release(self) -> None:
        self._journal.close()


class _TableWatch(Watch):
    def __init__(self, store: LocalStore, prefix: bytes) -> None:
        self._store = store
        with store._table() as table:
            self._table, self._backlog = table, table.follow(prefix)
        super().__init__(prefix)

    def _fetch(self, timeout_s: float) -> list[tuple[bytes, bytes | None]]:
        def attempt(table: Table, _: bool) -> list[tuple[bytes, bytes | None]] | None:
            if self._backlog.overrun:
                raise errors.watch_lost(self._prefix)
            return [] if self._closed else self._backlog.take() or None

        return self._store._until(attempt, timeout_s) or []

    def _release(self) -> None:
        self._table.backlogs.discard(self._backlog)
        self._store._journal.wake()
