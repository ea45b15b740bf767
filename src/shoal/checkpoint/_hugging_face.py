"""Finds the weights in a safetensors file or a Hugging Face folder, and lists them as a checkpoint's entries.

Such a folder holds `model.safetensors`, or else shards and an index that gives each tensor's shard.
"""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NamedTuple

import msgspec

from shoal._errors import CorruptCheckpoint, Error
from shoal.checkpoint._boxes import tile
from shoal.checkpoint._manifest import Count, Entry, Path, Piece, Shard, _is_step, key_of
from shoal.checkpoint._safetensors import MAX_HEADER_BYTES, SUFFIX, Header, parse_json, read_header
from shoal.checkpoint._storage import Folder

MODEL = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARD = re.compile(r"(?P<rank>shard-\d+-)?model(\.safetensors)?-\d+-of-\d+\.safetensors")
# What an export adds to a file's metadata, as JSON under a prefix and the key: a plain value, and a path in the state.
VALUE_PREFIX, PATH_PREFIX = "value:", "path:"

_DCP_OFFSETS = "DCP_SHARDING_INFO"  # the metadata in which DCP says where in its tensor each chunk starts


class Weights(NamedTuple):
    """What the headers describe. It holds no folder, so that one rank can send it to the others."""

    files: list[Shard]
    entries: list[Entry]  # their pieces have no checksums
    named_by_file: bool

    def folder(self, place: Folder) -> Folder:
        """Where the files are, given the place in which these weights were found."""
        return place.split()[0] if self.named_by_file else place


class _Index(msgspec.Struct):
    weight_map: Annotated[dict[str, str], msgspec.Meta(min_length=1)]


class _Chunk(msgspec.Struct):
    saved_offsets: tuple[Count, ...]


def find_weights(place: Folder) -> Weights | None:
    """`place` is a folder, a safetensors file or an index. In a folder the order of choice is `from_pretrained`'s."""
    if named_by_file := place.is_file():
        folder, name = place.split()
        names = [name]
    else:
        folder, names = place, _model_files(list(place.sizes()))
    if not names:
        return None
    weight_map = _read_index(folder, names[0]) if names[0].endswith(".index.json") else {}
    try:
        headers = [read_header(folder, name) for name in sorted(set(weight_map.values())) or names]
    except Error:
        if named_by_file and not names[0].endswith((SUFFIX, ".index.json")):
            return None
        raise
    return Weights([header.file for header in headers], _entries(folder, headers, weight_map), named_by_file)


def _model_files(names: list[str]) -> list[str]:
    for name in (MODEL, INDEX):
        if name in names:
            return [name]
    indexes = [name for name in names if name.endswith(f"{SUFFIX}.index.json")]
    if len(indexes) == 1:
        return indexes
    # DCP's writer with `save_distributed` leaves files for each rank, and no index.
    return sorted(name for name in names if (match := SHARD.fullmatch(name)) and match["rank"])


def _read_index(folder: Folder, name: str) -> dict[str, str]:
    """The file of each tensor."""
    try:
        if not folder.child(name).is_file():
            raise ValueError("it is not a file, or is a link to a missing one")
        if (folder.size(name) or 0) > MAX_HEADER_BYTES:
            raise ValueError(f"it has more than {MAX_HEADER_BYTES} bytes")
        weight_map = msgspec.convert(parse_json(folder.read(name) or b""), _Index).weight_map
        files = {file: posixpath.normpath(file) for file in set(weight_map.values())}
        for file, normal in files.items():
            if normal.partition("/")[0] in ("", ".", "..") or not file.isprintable():
                raise ValueError(f"it names the file {file!r}, which is not in its own folder")
    except (ValueError, RecursionError) as error:
        raise CorruptCheckpoint(f"{folder.child(name)} is damaged: {error}") from None
    return {key: files[file] for key, file in weight_map.items()}


def _entries(folder: Folder, headers: list[Header], weight_map: Mapping[str, str]) -> list[Entry]:
    parts: dict[str, list[Entry]] = {key: [] for key in weight_map}
    for number, header in enumerate(headers):
        name = header.file.name
        try:
            for entry in _file_entries(header, number):
                if weight_map.get(entry.key, name) == name:
                    parts.setdefault(entry.key, []).append(entry)
        except (ValueError, LookupError, RecursionError) as error:
            raise CorruptCheckpoint(f"{folder.child(name)} has damaged metadata: {error}") from None
    for key, found in parts.items():
        if not found:
            raise CorruptCheckpoint(f"{folder.child(weight_map[key])} lacks the tensor {key!r} that the index lists")
    return [_joined(folder, found) for found in parts.values()]


def _joined(folder: Folder, parts: list[Entry]) -> Entry:
    """One entry from the parts of a tensor, of which there are several if DCP wrote it from several ranks."""
    entry = parts[0]
    if len(parts) == 1 and (not entry.size or [piece.box[1] for piece in entry.pieces] == [entry.shape]):
        return entry
    entry.shape = tuple(map(max, zip(*(part.shape for part in parts), strict=False)))
    entry.pieces = [piece for part in parts for piece in part.pieces]
    same_dtype = all(part.dtype == entry.dtype for part in parts)
    if not (same_dtype and tile(tuple(piece.box for piece in entry.pieces), entry.shape)):
        raise CorruptCheckpoint(f"the files in {folder} do not hold each element of tensor {entry.key!r} once")
    return entry


def _file_entries(header: Header, number: int) -> Iterator[Entry]:
    """The entries as far as one file shows them. A tensor's shape reaches to the end of this file's part."""
    metadata = header.metadata
    chunks = msgspec.convert(json.loads(metadata.get(_DCP_OFFSETS, "{}")), dict[str, _Chunk])
    for key, (dtype, shape, offset) in header.tensors.items():
        start = chunks[key].saved_offsets if key in chunks else (0,) * len(shape)
        pieces = [] if 0 in shape else [Piece((start, shape), number, offset, "")]
        end = tuple(map(sum, zip(start, shape, strict=True)))
        yield Entry(key, _path(metadata, key), dtype=dtype, shape=end, pieces=pieces)
    for name, text in metadata.items():
        key = name.removeprefix(VALUE_PREFIX)
        if key != name and PATH_PREFIX + key in metadata:
            yield Entry(key, _path(metadata, key), value=json.loads(text))


def _path(metadata: Mapping[str, str], key: str) -> Path:
    text = metadata.get(PATH_PREFIX + key)
    if text is None:
        return (key,)
    path: Path = msgspec.convert(json.loads(text), tuple[str | int | list[Any], ...])
    if not (path and all(map(_is_step, path)) and key_of(path) == key):
        raise ValueError(f"key {key!r} has a bad path")
    return path
