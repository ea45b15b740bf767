"""Diverts a pass's gradients from the leaves' `.grad` into its context."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakTensorKeyDictionary

from shoal._torch import autograd as private
from shoal.autograd._contexts import Context
from shoal.autograd._transfers import clock, running
from shoal.rpc._pool import waiting

_DIVERTED, _RECLAIMED = "shoal.diverted", "shoal.reclaimed"

# The gradients of the pass that this thread is running. Valid only while `running` is set.
collecting: ContextVar["PassGradients"] = ContextVar("shoal.autograd.gradients")

_ddp_models = private.watch_ddp()
_watch_lock, _hooks_lock = threading.Lock(), threading.RLock()


def _hook_leaf(node: Any) -> Tensor:
    """Hooks an AccumulateGrad node, and returns its leaf. The hooks stay, and do nothing in a plain backward."""
    leaf, metadata = node.variable, node.metadata
    with _watch_lock:
        if _DIVERTED not in metadata:
            metadata[_DIVERTED] = node.register_prehook(functools.partial(_divert, leaf))
        if private.has_post_accumulate_hooks(leaf) and _RECLAIMED not in metadata:
            metadata[_RECLAIMED] = node.register_hook(_reclaim)
    return leaf


def _divert(leaf: Tensor, gradients: tuple[Tensor | None]) -> tuple[None] | None:
    if (mailbox := running.get()) is None:
        return None
    (gradient,), collected = gradients, collecting.get()
    if origin := collected.context.origins.get(leaf):
        mailbox.send_gradients(origin[0], {origin[1]: gradient})
    return (None,) if gradient is not None and collected.keep(leaf, gradient) else None


def _reclaim(*_: object) -> None:
    if running.get():
        collecting.get().reclaim()


class PassGradients:
    """The gradients that one pass, with the passes nested in it, yields on this worker."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.first_stamp = clock.tick()  # later transfers were made during the pass
        self.depth = 0  # more than 1 while a nested pass runs
        self._gradients: dict[Tensor, Tensor] = {}
        self._scratch: WeakTensorKeyDictionary | None = None
        self._ddp_parameters: set[Tensor] = set()
        self._swapped: list[tuple[Tensor, Tensor | None]] = []  # a leaf, and the `.grad` that it had
        self._leases: contextlib.ExitStack | None = None

    def prepare(self, nodes: list[Any]) -> None:
        """DDP reads and writes `.grad`, so its parameters hold the context's gradients during the pass."""
        leaves = [_hook_leaf(node) for node in nodes]
        for model in list(_ddp_models) if _ddp_models else ():
            parameters = private.averaged_parameters(model)
            if not set(leaves).isdisjoint(parameters) and self._ddp_parameters.isdisjoint(parameters):
                self._leases = self._leases or contextlib.ExitStack()
                self._leases.enter_context(_lease_grads(model, parameters, self.context))
                self._ddp_parameters.update(parameters)

    def keep(self, leaf: Tensor, gradient: Tensor) -> bool:
        """False if the gradient must go on to `.grad`."""
        if leaf in self._ddp_parameters:
            return False
        if self.depth > 1 and not isinstance(leaf, Parameter):
            self._track_scratch(leaf, gradient)
            return False
        if private.has_post_accumulate_hooks(leaf):
            # Those hooks expect the sum in `.grad`, and may change or drop it. `reclaim` follows them at once.
            _hooks_lock.acquire()
            self._swapped.append((leaf, leaf.grad))
            leaf.grad = self.context.gradients.pop(leaf, None)
            return False
        if leaf in self._gradients:
            self._gradients[leaf] = _sum(self._gradients[leaf], gradient)
        else:
            self._gradients[leaf] = gradient.data  # unlike `detach`, this does not hold the base of a view
        return True

    def reclaim(self) -> None:
        while self._swapped:
            leaf, before = self._swapped.pop()
            if leaf.grad is not None:
                self.context.gradients[leaf] = leaf.grad
            leaf.grad = before
            _hooks_lock.release()

    def finish(self, succeeded: bool) -> None:
        self.reclaim()
        if self._leases:
            self._leases.close()
        for leaf, (before, gradient) in list(self._scratch.items()) if self._scratch else ():
            leaf.grad = before
            self._gradients[leaf] = _sum(self._gradients.get(leaf), gradient)
        if succeeded:
            with self.context.lock:
                kept = self.context.gradients
                for leaf, gradient in self._gradients.items():
                    kept[leaf] = _sum(kept[leaf], gradient) if leaf in kept else _as_grad(leaf, gradient)
        self._gradients.clear()

    def _track_scratch(self, leaf: Tensor, gradient: Tensor) -> None:
        """A reentrant checkpoint makes temporary leaves of its inputs, and reads their `.grad`. A leaf that is still
        alive when the pass ends is the user's own, and `finish` restores its `.grad`."""
        if self._scratch is None:
            self._scratch = WeakTensorKeyDictionary()
        if leaf not in self._scratch:
            self._scratch[leaf], leaf.grad = (leaf.grad, None), None
        before, total = self._scratch[leaf]
        self._scratch[leaf] = before, _sum(total, gradient.data)


class _DdpLease:
    """Lets one context at a time use the `.grad` of a DDP model's parameters."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.context: Context | None = None
        self.passes = 0
        self.before: list[Tensor | None] = []


_leases: weakref.WeakKeyDictionary[DistributedDataParallel, _DdpLease] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def _lease_grads(model: DistributedDataParallel, parameters: list[Tensor], context: Context) -> Iterator[None]:
    lease = _leases.setdefault(model, _DdpLease())
    # With this option a gradient is a view of a bucket, which the next backward writes over.
    shared = model.gradient_as_bucket_view
    with lease.changed:
        if lease.context not in (None, context):
            with waiting:
                lease.changed.wait_for(lambda: lease.context in (None, context))
        if not lease.passes:
            lease.context, lease.before = context, [_grad(parameter, shared) for parameter in parameters]
            for parameter in parameters:
                parameter.grad = context.gradients.get(parameter)
        lease.passes += 1
    try:
        yield
    finally:
        with lease.changed:
            lease.passes -= 1
            if not lease.passes:
                for parameter, before in zip(parameters, lease.before, strict=True):
                    if (gradient := _grad(parameter, shared)) is not None:
                        context.gradients[parameter] = gradient
                    parameter.grad = before
                lease.context, lease.before = None, []
                lease.changed.notify_all()


def _grad(parameter: Tensor, copy: bool) -> Tensor | None:
    gradient = parameter.grad
    return gradient.clone() if copy and gradient is not None else gradient


def _sum(first: Tensor | None, second: Tensor) -> Tensor:
    if first is None:
        return second
    return first + second if first.layout is torch.strided else second + first  # torch adds sparse to dense


def _as_grad(leaf: Tensor, gradient: Tensor) -> Tensor:
    """Laid out as the leaf is, and safe to change in place, as `.grad` would be."""
    if gradient.layout is not torch.strided or leaf.layout is not torch.strided:
        return gradient.clone()
    if type(gradient) is Tensor and gradient.stride() == leaf.stride() and private.is_sole_owner(gradient):
        return gradient
    return torch.empty_like(leaf, dtype=gradient.dtype).copy_(gradient)
