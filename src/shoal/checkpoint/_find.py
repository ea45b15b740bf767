"""Finds out what kind of checkpoint a folder holds, and opens it."""

from typing import TYPE_CHECKING, NamedTuple

from shoal.checkpoint import _manifest
from shoal.checkpoint._manifest import Manifest
from shoal.checkpoint._storage import Folder

if TYPE_CHECKING:
    from shoal.checkpoint._source import Source

DCP_METADATA = ".metadata"


class Found(NamedTuple):
    """It holds no folder, so that one rank can send it to the others."""

    by_dcp: bool
    content: bytes  # of the manifest, or of DCP's metadata

    def manifest(self, folder: Folder) -> Manifest:
        return _manifest.parse(self.content, str(folder.child(_manifest.NAME)))


def read_manifest(folder: Folder) -> Manifest | None:
    """shoal's manifest, whether or not DCP has saved over it."""
    content = folder.read(_manifest.NAME)
    return None if content is None else Found(False, content).manifest(folder)


def holds_checkpoint(folder: Folder) -> bool:
    """Whether a save to it has finished. What it wrote may be damaged."""
    try:
        return any(folder.size(name) is not None for name in (_manifest.NAME, DCP_METADATA))
    except NotADirectoryError:
        return False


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


def open_source(folder: Folder, found: Found, allow_pickle: bool) -> "Source":
    """Unlike the rest of this module, this imports torch."""
    from shoal.checkpoint._dcp_source import DcpSource
    from shoal.checkpoint._source import ShoalSource

    if found.by_dcp:
        return DcpSource(folder, found.content, allow_pickle)
    return ShoalSource(folder, found.manifest(folder), allow_pickle)
