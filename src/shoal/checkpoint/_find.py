"""Finds out what kind of checkpoint a place holds: shoal's, DCP's, or safetensors weights."""

import contextlib
from typing import NamedTuple

from shoal.checkpoint import _current, _manifest
from shoal.checkpoint._hugging_face import INDEX, MODEL, SHARD, Weights, find_weights
from shoal.checkpoint._manifest import Manifest
from shoal.checkpoint._safetensors import SUFFIX
from shoal.checkpoint._storage import Folder

DCP_METADATA = ".metadata"


class Found(NamedTuple):
    """A checkpoint of shoal's or DCP's. It holds no folder, so that one rank can send it to the others."""

    by_dcp: bool
    content: bytes  # of the manifest, or of DCP's metadata

    def manifest(self, folder: Folder) -> Manifest:
        return _current.parse(folder, self.content)


Checkpoint = Found | Weights


def holds_checkpoint(folder: Folder) -> bool:
    """Whether shoal or DCP has committed a checkpoint to the folder. That does not rule out damage."""
    try:
        named = any(folder.size(name) is not None for name in (_manifest.NAME, DCP_METADATA))
        return named or _current.read(folder) is not None
    except NotADirectoryError:
        return False


def find(folder: Folder) -> Found | None:
    """The checkpoint of shoal's or DCP's in a folder. If both have saved there, the later one."""
    try:
        ours, theirs = _current.read(folder), folder.read(DCP_METADATA)
    except NotADirectoryError:
        return None
    if ours is None:
        return None if theirs is None else Found(True, theirs)
    found = Found(False, ours)
    if theirs is None or found.manifest(folder).supersedes == _manifest.checksum(theirs):
        return found
    return Found(True, theirs)


def find_any(place: Folder) -> Checkpoint | None:
    """As `find`, and failing that, the weights of a safetensors file or a Hugging Face folder."""
    return find(place) or find_weights(place)


def require(place: Folder, weights_only: bool = False) -> Checkpoint:
    """With `weights_only`, a checkpoint of shoal's or DCP's beside the safetensors weights is ignored."""
    if found := find_weights(place) if weights_only else find_any(place):
        return found
    if place.is_file():
        raise FileNotFoundError(f"there is no checkpoint in {place}: it is neither a folder nor a safetensors file.")
    with contextlib.suppress(NotADirectoryError):
        place.check_path()  # names a dangling link
    expected = f"{MODEL} or {INDEX}" if weights_only else f"{_manifest.NAME}, {MODEL} or {INDEX}"
    raise FileNotFoundError(f"there is no checkpoint in {place}: it has no {expected}.{hint(place)}")


def hint(folder: Folder) -> str:
    """A sentence on what a folder without a checkpoint holds instead, or nothing."""
    sizes = folder.sizes()
    names = sorted(sizes)
    if steps := [name for name in names if name.startswith("step-")]:
        return f" It looks like a Manager's root: use Manager.restore, or name a step, as in {folder.child(steps[-1])}."
    if _current.saves_in(sizes):
        return " A save to it has not finished."
    if any(map(SHARD.fullmatch, names)):
        return " It has shards but no index, so a download or an export to it has not finished."
    if files := [name for name in names if name.endswith((SUFFIX, f"{SUFFIX}.index.json"))]:
        return f" Name the file that you want, as in {folder.child(files[0])}."
    if any(name.startswith("pytorch_model") for name in names):
        return " Its weights are pickles, which shoal does not read. Convert them with `save_pretrained`."
    if "snapshots" in names:
        return f" It looks like a model in the hub's cache: name a folder in {folder.child('snapshots')}."
    return ""
