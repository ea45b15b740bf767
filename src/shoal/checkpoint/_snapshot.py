"""The copy of a state that an async save writes. There is one at a time, in memory that is kept for the next."""

import contextlib
import mmap

import torch

from shoal._core.snapshot import copy
from shoal.checkpoint._flatten import FlatState
from shoal.checkpoint._tensors import identity, is_dense_in_memory

_ALIGNMENT = 64
_MADV_FREE = 8  # a Python that was built for an old glibc, as conda's are, lacks the name

_memory: mmap.mmap | None = None


def take(flat: FlatState) -> FlatState:
    """Points the leaves at copies of their tensors, and returns the state. This overwrites the last snapshot."""
    helds = [leaf.tensor for leaf in flat.leaves.values() if leaf.tensor]
    names = [[identity(part) for _, part in held.parts] for held in helds]
    originals = {
        name: part
        for held, held_names in zip(helds, names, strict=True)
        for name, (_, part) in zip(held_names, held.parts, strict=True)
    }
    rooms = [-(-part.nbytes // _ALIGNMENT) * _ALIGNMENT for part in originals.values()]
    if not rooms:
        return flat
    memory = _reserve(sum(rooms))
    copies, offset = {}, 0
    streams = torch.get_num_threads() <= 2  # one streaming core does the work of about two of torch's
    with torch.no_grad():
        for (name, part), room in zip(originals.items(), rooms, strict=True):
            space = torch.frombuffer(memory, dtype=part.dtype, count=part.numel(), offset=offset)
            copies[name] = space.view(part.shape)
            if streams and is_dense_in_memory(part):
                copy(space.data_ptr(), part.data_ptr(), part.nbytes)
            else:
                copies[name].copy_(part)
            offset += room
    for held, held_names in zip(helds, names, strict=True):
        held.parts[:] = [(box, copies[name]) for name, (box, _) in zip(held_names, held.parts, strict=True)]
    return flat


def release() -> None:
    """Lets the kernel take the snapshot's pages back if it runs short."""
    _advise(_MADV_FREE)


def _reserve(size: int) -> mmap.mmap:
    """Fresh memory costs several times more in page faults than the copy itself, so it is used again."""
    global _memory
    if _memory is None or not size <= len(_memory) <= 2 * size:
        _memory = None  # frees the old before the new is made
        _memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        _advise(mmap.MADV_HUGEPAGE)
    return _memory


def _advise(advice: int) -> None:
    if _memory is not None:
        with contextlib.suppress(OSError):
            _memory.madvise(advice)
