"""Counts the calls and bytes of watched groups for each of the user's lines."""

import math
from collections import deque

import msgspec

from shoal._core import hooks
from shoal._diagnosis.totals import Tally
from shoal._signature import Signature
from shoal._watch.log import WatchedLog
from shoal._watch.recorder import describe

_REMEMBERED = 4096  # hooked collectives, so that their entries in the recorder are not counted again


class Counter:
    """Of one backend of one group. Runs on the mesh's thread."""

    def __init__(self, tally: Tally, size: int) -> None:
        self._tally = tally
        self._size = size
        self._hooked: deque[int] = deque(maxlen=_REMEMBERED)
        self._unhooked = 0  # as many as have been counted
        self._last_number = 0
        self._reads = 0

    def add_hooked(self, call: hooks.Call, calls: int, elements: int) -> None:
        self._add(call.site, describe(call.kind, call.dtype, elements, call.even), calls)

    def note_digest(self, digest: bytes) -> None:
        self._hooked.extend(memoryview(digest).cast("q")[::2])

    def add_recorded(self, log: WatchedLog) -> None:
        """Those that the recorder had lost when it was read count as calls of no known line."""
        recorder = log.source.recorder
        if recorder and recorder.reads != self._reads and (uncounted := log.unhooked - self._unhooked) > 0:
            self._reads, hooked = recorder.reads, set(self._hooked)
            known_from = self._hooked[0] if len(hooked) == _REMEMBERED else -math.inf
            fresh = [entry for entry in log.source.entries() if entry.number > max(self._last_number, known_from)]
            for entry in [entry for entry in fresh if entry.number not in hooked][:uncounted]:
                self._add(entry.site, entry.signature, 1)
                self._unhooked += 1
            self._last_number = fresh[-1].number if fresh else self._last_number
        if (lost := log.unhooked_read - self._unhooked) > 0:
            self._tally.add_unseen(lost)
            self._unhooked += lost

    def _add(self, site: str, signature: Signature, calls: int) -> None:
        if signature.kind in ("all_gather", "reduce_scatter"):  # whose bytes are those of all blocks
            signature = msgspec.structs.replace(signature, counts=(sum(signature.counts) * self._size,))
        self._tally.add(site, signature, calls=calls)
