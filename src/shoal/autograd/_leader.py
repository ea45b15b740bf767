"""Leads a backward pass: finds the links that its roots depend on, then has each worker run its part."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from shoal._errors import Error, Timeout
from shoal._torch import autograd as private
from shoal.autograd import _contexts, _links
from shoal.autograd._contexts import Context
from shoal.autograd._graph import Needs
from shoal.autograd._mailbox import EXPLORE, FAILED, FINISHED, START, Mailbox
from shoal.autograd._part import Part, Stalled
from shoal.rpc import _state
from shoal.rpc._failure import Failure
from shoal.rpc._kinds import CALL
from shoal.rpc._workers import Worker
from shoal.rpc.constants import UNSET_RPC_TIMEOUT

_PROBE_S = 1.0  # how long a worker has to say what it is doing, once the pass has timed out

# A pass's port is this far past its leader's first, which is random. RPC's own count up from that one.
_port_offsets = itertools.count(1 << 32)


def lead(
    context: Context,
    roots: Sequence[Tensor],
    gradients: Sequence[Tensor],
    retain_graph: bool,
    outer: Part | None = None,
) -> None:
    me = _state.require_agent().me
    with Part(context, me.request_port + next(_port_offsets), me, outer) as part:
        _Leader(part, retain_graph).run(roots, gradients)


class _Leader:
    def __init__(self, part: Part, retain_graph: bool) -> None:
        self._agent = _state.require_agent()
        self._part = part
        self._retain_graph = retain_graph
        self._followers: list[Worker] = []
        part.patience_s = self._agent.calls.limit(UNSET_RPC_TIMEOUT)

    def run(self, roots: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        part = self._part
        try:
            for worker, stamps in self._explore(roots).items():
                self._send(worker, START, list(stamps))
            part.run(roots, gradients, self._retain_graph)
            while part.awaited:
                part.listen()
        except BaseException as error:
            timeout = self._timeout() if isinstance(error, Stalled) else None
            self._agent.calls.tell(self._followers, _abort, (part.context.id, part.id))
            if timeout:
                raise timeout from None
            raise

    def _explore(self, roots: Sequence[Tensor]) -> dict[Worker, set[int]]:
        """Follows the links from worker to worker. Returns those workers, each with the links that it was not
        asked about, as their needs were foreseen."""
        part, workers = self._part, self._agent.directory.by_serial
        edges = [(r.grad_fn, r.output_nr) if r.grad_fn else get_gradient_edge(r)[:2] for r in roots]
        unasked: dict[Worker, set[int]] = {}
        found, questions = [part.explore((), edges)], 0
        while found or questions:
            if not found:
                found.append(self._next_answer())
                questions -= 1
            for serial, stamps in found.pop().items():
                if (worker := workers[serial]) is self._agent.me:
                    found.append(part.explore(stamps))
                    continue
                skipped, unknown = unasked.setdefault(worker, set()), []
                for stamp in stamps:
                    if (needs := part.context.foreseen.get((serial, stamp))) is None:
                        unknown.append(stamp)
                    elif stamp not in skipped:
                        skipped.add(stamp)
                        found.append(needs)
                if unknown:
                    self._send(worker, EXPLORE, unknown)
                    questions += 1
        return unasked

    def _next_answer(self) -> Needs:
        while not self._part.answers:
            self._part.listen()
        return self._part.answers.pop()

    def _send(self, worker: Worker, kind: int, stamps: list[int]) -> None:
        """A worker's first message comes in a call, which gives the pass a thread there."""
        part = self._part
        if worker in self._followers:
            part.mailbox.send(worker, kind, stamps)
            return
        self._followers.append(worker)
        part.awaited.add(worker)
        part.check()
        arguments = part.context.id, part.id, self._agent.me.serial, self._retain_graph, kind, stamps
        self._agent.calls.tell([worker], _follow, arguments)

    def _timeout(self) -> Timeout:
        """Blames the workers that have not finished, and do not wait for another."""
        part, request = self._part, (_is_waiting, (self._part.context.id, self._part.id), None)
        probes = {
            worker: self._agent.calls.start(worker, CALL, "backward", request, _PROBE_S, internal=True)
            for worker in part.awaited
        }
        stuck = list(probes)
        for worker, probe in probes.items():
            with contextlib.suppress(Error):
                if probe.wait():
                    stuck.remove(worker)
        stuck = stuck or list(probes)
        return Timeout(
            f"The backward pass has waited for more than {part.patience_s:g} s for "
            f"{' and '.join(map(str, stuck))}. If it is only slow, raise the option `rpc_timeout`.",
            [worker.info.id for worker in stuck],
        )


# What the leader has the other workers run.


def _follow(
    context_id: int, pass_id: int, leader_serial: int, retain_graph: bool, kind: int, stamps: list[int]
) -> None:
    agent = _state.require_agent()
    leader, mailbox = agent.directory.by_serial[leader_serial], Mailbox(agent, pass_id)
    try:
        with Part(_contexts.find(context_id), pass_id, leader) as part:
            part.act(kind, stamps)
            while not part.has_started:
                part.listen()
            part.run((), (), retain_graph)
    except Stalled:
        pass
    except BaseException as error:
        mailbox.close()  # gradients may have come ahead of this call
        mailbox.send(leader, FAILED, Failure.of(error, agent.me))
    else:
        mailbox.send(leader, FINISHED, agent.me.serial)


def _abort(context_id: int, pass_id: int) -> None:
    """The part stops without a word, as the leader knows what failed. So does one that has yet to start."""
    if part := _find(context_id, pass_id):
        part.fail(Stalled())
    elif agent := _state.agent:
        Mailbox(agent, pass_id).close()


def _is_waiting(context_id: int, pass_id: int) -> bool:
    part = _find(context_id, pass_id)
    return part is not None and part.is_waiting


def _find(context_id: int, pass_id: int) -> Part | None:
    context = _contexts.get(context_id)
    return context.parts.get(pass_id) if context else None


def _on_engine_call(engine: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """A backward inside a pass, as a reentrant checkpoint makes, is a pass too: it may meet new links."""
    outer = _links.running.get()
    if outer is None:
        return engine(*args, **options)
    roots, gradients, retain_graph, create_graph, inputs = args[:5]
    if not inputs and not create_graph and all(isinstance(root, Tensor) for root in roots):
        return lead(outer.context, roots, gradients, retain_graph, outer)
    token = _links.running.set(None)
    try:
        return engine(*args, **options)
    finally:
        _links.running.reset(token)


private.intercept_engine(_on_engine_call)
