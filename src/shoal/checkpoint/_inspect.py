"""What `shoal ckpt ls`, `show` and `verify` report. torch is imported only for a checkpoint of DCP's."""

import json
from collections.abc import Callable, Iterator

from shoal._errors import CorruptCheckpoint, Error
from shoal.checkpoint._find import Found, find, open_source
from shoal.checkpoint._manifest import Entry, Manifest, save_id_of, size_of
from shoal.checkpoint._shards import ShardReader
from shoal.checkpoint._storage import Folder

Progress = Callable[[int], object]  # is told of each number of bytes that is done


def checkpoints(root: Folder) -> Iterator[tuple[Folder, Found | Error | None]]:
    """The root if it is a checkpoint, and otherwise those in it. None stands for an unfinished save."""
    for folder in [root, *map(root.child, sorted(root.folders()))]:
        try:
            found: Found | Error | None = find(folder)
            listed = bool(found) or any(map(save_id_of, folder.sizes()))
        except Error as error:
            found, listed = error, True
        except PermissionError as error:  # such as lost+found, which must not hide the others
            found, listed = Error(str(error)), True
        if listed:
            yield folder, found
            if folder is root:
                return


def entries_of(folder: Folder, found: Found, allow_pickle: bool) -> list[Entry]:
    if not found.by_dcp:
        return found.manifest(folder).entries
    return open_source(folder, found, allow_pickle).entries


def value_text(entry: Entry) -> str:
    """A plain value of shoal's format as the manifest has it, cut to a line."""
    text = json.dumps(entry.value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def damage(folder: Folder, found: Found, progress: Progress, allow_pickle: bool) -> list[str]:
    """Reads every byte of a checkpoint, and returns all that is wrong with it."""
    if found.by_dcp:
        problems = _dcp_damage(folder, found.content, progress, allow_pickle)
    else:
        problems = _shoal_damage(folder, found.manifest(folder), progress)
    return list(dict.fromkeys(problems))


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
