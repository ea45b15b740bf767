"""The safetensors file format: the header's length in 8 bytes, the header in JSON, then the tensors with no gaps."""

import collections
import json
import math
import struct
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NamedTuple

import msgspec

from shoal._errors import CorruptCheckpoint, Error
from shoal.checkpoint._boxes import Shape
from shoal.checkpoint._manifest import DTYPES, Count, Shard, checksum, size_of
from shoal.checkpoint._storage import Folder

SUFFIX = ".safetensors"
MAX_HEADER_BYTES = 100_000_000  # the safetensors library refuses a longer header
METADATA = "__metadata__"

# Each dtype's name in a header. Version 1 of shoal's format shows the last four as bytes in its own shards.
SHARD_CODES = {dtype: code for dtype, (_, code) in DTYPES.items() if code}
CODES = SHARD_CODES | {
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn_x2": "F4",  # a header counts the 4-bit numbers, and torch counts pairs of them
}
_DTYPES_BY_CODE = {code: dtype for dtype, code in CODES.items()}

Layout = tuple[str, str, Shape]  # a stored tensor's name, dtype and shape


class Stored(NamedTuple):
    dtype: str
    shape: Shape
    offset: int  # from the start of the file


class Header(NamedTuple):
    file: Shard
    tensors: dict[str, Stored]
    metadata: dict[str, str]


class _Record(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=64)]
    data_offsets: tuple[Count, Count]


def make_header(
    layouts: Iterable[Layout], metadata: Mapping[str, str], codes: Mapping[str, str]
) -> tuple[bytes, list[int]]:
    """The start of a file, and the offset in it of each tensor and of the end.

    A dtype that is not in `codes` is shown as bytes, with one more dimension for those of an element.
    """
    table: dict[str, object] = {METADATA: metadata}
    ends = [0]
    for name, dtype, shape in layouts:
        while name in table:
            name += "~"
        ends.append(ends[-1] + size_of(dtype, shape))
        code = codes.get(dtype)
        if code is None:
            code, shape = "U8", (*shape, DTYPES[dtype][0])
        elif code == "F4":
            shape = (*shape[:-1], 2 * math.prod(shape[-1:]))
        table[name] = {"dtype": code, "shape": shape, "data_offsets": ends[-2:]}
    text = json.dumps(table, separators=(",", ":"), check_circular=False).encode()
    text += b" " * (-(8 + len(text)) % 64)
    return struct.pack("<Q", len(text)) + text, [8 + len(text) + end for end in ends]


def read_header(folder: Folder, name: str) -> Header:
    """Checks a file's header in full, and that its tensors fill the rest of the file exactly."""
    where = folder.child(name)
    size = folder.size(name) if where.is_file() else None
    if size is None:
        raise CorruptCheckpoint(f"{where} is missing")
    try:
        head = _header_bytes(folder, name, size)
        table = msgspec.convert(parse_json(head[8:].decode()), dict[str, Any])
        metadata = msgspec.convert(table.pop(METADATA, None) or {}, dict[str, str])
        tensors = {key: _stored(key, record, len(head), where) for key, record in table.items()}
        end = len(head)
        for offset, length, key in sorted((t.offset, size_of(t.dtype, t.shape), key) for key, t in tensors.items()):
            if offset != end:
                raise ValueError(f"tensor {key!r} overlaps the one before it, or leaves a gap")
            end += length
        if end != size:
            raise ValueError(f"it has {size} bytes, and its header describes {end}")
    except (ValueError, RecursionError) as error:
        raise CorruptCheckpoint(f"{where} is damaged, or is not a safetensors file: {error}") from None
    return Header(Shard(name, size, len(head), checksum(head)), tensors, metadata)


def parse_json(content: str | bytes) -> Any:
    """Refuses an object that repeats a name, since readers disagree on which value counts."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            ((repeated, _),) = collections.Counter(name for name, _ in pairs).most_common(1)
            raise ValueError(f"it lists {repeated!r} twice")
        return result

    return json.loads(content, object_pairs_hook=unique)


def _header_bytes(folder: Folder, name: str, size: int) -> bytes:
    if size < 8:
        raise ValueError("it has no header")
    with folder.open(name, readahead=False) as file:
        prefix = file.read(8)
        length = int.from_bytes(prefix, "little")
        if prefix == b"version ":
            raise ValueError("it is a Git LFS pointer. Run `git lfs pull` to fetch the weights.")
        if length > min(size - 8, MAX_HEADER_BYTES):
            limit = f"the file has {size}" if length > size - 8 else f"the format allows {MAX_HEADER_BYTES}"
            raise ValueError(f"its header would have {length} bytes, and {limit}")
        return prefix + file.read(length)


def _stored(key: str, fields: Any, data_start: int, where: Folder) -> Stored:
    try:
        record = msgspec.convert(fields, _Record)
    except msgspec.ValidationError as error:
        raise ValueError(f"tensor {key!r} is described wrongly: {error}") from None
    dtype, shape, (start, end) = _DTYPES_BY_CODE.get(record.dtype), record.shape, record.data_offsets
    if dtype is None:
        raise Error(f"tensor {key!r} in {where} has the dtype {record.dtype!r}, for which torch has no type")
    if record.dtype == "F4":
        if not shape or shape[-1] % 2:
            raise Error(f"tensor {key!r} in {where} has rows of 4-bit numbers that torch cannot hold in pairs")
        shape = (*shape[:-1], shape[-1] // 2)
    if end - start != size_of(dtype, shape) or size_of(dtype, tuple(filter(None, shape))) >> 63:
        raise ValueError(f"tensor {key!r} has {end - start} bytes, which do not fit {dtype}{list(shape)}")
    return Stored(dtype, shape, data_start + start)
