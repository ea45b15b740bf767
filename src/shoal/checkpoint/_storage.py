"""A folder on a disk or behind an fsspec URL, with the few operations that checkpoints need."""

import asyncio
import contextlib
import ctypes
import errno
import functools
import os
import posixpath
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

import fsspec
import fsspec.asyn
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem

from shoal.checkpoint import _lock

Location = str | os.PathLike[str]
Bytes = bytes | memoryview

_BLOCK_BYTES = 8 << 20
_PUT_BYTES = 32 << 20
_MOST_UPLOAD_PARTS = 9000  # S3 admits 10,000
_MOST_EXECUTOR_THREADS = 32  # of an event loop's default executor
_SYNC_FILE_RANGE_WRITE = 2
# How a mounted store says that it has no rename, or none onto an existing file.
_RENAME_DECLINED = (errno.ENOSYS, errno.ENOTSUP, errno.EEXIST, errno.EPERM, errno.EACCES, errno.EXDEV, errno.EINVAL)

_sync_file_range = ctypes.CDLL(None).sync_file_range
_sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]


def open_folder(location: Location, options: Mapping[str, Any] | None = None) -> "Folder":
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise ValueError(f"a checkpoint's place must be the path or URL of a folder, not {location!r}")
    url = os.fspath(location)
    if "://" not in url:  # fsspec would read a "::" in a plain path as a chain of URLs
        path = os.path.expanduser(url)
        # Not `abspath`, which cancels "link/.." where the operating system follows the link.
        return LocalFolder(LocalFileSystem(), path if os.path.isabs(path) else os.path.join(os.getcwd(), path), url)
    system, path = fsspec.url_to_fs(url, **(options or {}))
    return (LocalFolder if isinstance(system, LocalFileSystem) else Folder)(system, path, url)


class Folder:
    """An absent file reads as None. Storage that cannot be reached raises, and is never taken for empty."""

    def __init__(self, system: fsspec.AbstractFileSystem, path: str, url: str) -> None:
        self._cached = system
        # A cache in the URL, such as "filecache::", serves only `open`: it would hide that a manifest has changed.
        self._system = self._innermost = system.fs if isinstance(system, CachingFileSystem) else system
        while isinstance(getattr(self._innermost, "fs", None), fsspec.AbstractFileSystem):
            self._innermost = self._innermost.fs
        self._is_object_store = self._innermost.async_impl
        self._path = path
        self._url = url

    def __str__(self) -> str:
        scheme, mark, rest = self._url.partition("://")
        return scheme + mark + rest.split("@", 1)[-1] if "@" in rest.split("/")[0] else self._url  # no password

    def child(self, name: str) -> "Folder":
        return type(self)(self._cached, self._at(name), posixpath.join(self._url, name))

    def split(self) -> tuple["Folder", str]:
        """The folder above this place, and the last name. A link of that name is not followed."""
        parent, name = posixpath.split(self._path.rstrip("/"))
        first, mark, rest = self._url.rpartition("://")
        return type(self)(self._cached, parent, first + mark + posixpath.dirname(rest.rstrip("/")) or "."), name

    def is_file(self) -> bool:
        return self._system.isfile(self._path)

    def check_path(self) -> None:
        """Raises unless this is a folder, or a place where none has been made yet."""
        items = list(self._listing().values())  # the listing of a file is that file
        if len(items) == 1 and items[0]["type"] == "file" and items[0]["name"].lstrip("/") == self._path.lstrip("/"):
            raise NotADirectoryError(errno.ENOTDIR, f"{self} is a file. Checkpoints need a folder.")

    def create(self) -> None:
        # An object store has no folders, and its `makedirs` would create a bucket of a mistyped name.
        if not self._is_object_store:
            self._system.makedirs(self._path, exist_ok=True)

    def sizes(self) -> dict[str, int]:
        """The size of all that is in the folder, by name. Empty if there is no folder."""
        return {name: item["size"] for name, item in self._listing().items()}

    def folders(self) -> list[str]:
        """The names of the folders in this one, and of links that may lead to a folder."""
        return [name for name, item in self._listing().items() if _may_be_folder(item)]

    def links(self) -> set[str]:
        return {name for name, item in self._listing().items() if _is_link(item)}

    def size(self, name: str) -> int | None:
        self._system.invalidate_cache()
        with _unless_missing():
            return self._system.size(self._at(name))
        return None

    def read(self, name: str) -> bytes | None:
        self._system.invalidate_cache()
        with _unless_missing(), contextlib.suppress(IsADirectoryError):
            return self._system.cat_file(self._at(name))
        return None

    def open(self, name: str, readahead: bool = True) -> BinaryIO:
        self._system.invalidate_cache()
        options = self._block_size(_BLOCK_BYTES) if readahead else {"cache_type": "none"}
        return self._cached.open(self._at(name), "rb", **options)

    def touch(self, name: str) -> None:
        """Makes an empty file, which need not survive a power cut."""
        self._system.pipe_file(self._at(name), b"")

    def write(self, name: str, blocks: Iterable[Bytes], size: int) -> None:
        """Writes a new file of `size` bytes, which is durable on return."""
        part_bytes = max(2 * _BLOCK_BYTES, size // _MOST_UPLOAD_PARTS)
        with self._system.open(self._at(name), "wb", **self._block_size(part_bytes)) as file:
            for block in blocks:
                file.write(block)

    def replace(self, name: str, blocks: Iterable[Bytes], size: int, draft: str) -> None:
        """Sets a file's content, in one step if the store can. `draft` is a free name to use on the way."""
        if self._is_object_store and size <= _PUT_BYTES:
            self._system.pipe_file(self._at(name), b"".join(blocks))  # a put is atomic
            return
        with self.removed_on_failure(draft):
            self.write(draft, blocks, size)
        self.rename(draft, name)

    def rename(self, old: str, new: str) -> None:
        """Renames a file on any store, in one step if the store can."""
        if not self.rename_atomically(old, new):
            self.rename_in_steps(old, new)

    def rename_atomically(self, old: str, new: str) -> bool:
        """Puts `old` in the place of `new` in one step. Returns False, with `old` still there, if the store will not.

        Stores decline in their own ways: HDFS says nothing, DBFS raises FileExistsError, SMB and FTP raise errors of
        their own. So the answer comes from looking at `old`. In an object store the step is a copy on the server.
        """
        renames = not self._is_object_store and type(self._innermost).mv is not fsspec.AbstractFileSystem.mv
        try:
            (self._system.mv if renames else self._system.cp_file)(self._at(old), self._at(new))
        except Exception:
            if self.size(old) is None:
                raise
            return False
        if renames:
            return self.size(old) is None
        with contextlib.suppress(PermissionError):  # a bucket may allow writes and forbid deletes
            self.remove([old])
        return True

    def rename_in_steps(self, old: str, new: str) -> None:
        """For a store that has declined one step. A kill may leave `new` absent or cut short, and `old` whole."""
        with contextlib.suppress(PermissionError):  # the store may still let it be overwritten
            self.remove([new])
        if self.rename_atomically(old, new):
            return
        with self.open(old) as file:
            self.write(new, iter(functools.partial(file.read, _BLOCK_BYTES), b""), self.size(old) or 0)
        with contextlib.suppress(PermissionError):
            self.remove([old])

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            try:
                self._remove(self._at(name))
            except Exception:
                if self.size(name) is not None:  # stores have many errors for a file that is gone already
                    raise

    def remove_if_empty(self) -> None:
        if not self.sizes():
            with contextlib.suppress(OSError, ValueError):  # in an object store it is gone already
                self._system.rmdir(self._path)

    @contextlib.contextmanager
    def removed_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with contextlib.suppress(Exception):
                self.remove([name])
            raise

    def lock(self) -> AbstractContextManager[None]:
        """Keeps other writers out, where the storage can."""
        return contextlib.nullcontext()

    def start_threads(self) -> None:
        """Starts the threads in which an object store's client looks up host names, which it would do on demand."""
        if self._is_object_store:
            _fill_executor(self._innermost.loop)

    def _block_size(self, size: int) -> dict[str, int]:
        """Only object stores gain from large blocks, and DBFS refuses any size but its own."""
        return {"block_size": size} if self._is_object_store else {}

    def _remove(self, path: str) -> None:
        try:
            self._system.rm_file(path)
        except NotImplementedError:  # DBFS has only `rm`, which in other stores takes the path for a pattern
            self._system.rm(path)

    def _listing(self) -> dict[str, dict[str, Any]]:
        self._system.invalidate_cache()
        with _unless_missing():
            items = self._system.ls(self._path, detail=True)
            return {posixpath.basename(item["name"].rstrip("/")): item for item in items}
        return {}

    def _at(self, name: str) -> str:
        return posixpath.join(self._path, name)


class LocalFolder(Folder):
    def check_path(self) -> None:
        self._missing_folders()

    def create(self) -> None:
        missing = self._missing_folders()
        os.makedirs(self._path, exist_ok=True)
        for path in missing:
            _sync_folder(os.path.dirname(path))

    def open(self, name: str, readahead: bool = True) -> BinaryIO:
        return open(self._at(name), "rb", buffering=1 << 16 if readahead else 0)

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

    def rename_atomically(self, old: str, new: str) -> bool:
        try:
            os.replace(self._at(old), self._at(new))
        except OSError as error:
            if error.errno in _RENAME_DECLINED and os.path.exists(self._at(old)):
                return False
            raise
        _sync_folder(self._path)
        return not os.path.exists(self._at(old))

    def lock(self) -> AbstractContextManager[None]:
        return _lock.hold(self._at(_lock.NAME), str(self))

    def _remove(self, path: str) -> None:
        os.remove(path)

    def _listing(self) -> dict[str, dict[str, Any]]:
        with _unless_missing(), contextlib.suppress(NotADirectoryError), os.scandir(self._path) as entries:
            return {entry.name: item for entry in entries if (item := _describe(entry))}
        return {}

    def _missing_folders(self) -> list[str]:
        """The folders on the path that do not exist yet. Raises if a file or a broken link is in their way."""
        missing, path = [], self._path.rstrip("/") or "/"
        while not os.path.lexists(path):
            missing.append(path)
            path = os.path.dirname(path)
        if os.path.isdir(path):
            return missing
        try:
            os.stat(path)
        except FileNotFoundError:
            problem = f"{path} is a link to {os.readlink(path)}, which does not exist. Is its disk mounted?"
            raise FileNotFoundError(errno.ENOENT, problem) from None
        raise NotADirectoryError(errno.ENOTDIR, f"{path} is a file. Checkpoints need a folder.")


@functools.cache
def _fill_executor(loop: asyncio.AbstractEventLoop) -> None:
    """An executor that has all the threads it may have never tries to start another."""

    async def occupy() -> None:
        all_started = threading.Event()
        try:
            for _ in range(_MOST_EXECUTOR_THREADS):
                loop.run_in_executor(None, all_started.wait)
        finally:
            all_started.set()

    fsspec.asyn.sync(loop, occupy)


def _is_link(item: dict[str, Any]) -> bool:
    return item["type"] == "link" or bool(item.get("islink"))


def _may_be_folder(item: dict[str, Any]) -> bool:
    return item["type"] == "directory" or (_is_link(item) and item["type"] != "file")


def _describe(entry: os.DirEntry[str]) -> dict[str, Any] | None:
    """An item of a listing, in fsspec's form, with links followed. None if it has just been deleted."""
    try:
        return {
            "size": entry.stat().st_size,
            "type": "directory" if entry.is_dir() else "file",
            "islink": entry.is_symlink(),
        }
    except OSError as error:
        if entry.is_symlink():
            return {"size": 0, "type": "link"}
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return None
        raise


@contextlib.contextmanager
def _unless_missing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not isinstance(error, FileNotFoundError) and error.errno != errno.ENOENT:  # SMB sets only the number
            raise


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some file systems cannot sync a folder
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
