"""The nodes at which the autograd graph leaves one worker and enters another, and the walk that finds them.

A *transfer* is one tensor that needs a gradient, in one message. It is named by its sender and its *stamp*, a reading
of the sender's Lamport clock: whatever is computed from the tensor and sent on, by any worker, has a later stamp.
"""

import math
import threading
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from shoal._errors import Error
from shoal._torch.autograd import AccumulateGrad, bare_apply, node_class
from shoal.autograd._mailbox import Dependencies, Mailbox
from shoal.rpc._agent import require_agent
from shoal.rpc._workers import Worker

Edge = tuple[Any, int]  # a node, and which of its outputs
Origins = dict[Tensor, tuple[Worker, int]]  # the sender and stamp of each Parameter that arrived

# The mailbox of the backward pass that this thread is running.
running: ContextVar[Mailbox | None] = ContextVar("shoal.autograd.mailbox", default=None)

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

    def advance_to(self, stamp: int) -> None:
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
        mailbox = running.get()
        assert mailbox
        gradient = mailbox.await_gradient(ctx.stamp)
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
        if (mailbox := running.get()) is None:
            raise Error(
                f"A local backward has reached a tensor that came from {ctx.sender} inside an autograd "
                "context. Use shoal.autograd.backward(context_id, [loss]), or detach() that tensor."
            )
        mailbox.send_gradients(ctx.sender, dict(zip(ctx.stamps, gradients, strict=True)))
        return None, None, None, None, None


_ReceiveNode = node_class(Receive)
_record_send, _record_receive = bare_apply(Send), bare_apply(Receive)


def send(tensor: Tensor) -> tuple[int, Tensor]:
    """A new transfer's stamp and handle."""
    stamp = clock.tick()
    return stamp, _record_send(tensor, stamp)


def receive(tensors: list[Tensor], context_id: int, sender: Worker, stamps: list[int]) -> None:
    """Turns leaves that have just arrived into the outputs of one node."""
    if torch.is_grad_enabled():
        _record_receive(_ANCHOR, tensors, context_id, sender, stamps)
    else:
        with torch.enable_grad():
            _record_receive(_ANCHOR, tensors, context_id, sender, stamps)


def walk(context_id: int, origins: Origins, edges: list[Edge], seen: set[Any], limit: float = math.inf) -> Dependencies:
    """The transfers that `edges` depend on. It empties `edges`, unless the nodes in `seen` reach `limit` first."""
    found: Dependencies = {}
    while edges and len(seen) < limit:
        node, output = edges.pop()
        kind = type(node)
        if kind is _ReceiveNode:
            if node.context_id != context_id:
                raise Error(
                    f"The backward pass of context {context_id} has reached a tensor that {require_agent().me} got "
                    f"from {node.sender} in another context, {node.context_id}. detach() what you carry from one "
                    "context to the next, such as a hidden state."
                )
            found.setdefault(node.sender.serial, []).append(node.stamps[output])
        if node is None or node in seen:
            continue
        seen.add(node)
        if kind is AccumulateGrad:
            if origins and (origin := origins.get(node.variable)):
                found.setdefault(origin[0].serial, []).append(origin[1])
        elif kind is not _ReceiveNode:
            edges += node.next_functions
    return found
