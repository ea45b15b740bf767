"""One worker's part of a backward pass.

A part is a single local backward, so every node and hook runs once, and torch's own machinery (DDP, activation
checkpointing) sees what it expects. It starts from the links that the roots really depend on, and waits at
each for its gradient. It takes them latest stamp first, and turns to the next only when no other node is
ready. That cannot deadlock: the latest link that lacks its gradient depends on later ones alone.
"""

import math
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from shoal._errors import Error, RankError
from shoal._torch import autograd as private
from shoal.autograd import _contexts, _leaves, _links
from shoal.autograd._contexts import Context
from shoal.autograd._messages import tell
from shoal.rpc import _context as seam
from shoal.rpc import _state
from shoal.rpc._pool import waiting
from shoal.rpc._workers import Worker

PassId = tuple[int, int, int]  # the context's id, the leader's serial, and a count
Needs = dict[int, list[int]]  # the stamps of links, by the serial of their sender


class Stalled(Exception):
    """A wait has outlasted the part's patience."""


class Part:
    def __init__(self, context: Context, pass_id: PassId, outer: "Part | None" = None) -> None:
        agent = _state.require_agent()
        self.context = context
        self.id = pass_id
        self.is_nested = outer is not None
        self.harvest: _leaves.Harvest = outer.harvest if outer else _leaves.Harvest(context)
        self.patience_s = math.inf
        self.is_waiting = False
        self._me = agent.me
        self._leader = agent.directory.by_serial[pass_id[1]]
        self._nodes: set[Any] = set()
        self._leaves: set[Tensor] = set()
        self._handles: dict[int, Tensor] = {}
        self._arrived: dict[int, Tensor | None] = {}
        self._failure: BaseException | None = None
        self._changed = threading.Condition(threading.Lock())
        context.parts[pass_id] = self

    def explore(self, stamps: Iterable[int], roots: Iterable[Any] = ()) -> Needs:
        """Adds these links and nodes to the pass, and returns the links that they depend on."""
        edges = list(roots)
        for stamp in stamps:
            if stamp not in self._handles:
                handle = self._handles[stamp] = self.context.handles[stamp]
                edges.append((handle.grad_fn, 0))
        needs: Needs = {}
        seen = self._nodes
        while edges:
            node, output = edges.pop()
            kind = type(node)
            if kind is _links.ReceiveNode:
                self._check_context(node)
                needs.setdefault(node.sender.serial, []).append(node.stamps[output])
            if node is None or node in seen:
                continue
            seen.add(node)
            if kind is private.AccumulateGrad:
                self._leaves.add(leaf := _leaves.watch(node))
                if link := self.context.copies.get(leaf):
                    needs.setdefault(link[0].serial, []).append(link[1])
                continue
            private.run_before_the_last(node)
            if kind is not _links.ReceiveNode:
                edges += node.next_functions
        return needs

    def run(self, roots: Sequence[Tensor], gradients: Sequence[Tensor], retain_graph: bool) -> None:
        if self._handles:
            roots, gradients = [*roots, self._chain()], [*gradients, _links.NOTHING]
        self._nodes.clear()
        tokens = _links.running.set(self), seam.current.set(self.context)
        succeeded = False
        try:
            self.harvest.prepare(self._leaves)
            self._leaves.clear()
            private.run_engine(roots, gradients, retain_graph)
            succeeded = True
        except Exception as error:
            if error is self._failure or isinstance(error, Stalled | RankError):
                raise
            raise Error(
                f"Error on Node {self._me.info.id}: {error}\n"
                f"This {type(error).__name__} was raised in the backward pass on {self._me}."
            ) from error
        finally:
            _links.running.reset(tokens[0])
            seam.current.reset(tokens[1])
            if not self.is_nested:
                self.harvest.finish(succeeded)

    def give(self, sender: Worker, gradients: dict[int, Tensor | None]) -> None:
        """Sends gradients back along their links."""
        if self._failure:
            raise self._failure
        if sender is self._me:
            self.accept(gradients)
            return
        for stamp, gradient in gradients.items():
            if gradient is not None and not gradient.is_cpu:  # so that it needs no device map
                gradients[stamp] = gradient.cpu()
        tell(sender, _deliver, self.id, gradients)

    def accept(self, arrivals: dict[int, Tensor | None]) -> None:
        with self._changed:
            self._arrived.update(arrivals)
            self._changed.notify()

    def take(self, key: int) -> Tensor | None:
        """Waits for what `accept` is given under this key."""
        with self._changed:
            if key not in self._arrived and not self._failure:
                self.is_waiting = True
                limit = min(self.patience_s, threading.TIMEOUT_MAX)
                with waiting:
                    came = self._changed.wait_for(lambda: key in self._arrived or self._failure, limit)
                self.is_waiting = False
                if not came:
                    raise Stalled
            if self._failure:
                raise self._failure
            return self._arrived.pop(key)

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify()

    def check_workers(self) -> None:
        for worker in self._leader, self.context.creator:
            if worker.gone:
                self.fail(worker.lost("its backward pass cannot finish"))
                self.end()

    def end(self) -> None:
        self.context.parts.pop(self.id, None)

    def _chain(self) -> Tensor:
        """A root that reaches the handles through a row of sums, each of which runs when nothing else can."""
        total = _links.NOTHING
        with torch.enable_grad():
            for stamp in sorted(self._handles):
                total = total + self._handles[stamp]
                private.run_last(total.grad_fn)
        return total

    def _check_context(self, node: Any) -> None:
        if node.context_id != self.context.id:
            raise Error(
                f"The backward pass of context {self.context.id} has reached a tensor that {self._me} got "
                f"from {node.sender} in another context, {node.context_id}. detach() what you carry from one "
                "context to the next, such as a hidden state."
            )


def find(pass_id: PassId) -> Part | None:
    context = _contexts.get(pass_id[0])
    return context.parts.get(pass_id) if context else None


def _deliver(pass_id: PassId, gradients: dict[int, Tensor | None]) -> None:
    if part := find(pass_id):
        part.accept(gradients)
