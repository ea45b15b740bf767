"""Reads a box of a tensor that a file holds in row-major order.

A *run* is a stretch of the box that is contiguous in the file.
"""

import math
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from shoal.checkpoint._boxes import Box, split
from shoal.checkpoint._manifest import DTYPES, PIECE_BYTES, size_of
from shoal.checkpoint._storage import Folder, LocalFolder

_LOCAL_READ_BYTES = 2 << 20  # still in the CPU's cache when it is converted to another dtype
_LOCAL_GAP_BYTES = 1 << 10  # reading across a shorter gap costs less than one more system call


def boxes_to_read(needed: Box, stored: Box, dtype: str, folder: Folder) -> Iterator[Box]:
    """Boxes of bounded size that cover `needed`, and take in the short gaps between its runs.

    On remote storage each read is a request, so both limits are far higher there.
    """
    local = isinstance(folder, LocalFolder)
    read_bytes, gap_bytes = (_LOCAL_READ_BYTES, _LOCAL_GAP_BYTES) if local else (PIECE_BYTES, PIECE_BYTES)
    element_bytes = DTYPES[dtype][0]
    start, shape = list(needed[0]), list(needed[1])
    for dim in range(len(shape) - 1, 0, -1):
        if (stored[1][dim] - shape[dim]) * math.prod(shape[dim + 1 :]) * element_bytes >= gap_bytes:
            break
        start[dim], shape[dim] = stored[0][dim], stored[1][dim]
    return split((tuple(start), tuple(shape)), read_bytes // element_bytes)


def run_offsets(box: Box, stored: Box, dtype: str, stored_offset: int) -> list[int]:
    """Where in the file each run of a box begins. The runs all have one length."""
    shape, whole = box[1], stored[1]
    if shape and shape[1:] == whole[1:]:  # whole rows, as under FSDP2
        return [stored_offset + (box[0][0] - stored[0][0]) * size_of(dtype, whole[1:])]
    strides = [DTYPES[dtype][0] * math.prod(whole[dim + 1 :]) for dim in range(len(whole))]
    offsets = [stored_offset + sum((a - b) * stride for a, b, stride in zip(box[0], stored[0], strides, strict=True))]
    last_cut = max((dim for dim in range(len(shape)) if shape[dim] != whole[dim]), default=0)
    for size, stride in zip(shape[:last_cut], strides, strict=False):
        offsets = [offset + step for offset in offsets for step in range(0, size * stride, stride)]
    return offsets


def read_runs(file: BinaryIO, offsets: Sequence[int], target: memoryview) -> bool:
    """Fills `target` with the runs, one after another. Returns False if the file ends too soon."""
    length = len(target) // len(offsets)
    for number, offset in enumerate(offsets):
        file.seek(offset)
        rest = target[number * length : (number + 1) * length]
        while rest:
            if not (count := file.readinto(rest)):  # type: ignore[attr-defined]
                return False
            rest = rest[count:]
    return True
