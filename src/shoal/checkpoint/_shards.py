"""Writes and reads shards, which are safetensors files."""

from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, Self

import xxhash

from shoal._errors import CorruptCheckpoint
from shoal.checkpoint._boxes import Box, Shape
from shoal.checkpoint._manifest import DTYPES, Piece, Shard, checksum
from shoal.checkpoint._runs import read_runs
from shoal.checkpoint._safetensors import SHARD_CODES, Layout, make_header
from shoal.checkpoint._storage import Bytes, Folder

_BLOCK_BYTES = 1 << 20  # hashed while it is still in the CPU's cache


def piece_name(key: str, box: Box, shape: Shape) -> str:
    if box[1] == shape:
        return key
    return f"{key}[{','.join([f'{start}:{start + size}' for start, size in zip(*box, strict=True)])}]"


def alignment_order(dtype: str) -> int:
    """A sort key. safetensors allows no padding, so wide elements go first to stay aligned."""
    return -DTYPES[dtype][0]


def write_shard(
    folder: Folder, name: str, layouts: Sequence[Layout], contents: Iterable[memoryview]
) -> tuple[Shard, list[tuple[int, str]]]:
    """Writes one durable shard. Returns its record, and each piece's offset and checksum."""
    head, offsets = make_header(layouts, {"format": "pt"}, SHARD_CODES)
    digests = []

    def blocks() -> Iterator[Bytes]:
        yield head
        for content in contents:
            digest = xxhash.xxh3_64()
            for at in range(0, len(content), _BLOCK_BYTES):
                block = content[at : at + _BLOCK_BYTES]
                digest.update(block)
                yield block
            digests.append(digest.hexdigest())

    folder.write(name, blocks(), offsets[-1])
    return Shard(name, offsets[-1], len(head), checksum(head)), list(zip(offsets[:-1], digests, strict=True))


class ShardReader:
    """Reads pieces and checks them. It holds one shard open at a time, so ask for them in order."""

    def __init__(self, folder: Folder, shards: Sequence[Shard], readahead: bool = True) -> None:
        self._folder = folder
        self._shards = shards
        self._readahead = readahead
        self._open: tuple[int, BinaryIO] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def read_into(self, key: str, piece: Piece, target: memoryview) -> None:
        file = self.file(piece.shard, key)
        file.seek(piece.offset)
        digest = xxhash.xxh3_64()
        for at in range(0, len(target), _BLOCK_BYTES):
            block = target[at : at + _BLOCK_BYTES]
            if file.readinto(block) != len(block):  # type: ignore[attr-defined]
                raise self._damage(piece.shard, key, "is cut short")
            digest.update(block)
        if digest.hexdigest() != piece.checksum:
            raise self._damage(piece.shard, key, f"fails its checksum in the piece at byte {piece.offset}")

    def read_runs(self, key: str | None, index: int, offsets: Sequence[int], target: memoryview) -> None:
        """Fills `target` from runs of equal length at these offsets of a shard, with no checksum."""
        if not read_runs(self.file(index, key), offsets, target):
            raise self._damage(index, key, "is cut short")

    def file(self, index: int, key: str | None = None) -> BinaryIO:
        """A shard, open, with its size and header checked."""
        if self._open and self._open[0] == index:
            return self._open[1]
        self._close()
        shard = self._shards[index]
        size = self._folder.size(shard.name)
        if size != shard.size:
            raise self._damage(index, key, "is missing" if size is None else f"has {size} bytes, not {shard.size}")
        try:
            file = self._folder.open(shard.name, self._readahead)
        except FileNotFoundError:  # another job has just deleted it
            raise self._damage(index, key, "is missing") from None
        self._open = index, file
        if checksum(file.read(shard.header_size)) != shard.header_checksum:
            self._close()
            raise self._damage(index, key, "fails its checksum in the header")
        return file

    def _close(self) -> None:
        if self._open:
            self._open[1].close()
            self._open = None

    def _damage(self, index: int, key: str | None, what: str) -> CorruptCheckpoint:
        loss = "" if key is None else f", so key {key!r} cannot be read"
        return CorruptCheckpoint(f"{self._folder.child(self._shards[index].name)} {what}{loss}")
