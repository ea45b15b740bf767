"""Gives a job's ranks a prefix of their own in a store that earlier jobs may have used.

Rank 0 announces a round with a random name, each other rank joins it, and rank 0 announces that it is
complete. A rank accepts the completion only of a round that it has joined, so it ignores the stale keys of a
crashed job. Each rank makes the same few calls, whatever the job's size.
"""

import contextlib
import os
import time

from shoal._store import errors
from shoal._store.base import Store

_ANNOUNCEMENT = "meeting"


def meet(store: Store, rank: int, size: int) -> str:
    """The prefix, once all ranks have come."""
    return _lead(store, size) if rank == 0 else _follow(store, rank, size)


def _lead(store: Store, size: int) -> str:
    name = f"job-{os.urandom(8).hex()}"
    store.set(_ANNOUNCEMENT, f"open {name} {size}")
    try:
        store.wait(_arrival_key(name, rank) for rank in range(1, size))
    except errors.StoreTimeout:
        raise _timeout_error(store, name, size) from None
    store.set(_ANNOUNCEMENT, f"complete {name} {size}")
    return name


def _follow(store: Store, rank: int, size: int) -> str:
    deadline = time.monotonic() + store.timeout_s
    token = os.urandom(8).hex().encode()
    joined, conflict = None, None
    with store.watch(_ANNOUNCEMENT) as announcements, contextlib.suppress(errors.StoreTimeout):
        while (left_s := deadline - time.monotonic()) > 0:
            announcements.timeout_s = left_s
            key, value = next(announcements)
            match value.decode(errors="replace").split() if key == _ANNOUNCEMENT and value else []:
                # An open round may be a dead job's, so a conflict counts only if no better round follows.
                case ["open", _, announced] if announced != str(size):
                    conflict = f"Rank 0 was last seen with a world size of {announced}, and rank {rank} has {size}."
                case ["open", name, _] if store.compare_set(_arrival_key(name, rank), "", token) == token:
                    joined, conflict = name, None
                case ["open", _, _]:
                    conflict = f"Another process has joined as rank {rank}, or did in an earlier job."
                case ["complete", name, _] if name == joined:
                    return name
    if joined and not conflict:
        raise _timeout_error(store, joined, size)
    raise errors.StoreTimeout(
        f"Timed out after {store.timeout_s:g} s: rank {rank} found no meeting for it at {store.url}. "
        + (conflict or "Check that rank 0 has started, with the same init_method."),
        [0],
    )


def _arrival_key(name: str, rank: int) -> str:
    return f"{name}/joined/{rank}"


def _timeout_error(store: Store, name: str, size: int) -> errors.StoreTimeout:
    present = set(store.list_keys())
    ranks = [rank for rank in range(1, size) if _arrival_key(name, rank) not in present] or [0]
    shown = ", ".join(map(str, ranks[:20])) + (f" and {len(ranks) - 20:,} more" if len(ranks) > 20 else "")
    return errors.StoreTimeout(
        f"Timed out after {store.timeout_s:g} s: of {size} ranks, {shown} did not come to {store.url}. "
        "Check that each has started, with the same init_method and world size, and can reach that address.",
        ranks,
    )
