"""What `shoal ckpt ls`, `show` and `verify` report. torch is imported only for a checkpoint of DCP's."""

import json
from collections.abc import Callable, Iterator

from shoal._errors import CorruptCheckpoint, Error
from shoal.checkpoint._current import saves_in
from shoal.checkpoint._find import Checkpoint, find_any, holds_checkpoint
from shoal.checkpoint._hugging_face import SHARD, Weights
from shoal.checkpoint._manifest import PIECE_BYTES, Entry, Manifest, size_of
from shoal.checkpoint._shards import ShardReader
from shoal.checkpoint._storage import Folder

Progress = Callable[[int], object]  # called with the number of bytes done since the last call


def checkpoints(root: Folder) -> Iterator[tuple[Folder, Checkpoint | Error | None]]:
    """The root if it is a checkpoint, and otherwise those in it. None stands for an unfinished save or export.

    A run often ends with a Hugging Face model beside its steps, so such a root does not hide the folders in it.
    """
    yield from _listed(root)
    if not (root.is_file() or holds_checkpoint(root)):
        for folder in map(root.child, sorted(root.folders())):
            yield from _listed(folder)


def _listed(place: Folder) -> Iterator[tuple[Folder, Checkpoint | Error | None]]:
    try:
        found = find_any(place)
        if found or saves_in(sizes := place.sizes()) or any(map(SHARD.fullmatch, sizes)):
            yield place, found
    except Error as error:
        yield place, error
    except PermissionError as error:  # such as lost+found, which must not hide the others
        yield place, Error(str(error))


def entries_of(folder: Folder, found: Checkpoint, allow_pickle: bool) -> list[Entry]:
    if isinstance(found, Weights):
        return found.entries
    if not found.by_dcp:
        return found.manifest(folder).entries
    from shoal.checkpoint._dcp_source import DcpSource

    return DcpSource(folder, found.content, allow_pickle).entries


def value_text(entry: Entry) -> str:
    """A plain value in its JSON form, cut to a line."""
    text = json.dumps(entry.value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def damage(folder: Folder, found: Checkpoint, progress: Progress, allow_pickle: bool) -> list[str]:
    """Reads every byte of a checkpoint, and returns all that is wrong with it."""
    if isinstance(found, Weights):
        problems = _weights_damage(folder, found, progress)
    elif found.by_dcp:
        problems = _dcp_damage(folder, found.content, progress, allow_pickle)
    else:
        problems = _shoal_damage(folder, found.manifest(folder), progress)
    return list(dict.fromkeys(problems))


def _weights_damage(place: Folder, weights: Weights, progress: Progress) -> Iterator[str]:
    """The headers have been checked, and there are no checksums. This shows that the storage can deliver the rest."""
    scratch = memoryview(bytearray(PIECE_BYTES))
    with ShardReader(weights.folder(place), weights.files, readahead=False) as reader:
        for index, file in enumerate(weights.files):
            try:
                for at in range(file.header_size, file.size, PIECE_BYTES):
                    block = scratch[: file.size - at]
                    reader.read_runs(None, index, [at], block)
                    progress(len(block))
            except CorruptCheckpoint as error:
                yield str(error)


def _dcp_damage(folder: Folder, metadata: bytes, progress: Progress, allow_pickle: bool) -> Iterator[str]:
    from shoal.checkpoint._dcp_source import DcpSource

    source = DcpSource(folder, metadata, allow_pickle)
    for entry in source.entries:
        for piece in entry.pieces if entry.dtype else [entry.value]:
            try:
                source.check(entry.key, piece)
            except CorruptCheckpoint as error:
                yield str(error)
        progress(entry.size)


def _shoal_damage(folder: Folder, manifest: Manifest, progress: Progress) -> Iterator[str]:
    pieces = [(entry, piece) for entry in manifest.entries for piece in entry.pieces]
    scratch = memoryview(bytearray())
    with ShardReader(folder, manifest.shards) as reader:
        for entry, piece in sorted(pieces, key=lambda pair: (pair[1].shard, pair[1].offset)):
            size = size_of(entry.dtype, piece.box[1])
            try:
                reader.file(piece.shard, entry.label)  # first, so that a false size in the manifest takes no memory
                scratch = scratch if len(scratch) >= size else memoryview(bytearray(size))
                reader.read_into(entry.label, piece, scratch[:size])
            except CorruptCheckpoint as error:
                yield str(error)
            progress(size)
        for unread in set(range(len(manifest.shards))) - {piece.shard for _, piece in pieces}:
            try:
                reader.file(unread)
            except CorruptCheckpoint as error:
                yield str(error)
