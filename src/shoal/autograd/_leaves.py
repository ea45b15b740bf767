"""Where a pass's gradients end: in its context, and not in `.grad`."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakTensorKeyDictionary

from shoal._torch import autograd as private
from shoal.autograd._contexts import Context
from shoal.autograd._links import running
from shoal.rpc._pool import waiting

_DIVERTED, _RECLAIMED = "shoal.diverted", "shoal.reclaimed"

_ddp_models = private.watch_ddp()
_watch_lock, _hooks_lock = threading.Lock(), threading.RLock()


def _watch(node: Any) -> Tensor:
    """The node's leaf. Its hooks stay on, as passes share the node, and do nothing in a local backward."""
    leaf, notes = node.variable, node.metadata
    with _watch_lock:
        if _DIVERTED not in notes:
            notes[_DIVERTED] = node.register_prehook(functools.partial(_divert, leaf))
        if private.has_post_accumulate_hooks(leaf) and _RECLAIMED not in notes:
            notes[_RECLAIMED] = node.register_hook(_reclaim)
    return leaf


def _divert(leaf: Tensor, gradients: tuple[Tensor | None]) -> tuple[None] | None:
    part = running.get()
    if part is None:
        return None
    (gradient,) = gradients
    if link := part.context.copies.get(leaf):
        part.give(link[0], {link[1]: gradient})
    if gradient is None or not part.harvest.keep(leaf, gradient, part.is_nested):
        return None
    return (None,)


def _reclaim(*_: object) -> None:
    if part := running.get():
        part.harvest.reclaim()


class Harvest:
    """The gradients that one pass, with the passes nested in it, yields on this worker."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._gradients: dict[Tensor, Tensor] = {}
        self._scratch: WeakTensorKeyDictionary | None = None
        self._averaged: set[Tensor] = set()
        self._lent: list[tuple[Tensor, Tensor | None]] = []  # a leaf, and the `.grad` that it had
        self._loans: contextlib.ExitStack | None = None

    def prepare(self, nodes: list[Any]) -> None:
        """DDP reads and writes `.grad`, so its parameters hold the context's gradients during the pass."""
        leaves = [_watch(node) for node in nodes]
        for model in list(_ddp_models) if _ddp_models else ():
            parameters = private.averaged_parameters(model)
            if not set(leaves).isdisjoint(parameters) and self._averaged.isdisjoint(parameters):
                self._loans = self._loans or contextlib.ExitStack()
                self._loans.enter_context(_lend(model, parameters, self._context))
                self._averaged.update(parameters)

    def keep(self, leaf: Tensor, gradient: Tensor, nested: bool) -> bool:
        """False if the gradient must go on to `.grad`."""
        if leaf in self._averaged:
            return False
        if nested and not isinstance(leaf, Parameter):
            self._note(leaf, gradient)
            return False
        if private.has_post_accumulate_hooks(leaf):
            # They expect the sum in `.grad`, and may change or drop it. `reclaim` follows them at once.
            _hooks_lock.acquire()
            self._lent.append((leaf, leaf.grad))
            leaf.grad = self._context.gradients.pop(leaf, None)
            return False
        if leaf in self._gradients:
            self._gradients[leaf] = _sum(self._gradients[leaf], gradient)
        else:
            self._gradients[leaf] = gradient.data  # unlike `detach`, this does not hold the base of a view
        return True

    def reclaim(self) -> None:
        while self._lent:
            leaf, before = self._lent.pop()
            if leaf.grad is not None:
                self._context.gradients[leaf] = leaf.grad
            leaf.grad = before
            _hooks_lock.release()

    def finish(self, succeeded: bool) -> None:
        self.reclaim()
        if self._loans:
            self._loans.close()
        for leaf, (before, gradient) in list(self._scratch.items()) if self._scratch else ():
            leaf.grad = before
            self._gradients[leaf] = _sum(self._gradients.get(leaf), gradient)
        if succeeded:
            with self._context.lock:
                kept = self._context.gradients
                for leaf, gradient in self._gradients.items():
                    kept[leaf] = _sum(kept[leaf], gradient) if leaf in kept else _own(leaf, gradient)
        self._gradients.clear()

    def _note(self, leaf: Tensor, gradient: Tensor) -> None:
        """A reentrant checkpoint makes leaves of its inputs, and reads their `.grad`. They die before the
        pass ends, and so differ from the user's own leaves, whose `.grad` is put back then."""
        if self._scratch is None:
            self._scratch = WeakTensorKeyDictionary()
        if leaf not in self._scratch:
            self._scratch[leaf], leaf.grad = (leaf.grad, None), None
        before, total = self._scratch[leaf]
        self._scratch[leaf] = before, _sum(total, gradient.data)


class _Loan:
    """Lets one context at a time use the `.grad` of a DDP model's parameters."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.context: Context | None = None
        self.passes = 0
        self.before: list[Tensor | None] = []


_loans: weakref.WeakKeyDictionary[DistributedDataParallel, _Loan] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def _lend(model: DistributedDataParallel, parameters: list[Tensor], context: Context) -> Iterator[None]:
    loan = _loans.setdefault(model, _Loan())
    # With this option a gradient is a view of a bucket, which the next backward writes over.
    shared = model.gradient_as_bucket_view
    with loan.changed:
        if loan.context not in (None, context):
            with waiting:
                loan.changed.wait_for(lambda: loan.context in (None, context))
        if not loan.passes:
            loan.context, loan.before = context, [_grad(parameter, shared) for parameter in parameters]
            for parameter in parameters:
                parameter.grad = context.gradients.get(parameter)
        loan.passes += 1
    try:
        yield
    finally:
        with loan.changed:
            loan.passes -= 1
            if not loan.passes:
                for parameter, before in zip(parameters, loan.before, strict=True):
                    if (gradient := _grad(parameter, shared)) is not None:
                        context.gradients[parameter] = gradient
                    parameter.grad = before
                loan.context, loan.before = None, []
                loan.changed.notify_all()


def _grad(parameter: Tensor, copy: bool) -> Tensor | None:
    gradient = parameter.grad
    return gradient.clone() if copy and gradient is not None else gradient


def _sum(first: Tensor | None, second: Tensor) -> Tensor:
    if first is None:
        return second
    return first + second if first.layout is torch.strided else second + first  # torch adds sparse to dense


def _own(leaf: Tensor, gradient: Tensor) -> Tensor:
    """Laid out as the leaf is, and safe to change in place, as `.grad` would be."""
    if gradient.layout is not torch.strided or leaf.layout is not torch.strided:
        return gradient.clone()
    if type(gradient) is Tensor and gradient.stride() == leaf.stride() and private.is_sole_owner(gradient):
        return gradient
    return torch.empty_like(leaf, dtype=gradient.dtype).copy_(gradient)
