"""Writes to etcd that are applied once, however often they are sent.

A write whose reply is lost, as when the leader dies, must be resent. So each *slot* (one for each write in flight)
has a marker key with the sequence number and outcome of its last write. A transaction applies only if the marker
holds a lower number, and it advances the marker.
"""

import contextlib
import os
import threading
import time

from shoal._store import errors, process
from shoal._store.etcd import messages
from shoal._store.etcd.cluster import Cluster, Json, LeaseGone

_RESEND_S = 300.0
_MARKER_TTL_S = 1200  # a slot is used for half of it, so its marker outlives every resend


class _Slot:
    def __init__(self, marker: bytes, lease: int) -> None:
        self.marker, self.lease = marker, lease
        self.sequence = 0
        self.born = time.monotonic()


class Writer:
    """One client's changes, and the lease of its ephemeral keys. Its markers' keys start with `markers`."""

    _lease: int
    _renewed: float

    def __init__(self, cluster: Cluster, markers: bytes, ttl_s: int) -> None:
        self._cluster, self._markers, self._ttl_s = cluster, markers, ttl_s
        self._reset()
        process.in_child(self._reset)
        process.at_exit(self.close)

    def commit(self, conditions: list[Json], changes: list[Json], timeout_s: float) -> bool:
        """Applies the changes if the conditions hold, and returns whether they did."""
        timeout_s = min(timeout_s, _RESEND_S)
        slot = self._take_slot(timeout_s)
        slot.sequence += 1
        number = b"%020d" % slot.sequence
        attempt = {
            "compare": conditions,
            "success": [*changes, messages.put(slot.marker, number + b"+", slot.lease)],
            "failure": [messages.put(slot.marker, number + b"-", slot.lease)],
        }
        transaction = {
            "compare": [messages.is_less(slot.marker, number)],
            "success": [{"request_txn": attempt}],
            "failure": [messages.read(slot.marker)],
        }
        try:
            reply = self._cluster.request("kv/txn", transaction, timeout_s)
        finally:
            self._idle.append(slot)
        (response,) = reply["responses"]
        if reply.get("succeeded"):
            return bool(response["response_txn"].get("succeeded"))
        for marker in messages.entries(response["response_range"]):
            return marker.value == number + b"+"
        self._idle.clear()
        raise errors.StoreError(
            "This client's marker in etcd has been removed. This call may or may not have been applied."
        )

    def lease(self, timeout_s: float) -> int:
        """The lease that lasts as long as this client."""
        with self._lock:
            if not self._lease or time.monotonic() - self._renewed > self._ttl_s / 2:
                self._renew(timeout_s)
            if not self._lease:
                self._lease, self._renewed = self._grant(self._ttl_s, timeout_s), time.monotonic()
                threading.Thread(target=self._keep, args=[self._lease], name="shoal-etcd-lease", daemon=True).start()
            return self._lease

    def close(self) -> None:
        leases = [self._lease, *(slot.lease for slot in self._idle)]
        self._reset()
        with contextlib.suppress(errors.StoreError):  # they expire anyway
            for lease in filter(None, leases):
                with contextlib.suppress(LeaseGone):
                    self._cluster.request("lease/revoke", {"ID": str(lease)}, 2)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[_Slot] = []
        self._lease = 0
        self._renewed = 0.0

    def _take_slot(self, timeout_s: float) -> _Slot:
        with contextlib.suppress(IndexError):
            while time.monotonic() - (slot := self._idle.pop()).born > _MARKER_TTL_S / 2:
                pass
            return slot
        slot = _Slot(self._markers + os.urandom(16).hex().encode(), self._grant(_MARKER_TTL_S, timeout_s))
        # Conditional, or a late copy of this request would turn the marker back.
        creation = {
            "compare": [messages.unchanged(slot.marker, None)],
            "success": [messages.put(slot.marker, b"0", slot.lease)],
        }
        self._cluster.request("kv/txn", creation, timeout_s)
        return slot

    def _grant(self, ttl_s: int, timeout_s: float) -> int:
        return int(self._cluster.request("lease/grant", {"TTL": str(ttl_s)}, timeout_s)["ID"])

    def _renew(self, timeout_s: float) -> None:
        if lease := self._lease:
            if self._cluster.request("lease/keepalive", {"ID": str(lease)}, timeout_s).get("TTL"):
                self._renewed = time.monotonic()
            elif self._lease == lease:
                self._lease = 0

    def _keep(self, lease: int) -> None:
        while True:
            time.sleep(self._ttl_s / 4)
            if self._lease != lease or self._cluster.closed:
                return
            with contextlib.suppress(errors.StoreError):
                self._renew(self._ttl_s)
