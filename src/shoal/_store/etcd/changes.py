"""Follows a range of etcd's keys from a revision on, from member to member, with no gap and no repeat."""

import time

from shoal._net import sockets
from shoal._store import errors, process
from shoal._store.etcd import messages
from shoal._store.etcd.cluster import Cluster, Compacted, Json, Stream

_SILENCE_S = 2.0  # after which the member must show that it still works


class Changes:
    """All changes up to `revision` have been returned."""

    def __init__(self, cluster: Cluster, start: bytes, end: bytes, after_revision: int) -> None:
        self._cluster, self._start, self._end, self.revision = cluster, start, end, after_revision
        self._stream: Stream | None = None
        self._fragments: list[Json] = []
        self._heard = time.monotonic()
        self._waiting = self._closed = False

    def next(self, timeout_s: float, outage_s: float) -> list[tuple[bytes, bytes | None]]:
        """The next changes, or none after the timeout. A cluster that is down for `outage_s` is an error."""
        deadline = time.monotonic() + timeout_s
        self._waiting = True
        try:
            while not self._closed and (left_s := deadline - time.monotonic()) > 0:
                if self._cluster.closed:
                    raise errors.closed(f"etcd://{self._cluster.name}")
                try:
                    if events := self._poll(min(left_s, 0.25)):
                        return events
                    if time.monotonic() - self._heard < _SILENCE_S:
                        continue
                except OSError as error:
                    process.raise_if_from_signal_handler(error)
                    self._drop()
                    time.sleep(0.02)
                if not self._closed:
                    self._check_member(min(outage_s, deadline - time.monotonic()))
            return []
        finally:
            self._waiting = False
            if self._closed:
                self._drop()

    def close(self) -> None:
        self._closed = True
        if not self._waiting:
            self._drop()
        elif stream := self._stream:
            sockets.hang_up(stream.socket)

    def open(self) -> Stream:
        """From now on etcd sends the changes, and a compaction cannot take them back. Raises OSError."""
        if self._stream is None:
            options = {"start_revision": str(self.revision + 1), "progress_notify": True, "fragment": True}
            request = messages.span(self._start, self._end, **options)
            self._stream = Stream(self._cluster, "watch", {"create_request": request})
        return self._stream

    def _poll(self, timeout_s: float) -> list[tuple[bytes, bytes | None]]:
        if (reply := self.open().next(timeout_s)) is None:
            return []
        self._heard = time.monotonic()
        if reply.get("compact_revision"):
            self._drop()
            gap = Compacted()
            gap.revision = int(reply["compact_revision"])
            raise gap
        if reply.get("canceled"):
            raise ConnectionResetError(reply.get("cancel_reason", "etcd cancelled the watch"))
        # A fragment may end within a revision, and a new stream can only start at one.
        self._fragments += reply.get("events", ())
        if reply.get("fragment"):
            return []
        whole, self._fragments = self._fragments, []
        events: list[tuple[bytes, bytes | None]] = []
        for event in whole:
            key, value, self.revision, _ = messages.entry(event["kv"])
            events.append((key, None if event.get("type") == "DELETE" else value))
        if not events and not reply.get("created"):  # a progress report
            self.revision = max(self.revision, messages.revision(reply))
        return events

    def _check_member(self, timeout_s: float) -> None:
        """A read needs a member in touch with the leader, and moves the cluster on to one."""
        self._cluster.request("kv/range", messages.span(self._start, count_only=True), max(timeout_s, 0))
        self._heard = time.monotonic()
        if self._stream and self._stream.member != self._cluster.current:
            self._drop()

    def _drop(self) -> None:
        stream, self._stream, self._fragments = self._stream, None, []
        if stream:
            stream.socket.close()
