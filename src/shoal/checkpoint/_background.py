"""The one save that may run beside training, and the memory of its snapshot."""

import contextlib
import logging
import mmap
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, thread  # noqa: F401 (see the end of this file)

import torch

from shoal._core.snapshot import copy
from shoal.checkpoint._flatten import FlatState
from shoal.checkpoint._tensors import identity, is_dense_in_memory

_ALIGNMENT = 64

_log = logging.getLogger("shoal")
_running: Future[None] | None = None
_memory: mmap.mmap | None = None


def wait() -> None:
    """Returns once no save runs in the background. That save reports its own failure."""
    if _running is not None:
        _running.exception()


def snapshot(flat: FlatState) -> None:
    """Points the leaves at copies of their tensors. Call `wait` first: the last snapshot is overwritten."""
    global _memory
    helds = [leaf.tensor for leaf in flat.leaves.values() if leaf.tensor]
    names = [[identity(part) for _, part in held.parts] for held in helds]
    originals = {
        name: part
        for held, held_names in zip(helds, names, strict=True)
        for name, (_, part) in zip(held_names, held.parts, strict=True)
    }
    rooms = [-(-part.nbytes // _ALIGNMENT) * _ALIGNMENT for part in originals.values()]
    if not rooms:
        return
    # Fresh memory costs several times more in page faults than the copy itself, so it is used again.
    if _memory is None or not sum(rooms) <= len(_memory) <= 2 * sum(rooms):
        _memory = None  # frees the old before the new is made
        _memory = mmap.mmap(-1, sum(rooms), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        _advise(mmap.MADV_HUGEPAGE)
    copies, offset = {}, 0
    streams = torch.get_num_threads() <= 2  # one streaming core does the work of about two of torch's
    with torch.no_grad():
        for (name, part), room in zip(originals.items(), rooms, strict=True):
            space = torch.frombuffer(_memory, dtype=part.dtype, count=part.numel(), offset=offset)
            copies[name] = space.view(part.shape)
            if streams and is_dense_in_memory(part):
                copy(space.data_ptr(), part.data_ptr(), part.nbytes)
            else:
                copies[name].copy_(part)
            offset += room
    for held, held_names in zip(helds, names, strict=True):
        held.parts[:] = [(box, copies[name]) for name, (box, _) in zip(held_names, held.parts, strict=True)]


def start(work: Callable[[], None], place: str) -> Future[None]:
    global _running
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()  # one rank cannot call off what the others wait for

    def run() -> None:
        try:
            try:
                work()
            finally:
                _advise(mmap.MADV_FREE)  # the kernel may take the pages back if it runs short
        except BaseException as error:
            _log.error("the background save to %s failed: %s", place, error)  # nobody may look at the future
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run, name="shoal-checkpoint", daemon=False).start()
    _running = future
    return future


def _advise(advice: int) -> None:
    if _memory is not None:
        with contextlib.suppress(OSError):
            _memory.madvise(advice)


def _forget_parents_save() -> None:
    global _running
    _running = None


os.register_at_fork(after_in_child=_forget_parents_save)
# Exit would join the thread anyway, but only after closing the thread pools that fsspec's clients need. These
# hooks run last in, first out, and the import above has registered the one that closes the pools.
threading._register_atexit(wait)  # type: ignore[attr-defined]
