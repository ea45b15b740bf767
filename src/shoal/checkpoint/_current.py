"""Which save a folder holds. The manifest says, unless a commit in several steps was cut short: see _commit.py."""

import contextlib
import re
from collections.abc import Mapping

from shoal._errors import CorruptCheckpoint, Error
from shoal.checkpoint import _manifest
from shoal.checkpoint._manifest import Manifest, draft_name
from shoal.checkpoint._storage import Folder

_MARKER_OR_BACKUP = re.compile(r"shoal-([0-9a-f]{16})-(?:writing|manifest\.json)")


def marker_name(save_id: str) -> str:
    return f"shoal-{save_id}-writing"


def backup_name(save_id: str) -> str:
    return f"shoal-{save_id}-manifest.json"


def owner(name: str) -> str | None:
    """The id of the save that wrote this shard, marker, draft or backup. None for any other file."""
    match = _MARKER_OR_BACKUP.fullmatch(name)
    return match[1] if match else _manifest.save_id_of(name)


def saves_in(sizes: Mapping[str, int]) -> set[str]:
    """The ids of the saves that have a file in a listing."""
    return {save_id for name in sizes if (save_id := owner(name))}


def read(folder: Folder) -> bytes | None:
    """The content of the manifest that counts, which may be damaged. None if the folder holds no checkpoint.

    If the manifest is absent, damaged or short of a shard, the newest draft or backup that has its shards counts.
    """
    content = folder.read(_manifest.NAME)
    try:
        sizes = folder.sizes()
    except Exception as error:  # a web server, or a folder's permissions, may allow reads and no listing
        if content is None and not isinstance(error, PermissionError):
            raise
        return content
    if not _copies(sizes):
        return content
    try:
        if content is not None and parse(folder, content).has_its_shards(sizes):
            return content
    except CorruptCheckpoint:
        pass
    except Error:  # of a newer version
        return content
    # Within one second, a save that still has its draft is the later one.
    copies = [(copy.created, draft_name(copy.id) in sizes, text) for copy, text in whole_copies(folder, sizes)]
    return max(copies)[-1] if copies else content


def manifest(folder: Folder) -> Manifest | None:
    """As `read`, but parsed. Raises shoal.Error for a manifest that is damaged, or of a newer version."""
    content = read(folder)
    return None if content is None else parse(folder, content)


def whole_copies(folder: Folder, sizes: Mapping[str, int]) -> list[tuple[Manifest, bytes]]:
    """The drafts and backups in a listing that are undamaged and have all their shards, each with its content."""
    copies = []
    for name in _copies(sizes):
        with contextlib.suppress(CorruptCheckpoint):
            content = folder.read(name) or b""
            if (copy := parse(folder, content, name)).has_its_shards(sizes):
                copies.append((copy, content))
    return copies


def parse(folder: Folder, content: bytes, name: str = _manifest.NAME) -> Manifest:
    return _manifest.parse(content, str(folder.child(name)))


def _copies(sizes: Mapping[str, int]) -> list[str]:
    names = [name for save_id in sorted(saves_in(sizes)) for name in (draft_name(save_id), backup_name(save_id))]
    return [name for name in names if name in sizes]
