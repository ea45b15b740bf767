"""The manifest: what a checkpoint holds and where. docs/checkpoint-format.md is its specification.

An *entry* is one tensor or plain value of the state. A tensor is stored in *pieces*, each a box of it with a
checksum. A *shard* is the file of the pieces that one rank wrote.
"""

import json
import math
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import msgspec
import xxhash

from shoal._errors import CorruptCheckpoint, Error
from shoal.checkpoint._boxes import Box, Shape, tile

NAME = "shoal-manifest.json"
FORMAT = "shoal-checkpoint"
VERSION = 2  # the latest. A save writes the oldest version that can hold its state
PIECE_BYTES = 16 << 20

# For each dtype, the bytes of an element and its name in safetensors, if a shard uses one.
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
# Matches only a tag, because JSON escapes the quotes in a string, and a dict's own keys are stored in pairs.
_VERSION_2_TAG = re.compile(r'\{"(?:subclass|instance|constant|quantized|compressed|nested|uninitialized)":')
_SEAL = b'"checksum":"%s"}\n'
_SEAL_BYTES = len(_SEAL % bytes(16))

checksum = xxhash.xxh3_64_hexdigest

# The way from the top of the state to an entry. A step is a dict's key (str or int), or else one of
# ("list", index), ("tuple", index), ("key", the encoded form of any other dict key, its text), and
# ("inner", a name) for an inner tensor of a wrapper subclass.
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


class Entry(msgspec.Struct):
    key: str
    path: Path
    rank: int | None = None  # whose copy it is, if it was saved per rank
    dtype: str = ""  # empty for a plain value
    shape: Shape = ()
    pieces: list[Piece] = msgspec.field(default_factory=list)
    numpy: bool = False
    value: Any = None  # in its encoded form
    ranks: tuple[int, ...] = ()  # those that held a DTensor under `per_rank`, if it was several but not all
    # The classes of the containers that begin with this entry, or of the entry itself: each as the number of steps
    # up to it, the name of the class, and the attributes.
    classes: tuple[Any, ...] = ()
    by_dcp: bool = False  # DCP flattened the state, which loses empty dicts, the types of keys and their order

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


def inner_step(box: Box, shape: Shape, name: str | None) -> tuple[str, str]:
    """The step to an inner tensor of the wrapper that holds a box. With no name, to a box that is a plain tensor."""
    ranges = ",".join(f"{start}:{start + size}" for start, size in zip(*box, strict=True))
    names = ([] if box[1] == shape else [f"[{ranges}]"]) + ([] if name is None else [name])
    return "inner", ".".join(names)


def subclass_value(dtype: str, shape: Shape, parts: Mapping[Box, Any]) -> Any:
    """The value of an entry whose parts are wrapper subclasses, given the description of each."""
    return {"subclass": msgspec.to_builtins([dtype, shape, sorted(parts.items(), key=lambda part: part[0])])}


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
        "version": _version_for(manifest.entries),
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


def _version_for(entries: list[Entry]) -> int:
    values = [entry.value for entry in entries if not entry.dtype]
    keys = [step[1] for entry in entries for step in entry.path if type(step) is tuple and step[0] == "key"]
    is_of_a_mesh = any(entry.ranks and entry.rank is not None for entry in entries)
    return 2 if is_of_a_mesh or _VERSION_2_TAG.search(json.dumps([values, keys], check_circular=False)) else 1


def seal(document: dict[str, Any]) -> bytes:
    """A JSON object whose last line is the checksum of all before it."""
    text = json.dumps(document, separators=(",", ":"), allow_nan=False, check_circular=False)
    body = f"{text[:-1]},\n".encode()
    return body + _SEAL % checksum(body).encode()


def _dump_entry(entry: Entry) -> dict[str, Any]:
    record: dict[str, Any] = {"path": entry.path}
    if entry.rank is not None:
        record["rank"] = entry.rank
    if entry.ranks:
        record["ranks"] = entry.ranks
    if entry.classes:
        record["classes"] = entry.classes
    if entry.by_dcp:
        record["dcp"] = True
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
    path: Annotated[tuple[str | int | tuple[Any, ...], ...], msgspec.Meta(min_length=1)]
    rank: Count | None = None
    value: Any = msgspec.UNSET
    dtype: str = ""
    shape: Counts | None = None
    pieces: list[tuple[Counts, Counts, Count, Count, str]] | None = None
    numpy: Any = False
    dcp: bool = False
    ranks: Counts = ()
    classes: tuple[tuple[Count, str, list[tuple[str, str | int | float | bool | None]] | None], ...] = ()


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
        return Entry(key, path, rank, value=record.value, ranks=record.ranks, classes=record.classes, by_dcp=record.dcp)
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
    return Entry(
        key, path, rank, dtype, shape, pieces, record.numpy is True, None, record.ranks, record.classes, record.dcp
    )


def _is_step(step: Any) -> bool:
    if not isinstance(step, list | tuple):
        return type(step) in (str, int)
    if step[0] in ("list", "tuple"):
        return type(step[1]) is int and step[1] >= 0
    return (step[0], len(step)) in (("key", 3), ("inner", 2)) and type(step[-1]) is str


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)
