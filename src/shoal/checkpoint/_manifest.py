"""The manifest: what a checkpoint holds and where. docs/checkpoint-format.md is its specification.

An *entry* is one tensor or plain value of the state. A tensor is stored in *pieces*, each a box of it with a
checksum. A *shard* is the file of the pieces that one rank wrote.
"""

import json
import math
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import msgspec
import xxhash

from shoal._errors import CorruptCheckpoint, Error
from shoal.checkpoint._boxes import Box, Shape, tile

NAME = "shoal-manifest.json"
FORMAT = "shoal-checkpoint"
VERSION = 1
PIECE_BYTES = 16 << 20

# For each dtype, the bytes of an element and its name in safetensors, if it has one there.
DTYPES: dict[str, tuple[int, str | None]] = {
    "bool": (1, "BOOL"),
    **{f"int{bits}": (bits // 8, f"I{bits}") for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (bits // 8, f"U{bits}") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (bits // 8, f"F{bits}") for bits in (16, 32, 64)},
    "bfloat16": (2, "BF16"),
    "complex32": (4, None),
    "complex64": (8, "C64"),
    "complex128": (16, None),
    "float8_e4m3fn": (1, "F8_E4M3"),
    "float8_e5m2": (1, "F8_E5M2"),
    "float8_e4m3fnuz": (1, None),
    "float8_e5m2fnuz": (1, None),
    "float8_e8m0fnu": (1, None),
    "float4_e2m1fn_x2": (1, None),
}

_SAVE_FILE = re.compile(r"shoal-([0-9a-f]{16})-(?:[0-9]{5,}\.safetensors|manifest\.tmp)")
_SEAL = b'"checksum":"%s"}\n'
_SEAL_BYTES = len(_SEAL % bytes(16))

checksum = xxhash.xxh3_64_hexdigest

# The way from the top of the state to an entry. A step is a dict's key (str or int), or else one of
# ("list", index), ("tuple", index) and ("key", the encoded form of any other dict key, its text).
Path = tuple[Any, ...]

Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
Counts = tuple[Count, ...]


class Piece(NamedTuple):
    box: Box
    shard: int
    offset: int
    checksum: str


class Shard(NamedTuple):
    name: str
    size: Count
    header_size: Count
    header_checksum: str


@dataclass(slots=True)
class Entry:
    key: str
    path: Path
    rank: int | None = None  # whose it is, if each rank keeps its own
    dtype: str = ""  # empty for a plain value
    shape: Shape = ()
    pieces: list[Piece] = field(default_factory=list)
    numpy: bool = False
    value: Any = None  # in its encoded form

    @property
    def label(self) -> str:
        return self.key if self.rank is None else f"{self.key}@rank{self.rank}"

    @property
    def size(self) -> int:
        return size_of(self.dtype, self.shape) if self.dtype else 0

    def summary(self) -> str:
        return f"{self.dtype}{list(self.shape)}" if self.dtype else "a plain value"


@dataclass
class Manifest:
    id: str
    created: str
    world_size: int
    shards: list[Shard]
    entries: list[Entry]
    step: int | None = None  # set by a Manager, and only by one
    metric: float | None = None
    supersedes: str | None = None  # the checksum of the DCP metadata that was in the folder

    def has_its_shards(self, sizes: Mapping[str, int]) -> bool:
        """Whether a listing of the folder shows each shard at its full size."""
        return all(sizes.get(shard.name) == shard.size for shard in self.shards)


def size_of(dtype: str, shape: Shape) -> int:
    return DTYPES[dtype][0] * math.prod(shape)


def step_text(step: Any) -> str:
    return step if type(step) is str else str(step[-1] if isinstance(step, tuple | list) else step)


def step_kind(step: Any) -> str:
    return "key" if type(step) in (str, int) else step[0]


def key_of(path: Path) -> str:
    return ".".join(map(step_text, path))


def join(key: str | None, name: str) -> str:
    return name if key is None else f"{key}.{name}"


def is_within(key: str, root: str) -> bool:
    return key == root or key.startswith(root + ".")


def new_id() -> str:
    return secrets.token_hex(8)


def shard_name(save_id: str, rank: int) -> str:
    return f"shoal-{save_id}-{rank:05}.safetensors"


def draft_name(save_id: str) -> str:
    return f"shoal-{save_id}-manifest.tmp"


def save_id_of(name: str) -> str | None:
    """Which save wrote a shard or draft. None for any other file."""
    match = _SAVE_FILE.fullmatch(name)
    return match and match[1]


def dump(manifest: Manifest) -> bytes:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "id": manifest.id,
        "created": manifest.created,
        "world_size": manifest.world_size,
        "step": manifest.step,
        "metric": None if manifest.metric is None else repr(manifest.metric),
        "supersedes": manifest.supersedes,
        "shards": [shard._asdict() for shard in manifest.shards],
        "entries": [_dump_entry(entry) for entry in manifest.entries],
    }
    return seal(document)


def seal(document: dict[str, Any]) -> bytes:
    """A JSON object whose last line is the checksum of all before it."""
    text = json.dumps(document, separators=(",", ":"), allow_nan=False, check_circular=False)
    body = f"{text[:-1]},\n".encode()
    return body + _SEAL % checksum(body).encode()


def _dump_entry(entry: Entry) -> dict[str, Any]:
    record: dict[str, Any] = {"path": entry.path}
    if entry.rank is not None:
        record["rank"] = entry.rank
    if not entry.dtype:
        record["value"] = entry.value
        return record
    record["dtype"] = entry.dtype
    record["shape"] = entry.shape
    record["pieces"] = [(*box, shard, offset, digest) for box, shard, offset, digest in entry.pieces]
    if entry.numpy:
        record["numpy"] = True
    return record


class _Header(msgspec.Struct):
    id: str
    created: Any
    world_size: Count
    step: Count | None
    metric: str | float | None
    supersedes: Any
    shards: list[dict[str, Any]]
    entries: list[Any]


class _EntryRecord(msgspec.Struct, gc=False):
    path: Annotated[tuple[str | int | list[Any], ...], msgspec.Meta(min_length=1)]
    rank: Count | None = None
    value: Any = msgspec.UNSET
    dtype: str = ""
    shape: Counts | None = None
    pieces: list[tuple[Counts, Counts, Count, Count, str]] | None = None
    numpy: Any = False


def parse(content: bytes, where: str) -> Manifest:
    """Validates a manifest in full, so that no later code has to."""
    try:
        document = json.loads(content)  # msgspec's decoder would refuse a key with a lone surrogate
        _require(document["format"] == FORMAT, "it is not the manifest of a checkpoint")
        version = document["version"]
        _require(type(version) is int and version > 0, f"its version is {version!r}")
        newer = f"has format version {version}, and this shoal reads versions up to {VERSION}"
        if content[-_SEAL_BYTES:] != _SEAL % checksum(content[:-_SEAL_BYTES]).encode():
            raise ValueError("its checksum does not match" + (f". It also {newer}" if version > VERSION else ""))
        if version > VERSION:
            raise Error(f"{where} {newer}. Upgrade shoal to read it.")
        return _parse_document(msgspec.convert(document, _Header))
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CorruptCheckpoint(f"{where} is damaged: {reason}") from None


def _parse_document(header: _Header) -> Manifest:
    shards = msgspec.convert([[record[name] for name in Shard._fields] for record in header.shards], list[Shard])
    _require(header.world_size == len(shards), "it does not list one shard for each rank")
    for rank, shard in enumerate(shards):
        is_own = shard.name == shard_name(header.id, rank) and save_id_of(shard.name) is not None
        _require(is_own, f"it names the file {shard.name!r}, which is not a shard in its own folder")
        _require(shard.header_size <= shard.size, f"it gives {shard.name} an impossible size")
    entries = [_parse_entry(record, shards) for record in header.entries]
    _require(len({(entry.key, entry.rank) for entry in entries}) == len(entries), "it lists a key twice")
    metric = None if header.metric is None else float(header.metric)
    return Manifest(
        header.id, str(header.created), header.world_size, shards, entries, header.step, metric, header.supersedes
    )


def _parse_entry(fields: Any, shards: list[Shard]) -> Entry:
    try:
        record = msgspec.convert(fields, _EntryRecord)
    except msgspec.ValidationError as error:
        raise ValueError(f"key {key_of(fields['path'])!r} has a bad field: {error}") from None
    path, rank, dtype, shape = record.path, record.rank, record.dtype, record.shape
    key = key_of(path)
    if not all(map(_is_step, path)) or (rank is not None and rank >= len(shards)):
        raise ValueError(f"key {key!r} has a bad path or rank")
    if record.value is not msgspec.UNSET:
        return Entry(key, path, rank, value=record.value)
    if dtype not in DTYPES or shape is None or record.pieces is None:
        raise ValueError(f"key {key!r} has a bad dtype or shape")
    pieces = []
    for start, sizes, shard, offset, digest in record.pieces:
        if shard >= len(shards):
            raise ValueError(f"key {key!r} has a bad piece")
        if not shards[shard].header_size <= offset <= shards[shard].size - size_of(dtype, sizes):
            raise ValueError(f"a piece of key {key!r} lies outside {shards[shard].name}")
        pieces.append(Piece((start, sizes), shard, offset, digest))
    if not tile(tuple([piece.box for piece in pieces]), shape):
        raise ValueError(f"the pieces of key {key!r} do not make up its shape")
    return Entry(key, path, rank, dtype, shape, pieces, record.numpy is True)


def _is_step(step: Any) -> bool:
    if type(step) is not list:
        return True
    return (
        len(step) == 3 if step[0] == "key" else step[0] in ("list", "tuple") and type(step[1]) is int and step[1] >= 0
    )


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)
