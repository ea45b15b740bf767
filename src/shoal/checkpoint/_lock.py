"""The lock that turns a second writer of a folder away before it writes. Safety does not rest on it: see _commit.py.

It is `flock` on a regular file that is open for writing, which is the only kind that NFS passes to its server. The
holder deletes the file, so a folder at rest has none.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator

from shoal._errors import Error
from shoal._lifecycle import forks

NAME = "shoal.lock"

_ATTEMPTS = 5  # bounded, as some mounts give one file ever new inode numbers
_descriptors: set[int] = set()


@contextlib.contextmanager
def hold(path: str, folder: str) -> Iterator[None]:
    """Raises if another writer holds the lock. Where the file system has no locks, it goes on without one."""
    descriptor = _acquire(path, folder)
    try:
        yield
    finally:
        if descriptor is not None and descriptor in _descriptors:
            _release(path, descriptor)


def _acquire(path: str, folder: str) -> int | None:
    for _ in range(_ATTEMPTS):
        try:
            with forks.no_fork:
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
                _descriptors.add(descriptor)
        except OSError:
            return None  # another user's file, or a store that opens no file twice
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _close(descriptor)
            raise Error(f"another save is writing to {folder}. Give each writer a folder of its own.") from None
        except OSError:
            return descriptor
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return descriptor
        _close(descriptor)  # the last holder deleted this file after we had opened it
    return None


def _release(path: str, descriptor: int) -> None:
    """Deletes the file while it is still locked, so that nobody takes a lock on it that the next writer misses."""
    try:
        os.remove(path)
    except PermissionError:  # Mountpoint for S3 deletes no file that is open for writing
        _close(descriptor)
        with contextlib.suppress(OSError):
            os.remove(path)
        return
    except OSError:
        pass
    _close(descriptor)


def _close(descriptor: int) -> None:
    with forks.no_fork, contextlib.suppress(OSError):
        _descriptors.remove(descriptor)
        os.close(descriptor)


@forks.in_child
def _close_inherited_locks() -> None:
    """Or a DataLoader's worker, forked during a save, would hold the lock for as long as it lives."""
    for descriptor in list(_descriptors):
        _close(descriptor)
