"""The functions of `shoal.autograd`."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shoal._errors import Error
from shoal.autograd import _contexts, _leader
from shoal.rpc import RRef, _call_context, rpc_sync


class context:
    """A block whose calls are recorded for a distributed backward pass. Entering it gives its id.

    The context holds the gradients. Leaving the block frees it on every worker that it reached.
    """

    __module__ = "shoal.autograd"

    def __enter__(self) -> int:
        outer = _contexts.current()
        if outer and not outer.closed:
            raise Error(
                f"Already have an autograd context id for this thread: {outer.id}. Contexts do not nest, "
                "and a function that is called by RPC from inside one runs in it."
            )
        self._context = _contexts.create()
        self._token = _call_context.current.set(self._context)
        return self._context.id

    def __exit__(self, *_: object) -> None:
        _contexts.end(self._context)
        _call_context.current.reset(self._token)


def backward(context_id: int, roots: Sequence[Tensor], retain_graph: bool = False) -> None:
    """Computes the gradients of the sum of `roots`, on every worker that they depend on.

    They are added to those in the context, and not to `.grad`.
    """
    if not isinstance(roots, Sequence) or not all(isinstance(root, Tensor) for root in roots):
        raise TypeError(
            f"incompatible function arguments: roots must be a list of tensors, as in [loss], not {roots!r}."
        )
    found = find(context_id)
    if not roots:
        raise Error("No tensors provided for gradient computation: roots is empty.")
    for number, root in enumerate(roots):
        if not root.requires_grad:
            raise Error(f"requires_grad not set on root {number}, so it has no gradients to compute.")
        if root.numel() != 1:
            raise Error(
                f"Root {number}, of shape {list(root.shape)}, is not a scalar, all roots need to be scalar. "
                "Reduce it with sum() or mean()."
            )
        if root.grad_fn is None:
            raise Error(
                f"Root {number} does not have a valid gradient function. If it came by RPC, make that call "
                "inside the context."
            )
    _leader.Leader(found, bool(retain_graph)).run(roots, [torch.ones_like(root) for root in roots])


def get_gradients(context_id: int) -> dict[Tensor, Tensor]:
    """The gradient in this context of each leaf on this worker that has one."""
    return find(context_id).gradients.copy()


def is_available() -> bool:
    return True


def find(context_id: int) -> _contexts.Context:
    if type(context_id) is not int and not isinstance(context_id, numbers.Integral):
        raise TypeError(
            "incompatible function arguments: context_id must be the number that "
            f"`with shoal.autograd.context() as context_id` gives, not {context_id!r}."
        )
    return _contexts.find(context_id)


def _backward_from(rref: RRef[Any], context_id: int, retain_graph: bool) -> None:
    """`RRef.backward`."""
    found = find(context_id)
    if not rref.is_owner():
        arguments = rref, context_id, retain_graph
        _call_context.call_in(found, rpc_sync, rref._destination("backward()"), _backward_from, arguments)
    else:
        backward(context_id, [rref._root()], retain_graph)


_call_context.backward = _backward_from
