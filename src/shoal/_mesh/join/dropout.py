"""A process that runs out of descriptors or memory in a join may be unable to dial anybody. It says so in the store.

The store may hold such a note from an earlier job. So the process keeps rewriting its note for a moment, and the
others believe only one that has changed since they came.
"""

import contextlib
import os
import socket
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from shoal._errors import Error, Fault
from shoal._mesh import shortage
from shoal._mesh.join.messages import Refused, refusal
from shoal._net import records

_REPEAT_FOR_S = 2.0
_REPEAT_EVERY_S = 0.1


class _Note(msgspec.Struct):
    fault: Fault
    written_ns: int


class Dropouts:
    """Reads the notes of one join."""

    def __init__(self, store: Any, name: str) -> None:
        self._store, self._key = store, _key(name)
        self._stale = peek(store, self._key)

    def find(self) -> Refused | None:
        with contextlib.suppress(RuntimeError, OSError, ValueError):  # the store's host may have gone
            if (note := peek(self._store, self._key)) and note != self._stale:
                return Refused(records.decode(note, _Note).fault)
        return None


def peek(store: Any, key: str) -> bytes | None:
    """A store's own `wait` may ignore Ctrl-C, so never wait in it."""
    return bytes(store.get(key)) if store.check([key]) else None


@contextlib.contextmanager
def announcing_shortage(store: Any, name: str, rank: int) -> Iterator[None]:
    """If the block runs out of something, tells the ranks that join under this name, and raises a `shoal.Error`.

    The block should acquire and release the node, as the store may need one of its descriptors.
    """
    try:
        yield
    except Exception as error:
        if not (lack := shortage.describe(error)):
            raise
        fault = explain(rank, lack).fault
        for _ in range(round(_REPEAT_FOR_S / _REPEAT_EVERY_S)):
            with contextlib.suppress(RuntimeError, OSError, MemoryError):
                store.set(_key(name), records.encode(_Note(fault, time.time_ns())).decode())
            time.sleep(_REPEAT_EVERY_S)
        raise Error(fault.text) from (None if isinstance(error, shortage.Shortage) else error)


def explain(rank: int, lack: str) -> Refused:
    """What the other ranks raise, given this one's global rank and what it has run out of."""
    text = f"rank {rank} (pid {os.getpid()} on {socket.gethostname()}) {lack} while it joined the job\n{shortage.CURE}"
    return refusal("PeerLost", [rank], text)


def _key(name: str) -> str:
    return f"shoal/join/{name}/dropout"
