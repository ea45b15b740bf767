"""Walks this worker's graph backward, to find the links that some of its nodes depend on."""

import math
from typing import TYPE_CHECKING, Any

from torch import Tensor

from shoal._errors import Error
from shoal._torch.autograd import AccumulateGrad
from shoal.autograd._links import ReceiveNode
from shoal.rpc import _state

if TYPE_CHECKING:
    from shoal.autograd._contexts import Context

Edge = tuple[Any, int]  # a node, and which of its outputs
Needs = dict[int, list[int]]  # the stamps of links, by the serial of their sender

_MAX_FORESEEN_NODES = 32  # a longer walk costs more than the question that it may spare


def walk(context: "Context", edges: list[Edge], seen: set[Any], max_nodes: float = math.inf) -> Needs:
    """Uses up `edges`, and adds the nodes that it meets to `seen`. Edges are left only past `max_nodes`."""
    needs: Needs = {}
    copies = context.copies
    while edges and len(seen) < max_nodes:
        node, output = edges.pop()
        kind = type(node)
        if kind is ReceiveNode:
            if node.context_id != context.id:
                raise _from_another_context(context, node)
            needs.setdefault(node.sender.serial, []).append(node.stamps[output])
        if node is None or node in seen:
            continue
        seen.add(node)
        if kind is AccumulateGrad:
            if copies and (link := copies.get(node.variable)):
                needs.setdefault(link[0].serial, []).append(link[1])
        elif kind is not ReceiveNode:
            edges += node.next_functions
    return needs


def foresee(context: "Context", handle: Tensor) -> Needs | None:
    """What a backward pass would be told if it asked about this link, or None if it had better ask."""
    edges: list[Edge] = [(handle.grad_fn, 0)]
    try:
        needs = walk(context, edges, set(), _MAX_FORESEEN_NODES)
    except Error:  # it is one only for a pass that comes this way
        return None
    return None if edges else needs


def _from_another_context(context: "Context", node: Any) -> Error:
    return Error(
        f"The backward pass of context {context.id} has reached a tensor that {_state.require_agent().me} got "
        f"from {node.sender} in another context, {node.context_id}. detach() what you carry from one "
        "context to the next, such as a hidden state."
    )
