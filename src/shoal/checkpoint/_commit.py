"""The steps that make a checkpoint appear and disappear whole. One rank takes them.

Each save has an id, which is in the names of its files. Besides shards, these are:

- a *marker*, an empty file that gives the save the right to commit;
- a *draft* of the manifest, which the commit renames to the manifest's fixed name;
- a *backup* of the manifest, only on a store that cannot rename onto a file. There the old manifest has to go before
  the new one comes, and readers use the backup meanwhile (_current.py).

A lock usually keeps a second writer out, but it may fail without a word. So a crashed save cannot be told from a
running one, and two rules keep one checkpoint whole all the same:

1. Fence before deleting. A save writes its draft, checks its marker, and then renames. Whoever would delete its shards
   deletes its marker, then its draft, and then looks whether it has committed. If it has not by then, it never will.
2. A save deletes only the saves that it saw before it made its own marker. So no two delete each other.
"""

import contextlib
import errno
import logging
from collections.abc import Collection
from datetime import UTC, datetime

from shoal._errors import Error
from shoal.checkpoint import _current, _manifest
from shoal.checkpoint._current import backup_name, marker_name, owner, saves_in
from shoal.checkpoint._find import DCP_METADATA
from shoal.checkpoint._manifest import Entry, Manifest, Shard, draft_name
from shoal.checkpoint._storage import Folder

_log = logging.getLogger("shoal")


class Commit:
    """One save's claim on a folder. Make it under the folder's lock, before any shard is written under its `id`."""

    def __init__(self, folder: Folder) -> None:
        self.id = _manifest.new_id()
        self._folder = folder
        self._marker, self._draft = marker_name(self.id), draft_name(self.id)
        self._renamed = False
        sizes = folder.sizes()
        self._earlier = saves_in(sizes)
        self._replaces = _manifest.NAME in sizes
        if has_crashed_saves(sizes):
            with contextlib.suppress(Exception):  # `finish` tries again, and warns
                clear(folder, self._earlier)
        folder.touch(self._marker)
        if self._replaces:
            with folder.removed_on_failure(self._marker):
                self._check_replaceable()

    def finish(
        self, shards: list[Shard], entries: list[Entry], step: int | None = None, metric: float | None = None
    ) -> None:
        """Turns durable shards into the folder's checkpoint, and then deletes the one that they replace."""
        folder, sizes = self._folder, self._folder.sizes()
        self._check_shards(shards, sizes)
        dcp_metadata = folder.read(DCP_METADATA) if DCP_METADATA in sizes else None
        supersedes = None if dcp_metadata is None else _manifest.checksum(dcp_metadata)
        created = datetime.now(UTC).isoformat(timespec="seconds")
        content = _manifest.dump(Manifest(self.id, created, len(shards), shards, entries, step, metric, supersedes))
        try:
            self._publish(content)
        except Exception:
            self._check_marker()  # the likelier cause
            raise
        self._renamed = True
        self._read_back(content)
        try:
            self._delete_earlier(sizes, content)
            folder.remove([self._marker])
        except Exception as error:
            _log.warning("saved %s, but could not delete the files that it no longer needs: %s", folder, error)

    def abort(self) -> bool:
        """Deletes the files of a failed save. Returns False, and keeps them, if it may have taken effect."""
        if self._renamed:
            self._folder.remove([self._marker])
            return False
        if not self._replaces:
            self._folder.remove([self._draft])
        return self.id in clear(self._folder, {self.id})

    def _check_replaceable(self) -> None:
        """Tries on files of its own what the commit will do to the manifest, so as to fail before the upload."""
        folder = self._folder
        folder.touch(self._draft)
        with contextlib.suppress(OSError, NotImplementedError):
            folder.remove([self._draft])
        if folder.size(self._draft) is not None and not folder.rename_atomically(self._draft, self._marker):
            raise PermissionError(
                errno.EPERM,
                f"{folder} holds a checkpoint, and its storage lets no file be replaced or deleted. Save to a new "
                "folder, or allow deletes (in Mountpoint for S3, with --allow-delete).",
            )

    def _check_shards(self, shards: list[Shard], sizes: dict[str, int]) -> None:
        # A network file system may answer a listing from its cache, so ask again by name.
        unseen = [
            rank
            for rank, shard in enumerate(shards)
            if sizes.get(shard.name) != shard.size and self._folder.size(shard.name) != shard.size
        ]
        if unseen:
            self._check_marker()
            raise Error(
                f"rank 0 cannot see what ranks {unseen} wrote to {self._folder}. All ranks must save to the same "
                "folder on the same storage: a shared file system, or a URL such as s3://bucket/folder."
            )

    def _check_marker(self) -> None:
        if self._folder.read(self._marker) is None:  # NFS asks its server on an open, and not always on a stat
            raise Error(
                f"another save is writing to {self._folder}, or it is being deleted, so this save was given up. "
                "Give each writer a folder of its own."
            )

    def _publish(self, content: bytes) -> None:
        folder = self._folder
        folder.write(self._draft, [content], len(content))
        self._check_marker()
        if not folder.rename_atomically(self._draft, _manifest.NAME):
            folder.write(backup_name(self.id), [content], len(content))
            self._check_marker()
            folder.rename_in_steps(self._draft, _manifest.NAME)

    def _read_back(self, content: bytes) -> None:
        if self._folder.read(_manifest.NAME) != content:
            raise Error(
                f"the manifest of {self._folder} does not read back as it was written, so no checkpoint was deleted. "
                "Either another save is writing to the same folder, or the storage has dropped the write."
            )

    def _delete_earlier(self, sizes: dict[str, int], content: bytes) -> None:
        if drafts := [name for name in map(draft_name, sorted(self._earlier)) if name in sizes]:
            self._folder.remove(drafts)
            self._read_back(content)  # one of them may have been renamed first
        self._folder.remove(_files_of(sizes, self._earlier))


def has_crashed_saves(sizes: dict[str, int]) -> bool:
    """Whether a listing shows more of shoal's files than one finished save leaves."""
    saves = saves_in(sizes)
    unfinished = any(marker_name(save_id) in sizes or draft_name(save_id) in sizes for save_id in saves)
    return unfinished or len(saves) > (_manifest.NAME in sizes)


def clear(folder: Folder, saves: Collection[str]) -> set[str]:
    """Fences these saves, and deletes those that are not, and cannot become, the checkpoint. Returns their ids.

    Raises shoal.Error if the manifest cannot be understood, as any of them may then matter.
    """
    folder.remove(map(marker_name, sorted(saves)))
    if (manifest := _read_manifest(folder)) and manifest.has_its_shards(folder.sizes()):
        folder.remove(map(draft_name, sorted(saves)))
    sizes = folder.sizes()
    # The drafts first: one that is renamed meanwhile is then seen as the manifest.
    kept = [*(copy for copy, _ in _current.whole_copies(folder, sizes)), _read_manifest(folder)]
    dead = set(saves) - {manifest.id for manifest in kept if manifest}
    folder.remove(_files_of(sizes, dead))
    return dead


def delete(folder: Folder) -> None:
    """Deletes a checkpoint, its manifest first, and leaves any other files."""
    with folder.lock():
        sizes = folder.sizes()
        folder.remove([_manifest.NAME, *_files_of(sizes, saves_in(sizes))])
    folder.remove_if_empty()


def _files_of(sizes: dict[str, int], saves: Collection[str]) -> list[str]:
    """In the order in which to delete them: markers, drafts and backups sort after the shards' digits."""
    return sorted((name for name in sizes if owner(name) in saves), reverse=True)


def _read_manifest(folder: Folder) -> Manifest | None:
    """The file of that name, with no regard to drafts and backups."""
    content = folder.read(_manifest.NAME)
    return None if content is None else _current.parse(folder, content)
