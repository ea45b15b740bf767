"""What libraries remember of the world after a regroup: shoal corrects what it can, and warns of the data's order."""

import functools
import logging
import sys
import weakref
from typing import Any

from shoal._torch import regroup as private

Place = tuple[int, int]  # a world size, and a rank

# Where torch's DistributedSampler, and Accelerate's samplers and datasets, keep their place.
_ATTRIBUTES = (("num_replicas", "rank"), ("num_processes", "process_index"))

_log = logging.getLogger("shoal")

_former: set[Place] = set()
_place: Place = (0, 0)
_warned: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def note_move(old: Place, new: Place) -> None:
    global _place
    _former.add(old)
    _former.discard(_place := new)
    _warned.clear()
    if _former:
        _check_samplers()
    if accelerate := sys.modules.get("accelerate.state"):  # every Accelerator, a later one too, reads these
        for state in (accelerate.PartialState._shared_state, accelerate.AcceleratorState._shared_state):
            if (state.get("num_processes"), state.get("process_index")) == old:
                state["num_processes"], state["process_index"] = new


@functools.cache
def _check_samplers() -> None:
    private.on_sampling(_warn_if_stale)


def _warn_if_stale(source: Any) -> None:
    for names in _ATTRIBUTES:
        size, rank = (getattr(source, name, None) for name in names)
        if isinstance(size, int) and isinstance(rank, int) and (size, rank) in _former and id(source) not in _warned:
            _warned[id(source)] = source
            _log.warning(
                "shoal: a %s still takes the share of rank %d of %d, but since shoal.regroup() this is rank %d of %d. "
                "Samples will be left out or repeated. Make samplers and data loaders again after each regroup.",
                *(type(source).__name__, rank, size, _place[1], _place[0]),
            )
