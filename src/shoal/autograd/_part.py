"""One worker's part of a backward pass.

A part is a single local backward, so every node and hook runs once, and torch's own machinery (DDP,
activation checkpointing) sees what it expects. It starts from the links that the roots really depend on, and
waits at each for its gradient. It takes them latest stamp first, and turns to the next only when no other
node is ready. That cannot deadlock: the latest link that lacks its gradient depends on later ones alone.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from shoal._errors import Error, RankError
from shoal._torch import autograd as private
from shoal.autograd import _leaves, _links
from shoal.autograd._contexts import Context
from shoal.autograd._graph import Edge, Needs, walk
from shoal.autograd._mailbox import EXPLORE, FINISHED, GRADIENTS, NEEDS, START, Mailbox
from shoal.rpc import _context as seam
from shoal.rpc import _state
from shoal.rpc._pool import waiting
from shoal.rpc._workers import Worker


class Stalled(Exception):
    """A wait has outlasted the leader's patience, or the leader has given the pass up."""


class Part:
    """`pass_id` is also the pass's port. Only `fail` and `check` may be called from other threads."""

    def __init__(self, context: Context, pass_id: int, leader: Worker, outer: "Part | None" = None) -> None:
        agent = _state.require_agent()
        self.context = context
        self.id = pass_id
        self.is_nested = outer is not None
        self._began: int = outer._began if outer else _links.clock.tick()
        self.harvest: _leaves.Harvest = outer.harvest if outer else _leaves.Harvest(context)
        self.mailbox = Mailbox(agent, pass_id)
        self.patience_s = math.inf
        self.is_waiting = False
        self.answers: list[Needs] = []  # the NEEDS that have come
        self.has_started = False
        self.awaited: set[Worker] = set()  # on the leader, the followers that have not finished
        self._me = agent.me
        self._workers = agent.directory.by_serial
        self._leader = leader
        self._nodes: set[Any] = set()
        self._handles: dict[int, Tensor] = {}
        self._arrived: dict[int, Tensor | None] = {}
        self._failure: BaseException | None = None

    def __enter__(self) -> Self:
        self.context.parts[self.id] = self
        self.check()
        waiting.__enter__()
        return self

    def __exit__(self, failed: object, *_: object) -> None:
        waiting.__exit__()
        self.context.parts.pop(self.id, None)
        self._failure = None  # its traceback holds this part
        if failed:
            self.mailbox.close()

    def explore(self, stamps: Iterable[int], roots: Iterable[Edge] = ()) -> Needs:
        """Adds these links and nodes to the pass, and returns the links that they depend on."""
        edges = list(roots)
        for stamp in stamps:
            if stamp not in self._handles:
                handle = self._handles[stamp] = self.context.handles[stamp]
                edges.append((handle.grad_fn, 0))
        return walk(self.context, edges, self._nodes)

    def run(self, roots: Sequence[Tensor], gradients: Sequence[Tensor], retain_graph: bool) -> None:
        if self._failure:
            raise self._failure
        if len(self._handles) == 1 and not roots:
            roots, gradients = list(self._handles.values()), [_links.NOTHING]
        elif self._handles:
            roots, gradients = [*roots, self._chain()], [*gradients, _links.NOTHING]
        tokens = _links.running.set(self), seam.current.set(self.context)
        succeeded = False
        try:
            self._prepare_nodes()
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
            elif not retain_graph:  # a recomputed block is of no more use, and holds its scratch leaves
                for stamp in self._handles:
                    if stamp > self._began:
                        self.context.handles.pop(stamp, None)

    def give(self, sender: Worker, gradients: dict[int, Tensor | None]) -> None:
        """Sends gradients back along their links."""
        if self._failure:
            raise self._failure
        if sender is self._me:
            self._arrived.update(gradients)
        else:
            self.mailbox.send_gradients(sender, gradients)

    def take(self, stamp: int) -> Tensor | None:
        while stamp not in self._arrived:
            self.listen()
        return self._arrived.pop(stamp)

    def listen(self) -> None:
        """Waits for one message, and acts on it."""
        self.is_waiting = True
        message = self.mailbox.receive(self.patience_s)
        self.is_waiting = False
        if self._failure or message is None:
            raise self._failure or Stalled
        self.act(*message)

    def act(self, kind: int, content: Any) -> None:
        if kind == GRADIENTS:
            self._arrived.update(content)
        elif kind == EXPLORE:
            self.mailbox.send(self._leader, NEEDS, self.explore(content))
        elif kind == NEEDS:
            self.answers.append(content)
        elif kind == START:
            self.explore(content)
            self.has_started = True
        elif kind == FINISHED:
            self.awaited.remove(self._workers[content])
        else:
            self._failure = content()
            raise self._failure

    def fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self.mailbox.close()

    def check(self) -> None:
        """Fails if what the pass rests on has gone."""
        for worker in self._leader, self.context.creator, *self.awaited.copy():
            if worker.gone:
                self.fail(worker.lost("the backward pass cannot finish"))
        if self.context.closed:
            self.fail(Error(f"Autograd context {self.context.id} ended while its backward pass was running."))

    def _prepare_nodes(self) -> None:
        ends = []
        for node in self._nodes:
            if type(node) is private.AccumulateGrad:
                ends.append(node)
            else:
                private.run_before_the_last(node)
        self._nodes.clear()
        self.harvest.prepare(ends)

    def _chain(self) -> Tensor:
        """A root that reaches the handles through a row of sums, each of which runs when nothing else can."""
        total = _links.NOTHING
        with torch.set_grad_enabled(True):
            for stamp in sorted(self._handles):
                total = total + self._handles[stamp]
                private.run_last(total.grad_fn)
        return total
