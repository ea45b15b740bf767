"""The Python side of the native entry (csrc/engine/entry.h), which runs a usual call with no Python frame of shoal's.

The entry has no rules of its own. It reduces a call to a key: the method, the operator and root, each tensor's dtype
and shape, and how the tensors overlap. For a new key it has the general path rehearse the call, and keeps the
outcome as a recipe: the plans, and where in the tensors their buffers lie. Errors come from that rehearsal.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from shoal._backend import dispatch, order
from shoal._backend.calls import Prepared
from shoal._backend.collectives import Collectives
from shoal._backend.forms import Form
from shoal._backend.staging import Staging
from shoal._core import engine
from shoal._torch import functional, layout, operators


def method(form: Form, general: Callable[..., dist.Work]) -> Callable[..., dist.Work]:
    """For a class whose objects have an `entry`. Calls that the entry cannot serve go to `general`."""
    if form.options is int:
        return engine.call_method(form, len(form.data), None, general)
    if form.name == "monitored_barrier" or (options := layout.of_options(form.options)) is None:
        return general
    return engine.call_method(form, len(form.data), engine.OptionsLayout(**options), general)


def open_entry(collectives: Collectives) -> engine.Entry | None:
    if (tensors := layout.of_tensors()) is None:
        return None
    group, dispatcher = collectives.group, collectives.dispatcher
    return engine.Entry(
        group.node.engine,
        group.id,
        group.log.unsettled,
        _Owner(collectives),
        engine.TensorLayout(**tensors),
        for_all=engine.Obstacles([order.queue, *dispatcher.obstacles], operators.OBSERVERS, [operators.active_modes]),
        for_async=engine.Obstacles([], [], [functional.graphs_await_works]),
    )


class _Owner:
    """What the entry asks of Python."""

    def __init__(self, collectives: Collectives) -> None:
        self.dispatcher = collectives.dispatcher
        self.error, self.on_interruption = collectives.group.error, collectives.group.on_interruption
        self._group = collectives.group
        self._rehearsal = collectives.rehearsal()

    def learn(self, form: Form, args: Sequence[Any], tensors: Sequence[torch.Tensor]) -> engine.Recipe | None:
        """`tensors` are those in `args`. None if such a call needs the general path."""
        launch = getattr(self._rehearsal, form.name)(*form.complete(tuple(args), {}))
        # A tensor that is no buffer stands for a rank or for splits, and the key does not have its values.
        if form.options is int:
            return self._transfer(*launch) if len(tensors) == 1 else None
        are_buffers = Counter(map(id, tensors)) <= Counter(map(id, launch[1].tensors))
        return self._collective(tensors, *launch) if are_buffers else None

    def _transfer(self, kind: str, tensor: torch.Tensor, rank: int, tag: int) -> engine.Recipe:
        self._group.connect(rank)
        return engine.Recipe.of_transfer(kind == "send", rank, dispatch.DTYPES[tensor.dtype])

    def _collective(
        self,
        tensors: Sequence[torch.Tensor],
        parts: Sequence[Prepared],
        staging: Staging,
        outputs: Sequence[torch.Tensor],
        opts: Any,
    ) -> engine.Recipe | None:
        numbers = {id(tensor): number for number, tensor in reversed(list(enumerate(tensors)))}
        written = [numbers[id(tensor)] for tensor in outputs]
        if staging.has_copies or not parts or written != sorted(written):
            return None
        extents = [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]
        starts = {start: number for number, (start, _) in enumerate(extents)}

        def locate(address: int) -> tuple[int, int]:
            """Where tensors overlap, the key says how, so any will do. Only an empty block may lie in none."""
            if address in starts:
                return starts[address], 0
            inside = ((n, address - start) for n, (start, nbytes) in enumerate(extents) if 0 < address - start < nbytes)
            return next(inside, (0, 0))

        runs = [(self._group.plan(signature), list(map(locate, at))) for signature, at in dispatch.numbered(parts)]
        return engine.Recipe(runs, written)
