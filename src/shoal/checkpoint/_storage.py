"""A folder on a disk or behind an fsspec URL, with the few operations that checkpoints need."""

import contextlib
import ctypes
import errno
import fcntl
import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from shoal._errors import Error
from shoal._lifecycle import forks

Location = str | os.PathLike[str]
Bytes = bytes | memoryview

_BLOCK_BYTES = 8 << 20
_PUT_BYTES = 32 << 20
_MOST_UPLOAD_PARTS = 9000  # S3 admits 10,000
_SYNC_FILE_RANGE_WRITE = 2

_sync_file_range = ctypes.CDLL(None).sync_file_range
_sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]
_locks: set[int] = set()


def open_folder(location: Location, options: Mapping[str, Any] | None = None) -> "Folder":
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise ValueError(f"a checkpoint's place must be the path or URL of a folder, not {location!r}")
    url = os.fspath(location)
    if "://" not in url:  # fsspec would read a "::" in a plain path as a chain of URLs
        return LocalFolder(LocalFileSystem(), os.path.abspath(os.path.expanduser(url)), url)
    system, path = fsspec.url_to_fs(url, **(options or {}))
    return (LocalFolder if isinstance(system, LocalFileSystem) else Folder)(system, path, url)


class Folder:
    """An absent file reads as None. Storage that cannot be reached raises, and is never taken for empty."""

    def __init__(self, system: fsspec.AbstractFileSystem, path: str, url: str) -> None:
        self._system = system
        self._path = path
        self._url = url

    def __str__(self) -> str:
        scheme, mark, rest = self._url.partition("://")
        return scheme + mark + rest.split("@", 1)[-1] if "@" in rest.split("/")[0] else self._url  # no password

    def child(self, name: str) -> "Folder":
        return type(self)(self._system, self._at(name), posixpath.join(self._url, name))

    def create(self) -> None:
        # An object store has no folders, and its `makedirs` would create a bucket of a mistyped name.
        if not self._system.async_impl or hasattr(self._system, "fs"):
            self._system.makedirs(self._path, exist_ok=True)

    def sizes(self) -> dict[str, int]:
        """The size of all that is in the folder, by name. Empty if there is no folder."""
        return {name: item["size"] for name, item in self._listing().items()}

    def folders(self) -> list[str]:
        return [name for name, item in self._listing().items() if item["type"] == "directory" or item.get("islink")]

    def size(self, name: str) -> int | None:
        self._system.invalidate_cache()
        try:
            return self._system.size(self._at(name))
        except FileNotFoundError:
            return None

    def read(self, name: str) -> bytes | None:
        self._system.invalidate_cache()
        try:
            return self._system.cat_file(self._at(name))
        except (FileNotFoundError, IsADirectoryError):
            return None

    def open(self, name: str) -> BinaryIO:
        self._system.invalidate_cache()
        return self._system.open(self._at(name), "rb", block_size=_BLOCK_BYTES)

    def write(self, name: str, blocks: Iterable[Bytes], size: int) -> None:
        """Writes a new file of `size` bytes, which is durable on return."""
        part_bytes = max(2 * _BLOCK_BYTES, size // _MOST_UPLOAD_PARTS)
        with self._system.open(self._at(name), "wb", block_size=part_bytes) as file:
            for block in blocks:
                file.write(block)

    def replace(self, name: str, blocks: Iterable[Bytes], size: int, draft: str) -> None:
        """Sets a file's content in one step. `draft` is a free name to use on the way."""
        renames = not self._system.async_impl and type(self._system).mv is not fsspec.AbstractFileSystem.mv
        if size <= _PUT_BYTES and not renames:
            self._system.pipe_file(self._at(name), b"".join(blocks))  # in an object store, a put is atomic
            return
        with self._removed_on_failure(draft):
            self.write(draft, blocks, size)
            if renames:
                self._system.mv(self._at(draft), self._at(name))
            else:
                self._system.cp_file(self._at(draft), self._at(name))
                self.remove([draft])

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                self._system.rm_file(self._at(name))

    def remove_if_empty(self) -> None:
        if not self.sizes():
            with contextlib.suppress(OSError, ValueError):  # in an object store it is gone already
                self._system.rmdir(self._path)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Keeps other writers out, where the storage can."""
        yield

    @contextlib.contextmanager
    def _removed_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with contextlib.suppress(Exception):
                self.remove([name])
            raise

    def _listing(self) -> dict[str, dict[str, Any]]:
        self._system.invalidate_cache()
        try:
            items = self._system.ls(self._path, detail=True)
        except FileNotFoundError:
            return {}
        return {posixpath.basename(item["name"].rstrip("/")): item for item in items}

    def _at(self, name: str) -> str:
        return posixpath.join(self._path, name)


class LocalFolder(Folder):
    def create(self) -> None:
        new, path = [], self._path
        while not os.path.isdir(path):
            new.append(path)
            path = os.path.dirname(path)
        os.makedirs(self._path, exist_ok=True)
        for path in new:
            _sync_folder(os.path.dirname(path))

    def open(self, name: str) -> BinaryIO:
        return open(self._at(name), "rb", buffering=1 << 16)

    def write(self, name: str, blocks: Iterable[Bytes], size: int) -> None:
        with _naming(self._at(name)), open(self._at(name), "xb", buffering=1 << 18) as file:
            written = started = 0
            for block in blocks:
                written += file.write(block)
                if written - started >= _BLOCK_BYTES:  # the disk works from now on, not only from the fsync
                    _sync_file_range(file.fileno(), started, written - started, _SYNC_FILE_RANGE_WRITE)
                    started = written
            file.flush()
            os.fsync(file.fileno())
        _sync_folder(self._path)

    def replace(self, name: str, blocks: Iterable[Bytes], size: int, draft: str) -> None:
        with self._removed_on_failure(draft):
            self.write(draft, blocks, size)
            os.replace(self._at(draft), self._at(name))
        _sync_folder(self._path)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        descriptor = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise Error(f"another save is writing to {self}. Give each writer a folder of its own.") from None
        except OSError:
            pass  # some network file systems have no locks
        _locks.add(descriptor)
        try:
            yield
        finally:
            _unlock(descriptor)


def _unlock(descriptor: int) -> None:
    if descriptor in _locks:
        _locks.remove(descriptor)
        os.close(descriptor)


@forks.in_child
def _drop_inherited_locks() -> None:
    """Or a DataLoader's worker, forked during a save, would hold the lock for as long as it lives."""
    for descriptor in list(_locks):
        _unlock(descriptor)


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    """A failed write, unlike a failed open, does not say which file it was."""
    try:
        yield
    except OSError as error:
        if error.errno:
            error.filename = error.filename or path
        raise
