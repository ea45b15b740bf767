"""memory://, a store for the threads of one process."""

import contextlib
import threading
import weakref
from collections.abc import Iterator

from shoal._lifecycle import forks
from shoal._store import errors, process
from shoal._store.table import Kind, Record, Table


class _Shared:
    def __init__(self) -> None:
        self.table = Table()
        self.changed = threading.Condition()
        process.in_child(self._after_fork)

    def _after_fork(self) -> None:
        self.changed = threading.Condition()  # another thread may have held it


_named: weakref.WeakValueDictionary[str, _Shared] = weakref.WeakValueDictionary()
_naming = threading.RLock()  # held while a client joins or leaves, as that decides which table has the name


class MemoryJournal:
    """Clients that give the same name share a table, for as long as one of them is open."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._is_open = True
        with _naming:
            self._shared = _named.setdefault(name, _Shared()) if name else _Shared()
            with self.locked(0) as table:
                self._client = table.last_client + 1
                self.commit(Record(Kind.JOIN))

    @contextlib.contextmanager
    def locked(self, timeout_s: float) -> Iterator[Table]:
        with self._shared.changed:
            if not self._is_open:
                raise errors.closed(f"memory://{self._name}")
            yield self._shared.table

    def commit(self, *records: Record) -> None:
        self._shared.table.apply(self._client, list(records))
        self._shared.changed.notify_all()

    def pause(self, waited_s: float, left_s: float) -> Table:
        # Short enough to notice a Ctrl-C that the kernel gave to another thread.
        self._shared.changed.wait(min(left_s, 0.25))
        return self._shared.table

    def wake(self) -> None:
        with self._shared.changed:
            self._shared.changed.notify_all()

    def close(self) -> None:
        with _naming, self.locked(0) as table:
            self.commit(Record(Kind.LEAVE))
            self._is_open = False
            if not table.members:
                _named.pop(self._name, None)


@forks.in_child
def _after_fork() -> None:
    global _naming
    _naming = threading.RLock()
