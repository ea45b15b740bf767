"""What `shoal ckpt diff` and `import` do. They stream, so a checkpoint need not fit in memory."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

import torch

from shoal.checkpoint import _commit, _manifest, _values
from shoal.checkpoint._dcp_source import DcpSource
from shoal.checkpoint._inspect import Progress
from shoal.checkpoint._manifest import Entry, Piece
from shoal.checkpoint._pieces import piece_boxes
from shoal.checkpoint._shards import alignment_order, piece_name, write_shard
from shoal.checkpoint._source import Source
from shoal.checkpoint._storage import Folder
from shoal.checkpoint._stream import blocks, read_blocks
from shoal.checkpoint._tensors import bytes_of


def differences(first: Source, second: Source, progress: Progress) -> Iterator[str]:
    """A line for each key that is not the same, bit for bit, however the two are sharded."""
    left, right = (_comparable(source) for source in (first, second))
    alike = [label for label, entry in left.items() if label in right and entry.summary() == right[label].summary()]
    block_pairs = zip(_contents(first, left, alike), _contents(second, right, alike), strict=True)
    for label, entry in left.items():
        other = right.get(label)
        if other is None:
            yield f"{label}: only in {first.folder}"
        elif entry.summary() != other.summary():
            yield f"{label}: {entry.summary()} against {other.summary()}"
        elif not entry.dtype:
            ours, theirs = json.dumps(encoded_value(first, entry)), json.dumps(encoded_value(second, other))
            if ours != theirs:
                yield f"{label}: {ours[:60]} against {theirs[:60]}"
        elif difference := _tensor_difference(entry, itertools.islice(block_pairs, len(blocks(entry)))):
            yield f"{label}: {difference}"
        progress(entry.size)
    yield from (f"{label}: only in {second.folder}" for label in right if label not in left)


def _comparable(source: Source) -> dict[str, Entry]:
    """The entries by label, without the empty dicts, which DCP does not store."""
    return {entry.label: entry for entry in source.entries if entry.value != {"dict": []}}


def _contents(source: Source, entries: dict[str, Entry], labels: list[str]) -> Iterator[torch.Tensor]:
    wanted = ((entries[label], box) for label in labels for box in blocks(entries[label]))
    return (block.view(-1) for _, _, block in read_blocks(source, wanted))


def _tensor_difference(entry: Entry, block_pairs: Iterator[tuple[torch.Tensor, torch.Tensor]]) -> str | None:
    count, largest = 0, torch.zeros((), dtype=torch.float64)
    has_arithmetic = entry.dtype != "float4_e2m1fn_x2"  # two numbers in an element
    for ours, theirs in block_pairs:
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


def import_checkpoint(source: Source, folder: Folder, progress: Progress) -> None:
    """Writes a checkpoint of another format again in shoal's format, as one shard."""
    entries = [
        Entry(e.key, e.path, None, e.dtype, e.shape, value=None if e.dtype else encoded_value(source, e))
        for e in source.entries
    ]
    pairs = zip(entries, source.entries, strict=True)
    stored = [(new, old, piece) for new, old in pairs for piece in old.pieces]
    stored.sort(key=lambda item: (alignment_order(item[0].dtype), item[2].shard, item[2].offset))
    pieces = [(new, old, box) for new, old, piece in stored for box in piece_boxes(piece.box, new.dtype)]

    def contents() -> Iterator[memoryview]:
        for _, _, tensor in read_blocks(source, ((old, box) for _, old, box in pieces)):
            yield bytes_of(tensor)
            progress(tensor.nbytes)

    layouts = [(piece_name(entry.key, box, entry.shape), entry.dtype, box[1]) for entry, _, box in pieces]
    folder.create()
    with folder.lock():
        commit = _commit.Commit(folder)
        try:
            shard, places = write_shard(folder, _manifest.shard_name(commit.id, 0), layouts, contents())
            for (entry, _, box), place in zip(pieces, places, strict=True):
                entry.pieces.append(Piece(box, 0, *place))
            commit.finish([shard], entries)
        except BaseException:
            commit.abort()
            raise


def encoded_value(source: Source, entry: Entry) -> Any:
    """A plain value in the JSON form of shoal's manifest."""
    return _values.encode(source.value(entry)) if isinstance(source, DcpSource) else entry.value
