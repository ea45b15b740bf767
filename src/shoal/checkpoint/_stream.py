"""Reads whole tensors a block at a time, so that a checkpoint need not fit in memory."""

from collections.abc import Iterable, Iterator

import torch

from shoal.checkpoint._boxes import Box, split, whole
from shoal.checkpoint._manifest import DTYPES, Entry, size_of
from shoal.checkpoint._source import Request, Source
from shoal.checkpoint._tensors import dtype_of

_BLOCK_BYTES = 32 << 20


def blocks(entry: Entry) -> list[Box]:
    """A tensor in parts of bounded size, in row-major order."""
    return list(split(whole(entry.shape), _BLOCK_BYTES // DTYPES[entry.dtype][0])) if entry.size else []


def read_blocks(source: Source, wanted: Iterable[tuple[Entry, Box]]) -> Iterator[Request]:
    """Each box with its content, in order. Small ones are read together, as each read opens the files anew."""
    batch: list[Request] = []
    batch_bytes = 0
    for entry, box in wanted:
        size = size_of(entry.dtype, box[1])
        if batch_bytes + size > _BLOCK_BYTES:
            source.fill(batch)
            yield from batch
            batch, batch_bytes = [], 0
        batch.append((entry, box, torch.empty(box[1], dtype=dtype_of(entry.dtype), device="cpu")))
        batch_bytes += size
    source.fill(batch)
    yield from batch
