"""Joins the mesh on a thread of its own, so that init does not wait for it."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from shoal._group.group import Group
from shoal._mesh.join.attempt import host_of
from shoal._mesh.join.fixed_size import Roster, join
from shoal._mesh.node import Node

_USUALLY_WITHIN_S = 3.0
_STORE_CALL_S = 1.0


class _Abandoned(BaseException):
    pass


class _LentStore:
    """torch's store, until it is taken back. A reference that outlived the group would keep its port or its file."""

    def __init__(self, store: Any) -> None:
        self.host = host_of(store)
        self._store = store
        self._in_use = threading.Lock()

    def set(self, key: str, value: str) -> None:
        self._call("set", key, value)

    def get(self, key: str) -> bytes:
        return self._call("get", key)

    def check(self, keys: list[str]) -> bool:
        return self._call("check", keys)

    def take_back(self) -> None:
        """Also waits for a call to end: Python aborts if it exits while a daemon thread is inside torch."""
        self._store = None
        if self._in_use.acquire(timeout=_STORE_CALL_S):
            self._in_use.release()

    def _call(self, method: str, *args: Any) -> Any:
        with self._in_use:
            if (store := self._store) is None:
                raise _Abandoned
            return getattr(store, method)(*args)


class Met:
    """Stands for the meeting of a default group whose ranks have joined the mesh in order to regroup."""

    def __init__(self, group: Group) -> None:
        self.roster = Roster(group.node, group.log.job, list(group.log.members), [])
        self.subgroups: Counter[str] = Counter()

    def wait(self) -> None:
        pass

    def close(self) -> None:
        pass


class Meeting:
    """Of the members of one group, whose subgroups need no meeting of their own."""

    def __init__(
        self,
        node: Node,
        store: Any,
        rank: int,
        timeout_s: float,
        find_ranks: Callable[[], list[int] | None],
        on_end: Callable[[Exception | None], None],
    ) -> None:
        """`find_ranks` gives the members' global ranks, once torch knows them. `on_end` is called on another thread."""
        self.roster: Roster | None = None
        self.subgroups: Counter[str] = Counter()  # how often each name has been used
        self._store = _LentStore(store)
        self._abandoned = False
        self._began = time.monotonic()
        arguments = node, rank, timeout_s, find_ranks, on_end
        self._thread = threading.Thread(target=self._meet, args=arguments, name="shoal-meeting", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """For a group that ends at once. If a meeting has not ended by now, it is not worth waiting for."""
        self._thread.join(max(0, self._began + _USUALLY_WITHIN_S - time.monotonic()))

    def close(self) -> None:
        self._abandoned = True
        self._store.take_back()
        if self.roster:
            self.roster.close()

    def _meet(
        self,
        node: Node,
        rank: int,
        timeout_s: float,
        find_ranks: Callable[[], list[int] | None],
        on_end: Callable[[Exception | None], None],
    ) -> None:
        try:
            while not (ranks := find_ranks()):
                if self._abandoned:
                    return
                time.sleep(0.001)
            self.roster = join(node, self._store, "watch", rank, len(ranks), timeout_s, global_ranks=ranks)
            on_end(None)
        except _Abandoned:
            pass
        except Exception as error:
            if not self._abandoned:
                on_end(error)
        finally:
            self._store.take_back()
