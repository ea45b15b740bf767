"""A store's calls as etcd's transactions.

A store named N keeps its key K at `/shoal/v1/N//keys/K`. An item of the queue K is at that key followed by
the byte 0xFF, which no key has, and a random name; a queue's order is that of its items' revisions.
"""

import contextlib
import logging
import os
import random
import time
from collections.abc import Callable, Iterator

from shoal._store import errors, process
from shoal._store.base import MAX_CALL_BYTES, Duration, Store
from shoal._store.counts import number, total
from shoal._store.etcd import messages, reads
from shoal._store.etcd.changes import Changes
from shoal._store.etcd.cluster import Cluster, Compacted, Json
from shoal._store.etcd.messages import Entry
from shoal._store.etcd.writer import Writer
from shoal._store.watch import Watch

_ITEM = b"\xff"
_PAST_ALL = b"\xff\xff"  # after a prefix, it sorts behind every key and item with that prefix
_BATCH_BYTES = 1200 << 10  # etcd's default allows a request 1.5 MiB


class EtcdStore(Store):
    max_value_bytes = 1 << 20

    def __init__(self, cluster: Cluster, name: str, timeout_s: Duration, ttl_s: int) -> None:
        if "//" in name:
            raise ValueError(f"The name of an etcd store cannot hold '//', as {name!r} does.")
        self._cluster = cluster
        super().__init__(f"etcd://{self._cluster.name}/{name}", timeout_s)
        root = f"/shoal/v1/{name}//".encode()
        self._root = root + b"keys/"
        self._writer = Writer(self._cluster, root + b"markers/", ttl_s)
        self._range(self._root, count_only=True)

    @property
    def host(self) -> str:
        """Of the member that answered last."""
        return self._cluster.members[self._cluster.current][0]

    @property
    def port(self) -> int:
        return self._cluster.members[self._cluster.current][1]

    def _set(self, keys: list[bytes], values: list[bytes], ephemeral: bool) -> None:
        lease = self._writer.lease(self.timeout_s) if ephemeral else 0
        batch: list[Json] = []
        size = 0
        for key, value in dict(zip(keys, values, strict=True)).items():  # etcd refuses a key that comes twice
            added = len(self._root) + len(key) + len(value)
            if len(batch) == reads.BATCH or size + added > _BATCH_BYTES:
                self._commit([], batch)
                batch, size = [], 0
            batch.append(messages.put(self._root + key, value, lease))
            size += added
        self._commit([], batch)

    def _get(self, keys: list[bytes], timeout_s: float) -> list[bytes]:
        deadline = time.monotonic() + timeout_s
        while True:
            replies, revision = self._read([messages.read(self._root + key) for key in keys])
            missing = [key for key, reply in zip(keys, replies, strict=True) if "kvs" not in reply]
            if not missing:
                values = [messages.entries(reply)[0].value for reply in replies]
                if sum(map(len, values)) > MAX_CALL_BYTES:
                    raise errors.too_much(MAX_CALL_BYTES)
                return values
            if time.monotonic() >= deadline:
                raise errors.missing(self.url, timeout_s, missing)
            self._await_all(missing, revision, deadline, items_count=False)

    def _wait(self, keys: list[bytes], timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while True:
            missing, revision = self._missing(keys)
            if not missing:
                return
            if time.monotonic() >= deadline:
                raise errors.missing(self.url, timeout_s, missing)
            self._await_all(missing, revision, deadline, items_count=True)

    def _check(self, keys: list[bytes]) -> bool:
        return not self._missing(keys)[0]

    def _wait_count(self, key: bytes, count: int, timeout_s: float) -> bool:
        def is_reached(value: bytes | None) -> bool:
            return (number(value) or 0) >= count

        deadline = time.monotonic() + timeout_s
        while True:
            reply = self._range(self._root + key)
            if any(is_reached(entry.value) for entry in messages.entries(reply)):
                return True
            if time.monotonic() >= deadline:
                return False
            revision = messages.revision(reply)
            self._await(key, revision, deadline, lambda changed, value: changed == key and is_reached(value))

    def _wait_item(self, key: bytes, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        reply = self._range(*self._queue(key), count_only=True)
        if "count" not in reply:
            self._await(key + _ITEM, messages.revision(reply), deadline, lambda _, value: value is not None)
        return "count" in reply or time.monotonic() < deadline

    def _add(self, key: bytes, amount: int) -> int:
        return int(self._update(key, lambda old: b"%d" % total(key, old, amount)) or 0)

    def _compare_set(self, key: bytes, expected: bytes, desired: bytes, ephemeral: bool) -> bytes | None:
        return self._update(key, lambda old: desired if (old or b"") == expected else None, ephemeral)

    def _append(self, key: bytes, value: bytes) -> None:
        def extended(old: bytes | None) -> bytes:
            if len(old or b"") + len(value) > self.max_value_bytes:
                raise errors.too_long(key, self.max_value_bytes)
            return (old or b"") + value

        self._update(key, extended)

    def _delete(self, key: bytes) -> bool:
        exists = {**messages.unchanged(self._root + key, None), "result": "GREATER"}
        return self._commit([exists], [messages.delete(self._root + key)])

    def _count(self) -> int:
        return len(self._list())

    def _list(self) -> list[bytes]:
        entries, _ = self._scan(b"", keys_only=True)
        return [entry.key.removeprefix(self._root) for entry in entries if _ITEM not in entry.key]

    def _push(self, key: bytes, value: bytes) -> None:
        self._commit([], [messages.put(self._root + key + _ITEM + os.urandom(16).hex().encode(), value)])

    def _pop(self, key: bytes) -> bytes | None:
        for _ in self._attempts(key):
            reply = self._range(*self._queue(key), limit="1", sort_target="CREATE", sort_order="ASCEND")
            if not (heads := messages.entries(reply)):
                break
            if self._commit([messages.unchanged(heads[0].key, heads[0])], [messages.delete(heads[0].key)]):
                return heads[0].value
        return None

    def _length(self, key: bytes) -> int:
        return int(self._range(*self._queue(key), count_only=True).get("count", 0))

    def _watch(self, prefix: bytes) -> Watch:
        return _EtcdWatch(self, prefix)

    def _release(self) -> None:
        self._writer.close()
        self._cluster.close()

    def _queue(self, key: bytes) -> tuple[bytes, bytes]:
        return self._root + key + _ITEM, self._root + key + _PAST_ALL

    def _range(self, start: bytes, end: bytes | None = None, **options: object) -> Json:
        return self._cluster.request("kv/range", messages.span(start, end, **options), self.timeout_s)

    def _commit(self, conditions: list[Json], changes: list[Json]) -> bool:
        return self._writer.commit(conditions, changes, self.timeout_s)

    def _read(self, requests: list[Json]) -> tuple[list[Json], int]:
        return reads.each(self._cluster, requests, self.timeout_s)

    def _scan(self, prefix: bytes, keys_only: bool, revision: int = 0) -> tuple[list[Entry], int]:
        start = self._root + prefix
        return reads.scan(self._cluster, start, start + _PAST_ALL, keys_only, self.timeout_s, revision)

    def _missing(self, keys: list[bytes]) -> tuple[list[bytes], int]:
        """Those that have neither a value nor an item, and the revision at which that was so."""
        spans = [span for key in keys for span in ((self._root + key, None), self._queue(key))]
        replies, revision = self._read([messages.read(*span, count_only=True) for span in spans])
        found = zip(keys, replies[::2], replies[1::2], strict=True)
        return [key for key, value, items in found if "count" not in value and "count" not in items], revision

    def _await_all(self, keys: list[bytes], revision: int, deadline: float, items_count: bool) -> None:
        awaited = set(keys)

        def is_last(key: bytes, value: bytes | None) -> bool:
            if value is not None:
                awaited.discard(key.partition(_ITEM)[0] if items_count else key)
            return not awaited

        prefix = os.path.commonprefix(keys) or b""  # noqa: RUF071 (these are not paths)
        self._await(prefix, revision, deadline, is_last)

    def _await(
        self, prefix: bytes, revision: int, deadline: float, is_enough: Callable[[bytes, bytes | None], bool]
    ) -> None:
        """Returns when it is worth looking again: after a change that is enough, or the deadline."""
        changes = Changes(self._cluster, self._root + prefix, self._root + prefix + _PAST_ALL, revision)
        with contextlib.closing(changes), contextlib.suppress(Compacted):
            while events := changes.next(deadline - time.monotonic(), deadline - time.monotonic()):
                if any(is_enough(key.removeprefix(self._root), value) for key, value in events):
                    return

    def _update(
        self, key: bytes, change: Callable[[bytes | None], bytes | None], ephemeral: bool = False
    ) -> bytes | None:
        """Sets the key to `change(value)` unless that is None, in one step. Returns its value afterwards."""
        path = self._root + key
        for _ in self._attempts(key):
            seen: Entry | None = next(iter(messages.entries(self._range(path))), None)
            old = seen.value if seen else None
            if (new := change(old)) is None:
                return old
            lease = self._writer.lease(self.timeout_s) if ephemeral else seen.lease if seen else 0
            if self._commit([messages.unchanged(path, seen)], [messages.put(path, new, lease)]):
                break
        return new

    def _attempts(self, key: bytes) -> Iterator[None]:
        """Paces the tries at a key that others change too. Random pauses spread the rivals out."""
        deadline = time.monotonic() + max(self.timeout_s, 1)
        longest_s = 0.002
        while time.monotonic() < deadline:
            yield
            time.sleep(random.SystemRandom().uniform(0, longest_s))  # ranks often seed `random` alike
            longest_s = min(longest_s * 2, 0.5)
        raise errors.StoreTimeout(
            f"Timeout after {self.timeout_s:g} s: other clients kept changing {key.decode()!r}. "
            "This call was not applied."
        )


class _EtcdWatch(Watch):
    def __init__(self, store: EtcdStore, prefix: bytes) -> None:
        self._store = store
        start, end = store._root + prefix, store._root + prefix + _PAST_ALL
        entries, revision = store._scan(prefix, keys_only=False)
        self._existing: list[tuple[bytes, bytes | None]] = [entry[:2] for entry in entries]
        self._changes = Changes(store._cluster, start, end, revision)
        self._present: set[bytes] = set()  # the keys that exist, by the events so far
        super().__init__(prefix)
        try:
            self._changes.open()
        except OSError as error:  # the first read tries again
            process.raise_if_from_signal_handler(error)

    def _fetch(self, timeout_s: float) -> list[tuple[bytes, bytes | None]]:
        deadline = time.monotonic() + timeout_s
        events, self._existing = self._existing, []
        while not (visible := [event for event in events if _ITEM not in event[0]]):
            try:
                events = self._changes.next(deadline - time.monotonic(), self._store.timeout_s)
            except Compacted as gap:
                self._pass_over(gap.revision)
                continue
            if not events:
                break
        for key, value in visible:
            (self._present.discard if value is None else self._present.add)(key)
        return [(key.removeprefix(self._store._root), value) for key, value in visible]

    def _pass_over(self, compacted: int) -> None:
        """Goes on from the oldest revision that etcd still has, if the keys were then as this watch last saw them.

        A quiet watch's revision stands still while the cluster's moves on, so any reconnect may find it compacted.
        """
        try:
            entries, _ = self._store._scan(self._prefix, keys_only=True, revision=compacted)
        except Compacted:  # once more, and the next stream says how far
            return
        revisions = {entry.key: entry.revision for entry in entries if _ITEM not in entry.key}
        if revisions.keys() != self._present or max(revisions.values(), default=0) > self._changes.revision:
            raise errors.watch_lost(self._prefix) from None
        self._changes.revision = compacted
        logging.getLogger("shoal").warning(
            "shoal: the watch of %r goes on after a compaction of etcd. Its keys are unchanged, but it cannot report "
            "one that was both made and deleted while it was disconnected.",
            self._prefix.decode(),
        )

    def _release(self) -> None:
        self._changes.close()
