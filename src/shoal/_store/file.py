"""file://, a store for processes that share a file system with locks.

The file is a header and then an append-only log of frames, each with the records of one call. Holding the lock on
byte 0, a client replays the frames that it has not seen and appends its own. Each client also locks a byte of its own
while it is open. The kernel frees that lock when the process dies, which is how the others detect a crash.
"""

import contextlib
import fcntl
import os
import stat
import struct
import threading
import time
import zlib
from collections.abc import Iterator

from shoal._lifecycle import exits, forks
from shoal._store import errors, process
from shoal._store.table import Kind, Record, Table

_NAME = b"shoal file store, version "
_HEADER = _NAME + b"1\n"
_FRAME = struct.Struct("<III")  # the length of the records, their CRC-32, the client
_RECORD = struct.Struct("<BII")  # the kind, the length of the key, the length of the value
_LOCK = struct.Struct("hhqqi4x")  # struct flock
_GUESTS = 1 << 32  # a member's byte is its number, and a guest's is this much further


class _Damaged(errors.StoreError):
    pass


class FileJournal:
    """With a `world_size`, the file is removed once that many members have come and gone.

    A `guest` is not counted, and leaves a crashed job's file as it finds it.
    """

    def __init__(self, path: str, world_size: int | None, timeout_s: float, guest: bool) -> None:
        self._path = os.path.realpath(path)
        self._world_size, self._guest, self._timeout_s = world_size, guest, timeout_s
        self._mutex = threading.Condition()
        self._descriptor = -1
        self._is_open = True
        self._table, self._offset, self._client = Table(), 0, 0
        process.in_child(self._after_fork)
        process.at_exit(self._sign_out)
        with self.locked(timeout_s):
            pass

    @contextlib.contextmanager
    def locked(self, timeout_s: float) -> Iterator[Table]:
        with self._mutex:
            self._timeout_s = timeout_s
            try:
                self._enter()
                yield self._table
            finally:
                self._unlock()

    def commit(self, *records: Record) -> None:
        body = b"".join(
            part for kind, key, value in records for part in (_RECORD.pack(kind, len(key), len(value)), key, value)
        )
        self._write(_FRAME.pack(len(body), zlib.crc32(body), self._client) + body)
        self._replay()

    def pause(self, waited_s: float, left_s: float) -> Table:
        # Polls, as inotify does not see what other hosts write.
        self._unlock()
        self._mutex.wait(min(left_s, 0.0005 + waited_s / 10, 0.05))
        self._enter()
        return self._table

    def wake(self) -> None:
        """Nothing to do: `pause` polls."""

    def close(self) -> None:
        self._sign_out()
        self._is_open = False

    def _sign_out(self) -> None:
        """A member that is failing writes no LEAVE, so the next job sees that this one crashed and resets the file."""
        with self._mutex:
            if self._descriptor < 0:
                return
            try:
                if self._guest or exits.exception_in_flight() is None:
                    with contextlib.suppress(errors.StoreError), self.locked(min(self._timeout_s, 10)) as table:
                        self.commit(Record(Kind.LEAVE))
                        if self._world_size and not table.members and table.members_gone >= self._world_size:
                            os.unlink(self._path)
            finally:
                self._detach()

    def _after_fork(self) -> None:
        self._mutex = threading.Condition()
        self._detach()

    def _detach(self) -> None:
        """If the journal is used again, by a forked child or a late exit handler, it joins as a guest."""
        self._close_file()
        self._guest = True

    def _close_file(self) -> None:
        with forks.no_fork:
            descriptor, self._descriptor = self._descriptor, -1
            if descriptor >= 0:
                os.close(descriptor)

    def _enter(self) -> None:
        if not self._is_open:
            raise errors.closed(f"file://{self._path}")
        if self._descriptor < 0:
            try:
                self._join()
            except BaseException:
                self._detach()
                raise
            return
        self._lock()
        if not self._replay():
            raise errors.StoreUnreachable(f"{self._path} was removed or replaced while this client had it open.")
        for owner in list(self._table.ephemeral):
            if owner != self._client and not self._is_held(owner, 1) and not self._is_held(_GUESTS + owner, 1):
                self.commit(*(Record(Kind.DELETE, key) for key in sorted(self._table.ephemeral[owner])))

    def _join(self) -> None:
        while not self._open():
            self._close_file()
        if self._offset == 0:
            self._write(_HEADER)
            self._offset = len(_HEADER)
        self._client = self._table.last_client + 1
        self._set_lock(fcntl.F_WRLCK, self._client + _GUESTS * self._guest)
        self.commit(Record(Kind.JOIN_AS_GUEST if self._guest else Kind.JOIN))
        self._enter()

    def _open(self) -> bool:
        """Opens, locks and reads the file. Returns False if it has been removed, and a new one is needed."""
        try:
            with forks.no_fork:
                self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise errors.StoreUnreachable(
                f"Cannot open the store's file {self._path}: {str(error.strerror).lower()}."
            ) from error
        if not stat.S_ISREG(os.fstat(self._descriptor).st_mode):
            raise errors.Refused(f"{self._path} is not a plain file. Give the store a path of its own.")
        self._start_over()
        self._lock()
        may_reset = not self._guest and not self._is_held(1, _GUESTS - 1)
        try:
            if not self._replay():
                return False
            if not (may_reset and self._table.members):
                return True
        except _Damaged:
            if not may_reset:
                raise
        os.unlink(self._path)
        return False

    def _start_over(self) -> None:
        """Has the next replay begin at the first frame, on a new table."""
        for backlog in list(self._table.backlogs):
            backlog.overrun = True
        self._table, self._offset = Table(), 0

    def _replay(self) -> bool:
        """Applies the new frames. Returns False if the file has been removed."""
        status = os.fstat(self._descriptor)
        if not status.st_nlink or status.st_size < self._offset:
            return False
        if self._offset == 0:
            header = os.pread(self._descriptor, len(_HEADER), 0)
            if header != _HEADER and _HEADER.startswith(header):
                return True
            self._check_header(header)
            self._offset = len(_HEADER)
        while self._offset < status.st_size:
            head = os.pread(self._descriptor, _FRAME.size, self._offset)
            length, checksum, client = _FRAME.unpack(head.ljust(_FRAME.size, b"\0"))
            end = self._offset + _FRAME.size + length
            if end > status.st_size:  # its writer died in the middle, so the call never happened
                os.ftruncate(self._descriptor, self._offset)
                break
            body = os.pread(self._descriptor, length, self._offset + _FRAME.size)
            if zlib.crc32(body) != checksum or not client:
                raise _Damaged(f"{self._path} is damaged at byte {self._offset}. Restart the job.")
            records = _records(body)
            try:
                self._table.apply(client, records)
                self._offset = end
            except BaseException:  # such as Ctrl-C, with part of the frame applied
                self._start_over()
                raise
        return True

    def _check_header(self, header: bytes) -> None:
        if header != _HEADER:
            what = "another version of shoal" if header.startswith(_NAME) else "something other than shoal's store"
            raise errors.Refused(
                f"{self._path} was written by {what}, and is left as it is. Remove it, or give another path."
            )

    def _write(self, data: bytes) -> None:
        rest, offset = memoryview(data), self._offset
        try:
            while rest:
                written = os.pwrite(self._descriptor, rest, offset)
                rest, offset = rest[written:], offset + written
        except OSError as error:
            if error.errno is None:  # from a signal handler
                raise
            raise errors.StoreError(
                f"Cannot write to {self._path}: {str(error.strerror).lower()}. The call was not applied."
            ) from error

    def _lock(self) -> None:
        # The kernel's own wait has no timeout, and the holder may be a stopped process.
        started = time.monotonic()
        while not self._set_lock(fcntl.F_WRLCK, 0):
            if (waited_s := time.monotonic() - started) > max(self._timeout_s, 1):
                raise errors.ConnectTimeout(
                    f"Timeout after {self._timeout_s:g} s: another process keeps {self._path} locked. "
                    "It may be stopped."
                )
            time.sleep(min(0.0001 + waited_s / 10, 0.01))

    def _unlock(self) -> None:
        if self._descriptor >= 0:
            self._set_lock(fcntl.F_UNLCK, 0)

    def _set_lock(self, kind: int, byte: int) -> bool:
        # These locks belong to the open file, not the process, so two clients in one process are two.
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLK, _LOCK.pack(kind, os.SEEK_SET, byte, 1, 0))
        except (BlockingIOError, PermissionError):
            return False
        except OSError as error:
            if error.errno is None or kind == fcntl.F_UNLCK:
                raise
            raise errors.Refused(
                f"Cannot lock {self._path}: {str(error.strerror).lower()}. "
                "Use a file system with locks, or a shoal:// store."
            ) from error
        return True

    def _is_held(self, byte: int, count: int) -> bool:
        """By another client, on any of these bytes."""
        query = _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, count, 0)
        return _LOCK.unpack(fcntl.fcntl(self._descriptor, fcntl.F_OFD_GETLK, query))[0] != fcntl.F_UNLCK


def _records(body: bytes) -> list[Record]:
    records, at = [], 0
    while at < len(body):
        kind, key_bytes, value_bytes = _RECORD.unpack_from(body, at)
        key_end = at + _RECORD.size + key_bytes
        records.append(Record(Kind(kind), body[at + _RECORD.size : key_end], body[key_end : key_end + value_bytes]))
        at = key_end + value_bytes
    return records
