"""What `shoal ckpt diff`, `export` and `import` do. They stream, so a checkpoint need not fit in memory."""

import json
from collections.abc import Iterator
from typing import Any

import torch

from shoal._wording import printable
from shoal.checkpoint import _commit, _manifest, _values
from shoal.checkpoint._boxes import Box, slices, split, whole
from shoal.checkpoint._dcp_source import DcpSource
from shoal.checkpoint._inspect import Progress
from shoal.checkpoint._manifest import DTYPES, Entry, Piece, is_within
from shoal.checkpoint._pieces import piece_boxes
from shoal.checkpoint._shards import alignment_order, header, piece_name, write_shard
from shoal.checkpoint._source import Source
from shoal.checkpoint._storage import Bytes, Folder
from shoal.checkpoint._tensors import bytes_of

_BLOCK_BYTES = 32 << 20


def differences(first: Source, second: Source, progress: Progress) -> Iterator[str]:
    """A line for each key that is not the same, bit for bit, however the two are sharded."""
    left, right = (_comparable(source) for source in (first, second))
    for label, entry in left.items():
        other = right.get(label)
        if other is None:
            yield f"{label}: only in {first.folder}"
        elif entry.summary() != other.summary():
            yield f"{label}: {entry.summary()} against {other.summary()}"
        elif not entry.dtype:
            ours, theirs = json.dumps(_encoded(first, entry)), json.dumps(_encoded(second, other))
            if ours != theirs:
                yield f"{label}: {ours[:60]} against {theirs[:60]}"
        elif difference := _tensor_difference(first, entry, second, other):
            yield f"{label}: {difference}"
        progress(entry.size)
    yield from (f"{label}: only in {second.folder}" for label in right if label not in left)


def _comparable(source: Source) -> dict[str, Entry]:
    """The entries by label, without the empty dicts, which DCP does not store."""
    return {entry.label: entry for entry in source.entries if entry.value != {"dict": []}}


def _tensor_difference(first: Source, entry: Entry, second: Source, other: Entry) -> str | None:
    count, largest = 0, torch.zeros((), dtype=torch.float64)
    has_arithmetic = entry.dtype != "float4_e2m1fn_x2"  # two numbers in an element
    for box in _blocks(entry, first, second):
        ours, theirs = first.read(entry, box).reshape(-1), second.read(other, box).reshape(-1)
        if torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8)):
            continue
        wide = torch.complex128 if ours.is_complex() else torch.float64
        for a, b in zip(ours.split(1 << 20), theirs.split(1 << 20), strict=True):
            differs = (a.view(torch.uint8) != b.view(torch.uint8)).view(len(a), -1).any(dim=1)
            count += int(differs.sum())
            if has_arithmetic:
                largest = largest.maximum((a.to(wide) - b.to(wide)).abs().where(differs, 0).max())
    extent = f", by up to {largest:.3g}" if has_arithmetic else ""
    return f"{count} of {torch.Size(entry.shape).numel()} elements differ{extent}" if count else None


def export(source: Source, entries: dict[str, Entry], folder: Folder, name: str, progress: Progress) -> None:
    """Writes one safetensors file, whole or not at all. Plain values go in its metadata, as JSON."""
    values = {key: json.dumps(_encoded(source, e)) for key, e in entries.items() if not e.dtype}
    tensors = sorted(
        ((key, e.dtype, e.shape) for key, e in entries.items() if e.dtype), key=lambda t: alignment_order(t[1])
    )
    metadata = {"format": "pt"} | {f"value:{key}": text for key, text in values.items()}
    head, offsets = header(tensors, metadata)

    def blocks() -> Iterator[Bytes]:
        yield head
        for key, _, _ in tensors:
            for box in _blocks(entries[key], source):
                content = bytes_of(source.read(entries[key], box))
                yield content
                progress(len(content))

    folder.create()
    folder.replace(name, blocks(), offsets[-1], f".{name[:100]}.{_manifest.new_id()}.tmp")


def select(source: Source, only: str | None) -> dict[str, Entry]:
    """The entries by the name to export them under: with `only`, those below that key, without it."""
    if only is None:
        return {entry.label: entry for entry in source.entries}
    chosen = {entry.label.removeprefix(f"{only}."): entry for entry in source.entries if is_within(entry.key, only)}
    if not chosen:
        tops = ", ".join(dict.fromkeys(entry.key.partition(".")[0] for entry in source.entries))
        raise ValueError(f"{source.folder} has no key {only!r}. Its keys begin with: {printable(tops)}")
    return chosen


def import_dcp(source: DcpSource, folder: Folder, progress: Progress) -> None:
    """Writes DCP's checkpoint again in shoal's format, as one shard."""
    entries = [
        Entry(e.key, e.path, None, e.dtype, e.shape, value=None if e.dtype else _encoded(source, e))
        for e in source.entries
    ]
    chunks = [(new, old, chunk) for new, old in zip(entries, source.entries, strict=True) for chunk in old.pieces]
    chunks.sort(key=lambda item: (alignment_order(item[0].dtype), item[2].shard, item[2].offset))
    pieces = [(new, box) for new, _, chunk in chunks for box in piece_boxes(chunk.box, new.dtype)]

    def contents() -> Iterator[memoryview]:
        with source.piece_reader() as read:
            for new, old, chunk in chunks:
                tensor = read(old, chunk, None)
                yield from (bytes_of(tensor[slices(box, chunk.box)]) for box in piece_boxes(chunk.box, new.dtype))
                progress(tensor.nbytes)

    save_id = _manifest.new_id()
    name = _manifest.shard_name(save_id, 0)
    layouts = [(piece_name(entry.key, box, entry.shape), entry.dtype, box[1]) for entry, box in pieces]
    folder.create()
    with folder.lock():
        try:
            shard, places = write_shard(folder, name, layouts, contents())
        except BaseException:
            folder.remove([name])
            raise
        for (entry, box), place in zip(pieces, places, strict=True):
            entry.pieces.append(Piece(box, 0, *place))
        _commit.commit(folder, save_id, [shard], entries)


def _blocks(entry: Entry, *sources: Source) -> list[Box]:
    """A tensor in row-major parts. DCP's chunks can only be read whole, so there the tensor is one part."""
    if not entry.size:
        return []
    if any(isinstance(source, DcpSource) for source in sources):
        return [whole(entry.shape)]
    return list(split(whole(entry.shape), _BLOCK_BYTES // DTYPES[entry.dtype][0]))


def _encoded(source: Source, entry: Entry) -> Any:
    return _values.encode(source.value(entry)) if isinstance(source, DcpSource) else entry.value
