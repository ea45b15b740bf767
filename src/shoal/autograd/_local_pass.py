"""One worker's share of a backward pass.

It is a single local backward, so every node and hook runs once, and DDP and activation checkpointing see what they
expect. Its roots are the transfers that the loss really depends on, and it waits at each for its gradient. It takes
them latest stamp first, and turns to the next only when no other node is ready. That cannot deadlock: the latest
transfer that lacks its gradient depends only on later ones, which have theirs.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from shoal._errors import Error, RankError
from shoal._torch import autograd as private
from shoal.autograd._contexts import Context
from shoal.autograd._gradients import PassGradients, collecting
from shoal.autograd._mailbox import Dependencies, Mailbox, Stalled
from shoal.autograd._transfers import NOTHING, Edge, running, walk
from shoal.rpc import _call_context
from shoal.rpc._pool import waiting
from shoal.rpc._workers import Worker


class LocalPass:
    """A nested pass adds to the gradients of its `outer` one."""

    def __init__(self, me: Worker, context: Context, mailbox: Mailbox, outer: PassGradients | None = None) -> None:
        self._me, self.context, self.mailbox = me, context, mailbox
        self._collected = outer or PassGradients(context)
        self._nodes: set[Any] = set()
        self._handles: dict[int, Tensor] = {}

    def __enter__(self) -> Self:
        self.context.passes[self.mailbox.port] = self.mailbox
        self.context.check(self.mailbox)
        waiting.__enter__()
        return self

    def __exit__(self, failed: object, *_: object) -> None:
        waiting.__exit__()
        self.context.passes.pop(self.mailbox.port, None)
        self.mailbox.failure = None  # its traceback holds the mailbox
        if failed:
            self.mailbox.close()

    def explore(self, stamps: Iterable[int], roots: Iterable[Edge] = ()) -> Dependencies:
        """Adds these transfers and nodes to the pass, and returns the transfers that they depend on."""
        edges = list(roots)
        for stamp in stamps:
            if stamp not in self._handles:
                handle = self._handles[stamp] = self.context.handles[stamp]
                edges.append((handle.grad_fn, 0))
        return walk(self.context.id, self.context.origins, edges, self._nodes)

    def run(self, roots: Sequence[Tensor], gradients: Sequence[Tensor], retain_graph: bool) -> None:
        if self.mailbox.failure:
            raise self.mailbox.failure
        if len(self._handles) == 1 and not roots:
            roots, gradients = list(self._handles.values()), [NOTHING]
        elif self._handles:
            roots, gradients = [*roots, self._chain()], [*gradients, NOTHING]
        collected, succeeded = self._collected, False
        tokens = running.set(self.mailbox), collecting.set(collected), _call_context.current.set(self.context)
        collected.depth += 1
        try:
            self._prepare_nodes()
            private.run_engine(roots, gradients, retain_graph)
            succeeded = True
        except Exception as error:
            if error is self.mailbox.failure or isinstance(error, Stalled | RankError):
                raise
            raise Error(
                f"Error on Node {self._me.info.id}: {error}\n"
                f"This {type(error).__name__} was raised in the backward pass on {self._me}."
            ) from error
        finally:
            for token in tokens:
                token.var.reset(token)  # type: ignore[arg-type]
            collected.depth -= 1
            if not collected.depth:
                collected.finish(succeeded)
            elif not retain_graph:  # a recomputed block is of no more use, and holds its scratch leaves
                for stamp in self._handles:
                    if stamp > collected.first_stamp:
                        self.context.handles.pop(stamp, None)

    def _prepare_nodes(self) -> None:
        leaves = []
        for node in self._nodes:
            if type(node) is private.AccumulateGrad:
                leaves.append(node)
            else:
                private.run_before_the_last(node)
        self._nodes.clear()
        self._collected.prepare(leaves)

    def _chain(self) -> Tensor:
        """A root that reaches the handles through a chain of sums, each of which runs only when no other node can."""
        total = NOTHING
        with torch.set_grad_enabled(True):
            for stamp in sorted(self._handles):
                total = total + self._handles[stamp]
                private.run_last(total.grad_fn)
        return total
