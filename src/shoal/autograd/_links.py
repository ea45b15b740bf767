"""The nodes at which the graph leaves a worker and enters another.

A *link* is one tensor that needs a gradient, on one trip. Its name is its sender and its *stamp*, a reading
of the sender's Lamport clock: all that is computed from the tensor, on any worker, has a later stamp.
"""

import threading
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shoal._errors import Error
from shoal._torch.autograd import bare_apply, node_class
from shoal.rpc._workers import Worker

if TYPE_CHECKING:
    from shoal.autograd._part import Part

# The part of a backward pass that this thread is running.
running: "ContextVar[Part | None]" = ContextVar("shoal.autograd.part", default=None)

# A node is recorded only if one of its inputs needs a gradient.
with torch.inference_mode(False):
    _ANCHOR = torch.zeros((), device="cpu", requires_grad=True)
    NOTHING = torch.zeros((), device="cpu")


class _Clock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._time = 0

    def tick(self) -> int:
        with self._lock:
            self._time += 1
            return self._time

    def witness(self, stamp: int) -> None:
        with self._lock:
            self._time = max(self._time, stamp)


clock = _Clock()


class Send(torch.autograd.Function):
    """Its output is a *handle*, a scalar that stands for the tensor and holds none of its memory."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, stamp: int) -> Tensor:
        ctx.stamp, ctx.device = stamp, tensor.device
        return NOTHING.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, None]:
        part = running.get()
        assert part
        gradient = part.take(ctx.stamp)
        if gradient is not None and gradient.device != ctx.device:
            gradient = gradient.to(ctx.device)
        return gradient, None


class Receive(torch.autograd.Function):
    """The tensors come in a list, because one that is both input and output would become a view."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, tensors: list[Tensor], context_id: int, sender: Worker, stamps: list[int]
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.context_id, ctx.sender, ctx.stamps = context_id, sender, stamps
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        part = running.get()
        if part is None:
            raise Error(
                f"A local backward has reached a tensor that came from {ctx.sender} inside an autograd "
                "context. Use shoal.autograd.backward(context_id, [loss]), or detach() that tensor."
            )
        part.give(ctx.sender, dict(zip(ctx.stamps, gradients, strict=True)))
        return None, None, None, None, None


ReceiveNode = node_class(Receive)
_record_send, _record_receive = bare_apply(Send), bare_apply(Receive)


def send(tensor: Tensor) -> tuple[int, Tensor]:
    """A new link's stamp and handle."""
    stamp = clock.tick()
    return stamp, _record_send(tensor, stamp)


def receive(tensors: list[Tensor], context_id: int, sender: Worker, stamps: list[int]) -> None:
    """Turns leaves that have just arrived into the outputs of one node."""
    if torch.is_grad_enabled():
        _record_receive(_ANCHOR, tensors, context_id, sender, stamps)
    else:
        with torch.enable_grad():
            _record_receive(_ANCHOR, tensors, context_id, sender, stamps)
