"""The steps that make a checkpoint appear and disappear whole. One rank takes them."""

import contextlib
import logging
from collections.abc import Iterable
from datetime import UTC, datetime

from shoal._errors import Error
from shoal.checkpoint import _manifest
from shoal.checkpoint._find import DCP_METADATA, read_manifest
from shoal.checkpoint._manifest import Entry, Manifest, Shard
from shoal.checkpoint._storage import Folder

_log = logging.getLogger("shoal")


def commit(
    folder: Folder,
    save_id: str,
    shards: list[Shard],
    entries: list[Entry],
    step: int | None = None,
    metric: float | None = None,
) -> None:
    """Turns durable shards into the folder's checkpoint, and then deletes the one that they replace."""
    sizes = folder.sizes()
    # A network file system may answer a listing from its cache, so ask again by name.
    unseen = [
        rank
        for rank, shard in enumerate(shards)
        if sizes.get(shard.name) != shard.size and folder.size(shard.name) != shard.size
    ]
    if unseen:
        raise Error(
            f"rank 0 cannot see what ranks {unseen} wrote to {folder}. All ranks must save to the same "
            "folder on the same storage: a shared file system, or a URL such as s3://bucket/folder."
        )
    dcp_metadata = folder.read(DCP_METADATA) if DCP_METADATA in sizes else None
    supersedes = None if dcp_metadata is None else _manifest.checksum(dcp_metadata)
    created = datetime.now(UTC).isoformat(timespec="seconds")
    manifest = Manifest(save_id, created, len(shards), shards, entries, step, metric, supersedes)
    content = _manifest.dump(manifest)
    folder.replace(_manifest.NAME, [content], len(content), _manifest.draft_name(save_id))
    try:
        folder.remove(leftovers(sizes, save_id))
    except Exception as error:
        _log.warning("saved %s, but could not delete the files of an earlier save: %s", folder, error)


def leftovers(names: Iterable[str], current_id: str | None) -> list[str]:
    """Those of the files that other saves wrote."""
    return [name for name in names if _manifest.save_id_of(name) not in (None, current_id)]


def clear_crashed_saves(folder: Folder) -> None:
    """Deletes the shards that no manifest names. The caller holds the folder's lock."""
    names = folder.sizes()
    if _manifest.NAME not in names:
        folder.remove(leftovers(names, None))
    elif len({_manifest.save_id_of(name) for name in names} - {None}) > 1:
        with contextlib.suppress(Error):  # without a manifest that we can read, any of them may matter
            manifest = read_manifest(folder)
            folder.remove(leftovers(names, manifest.id) if manifest else [])


def delete(folder: Folder) -> None:
    """Deletes a checkpoint, its manifest first, and leaves any other files."""
    folder.remove([_manifest.NAME])
    folder.remove(leftovers(folder.sizes(), None))
    folder.remove_if_empty()
