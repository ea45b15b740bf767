"""Finds out what kind of checkpoint a folder holds."""

from typing import NamedTuple

from shoal.checkpoint import _manifest
from shoal.checkpoint._commit import DCP_METADATA
from shoal.checkpoint._manifest import Manifest
from shoal.checkpoint._storage import Folder


class Found(NamedTuple):
    by_dcp: bool
    content: bytes  # of the manifest, or of DCP's metadata

    def manifest(self, folder: Folder) -> Manifest:
        return _manifest.parse(self.content, str(folder.child(_manifest.NAME)))


def find(folder: Folder) -> Found | None:
    """If both shoal and DCP have saved to the folder, the one that did so last."""
    try:
        ours, theirs = folder.read(_manifest.NAME), folder.read(DCP_METADATA)
    except NotADirectoryError:
        return None
    if ours is None:
        return None if theirs is None else Found(True, theirs)
    found = Found(False, ours)
    if theirs is None or found.manifest(folder).supersedes == _manifest.checksum(theirs):
        return found
    return Found(True, theirs)


def require(folder: Folder) -> Found:
    if found := find(folder):
        return found
    try:
        names = sorted(folder.sizes())
    except NotADirectoryError:
        names = []
    hint = ""
    if steps := [name for name in names if name.startswith("step-")]:
        latest = folder.child(steps[-1])
        hint = f" It looks like a Manager's root: use Manager.restore, or name a step, as in {latest}."
    elif any(map(_manifest.save_id_of, names)):
        hint = " A save to it has not finished."
    raise FileNotFoundError(f"there is no checkpoint in {folder}: it has no {_manifest.NAME}.{hint}")
