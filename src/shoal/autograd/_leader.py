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
from shoal.autograd._mailbox import EXPLORE, FAILED, FINISHED, NEEDS, START, Mailbox
from shoal.autograd._part import Needs, Part, Stalled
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
            self._explore(roots)
            for worker in self._followers:
                part.mailbox.send(worker, START)
            part.run(roots, gradients, self._retain_graph)
            while part.awaited:
                part.listen()
        except BaseException as error:
            timeout = self._timeout() if isinstance(error, Stalled) else None
            self._agent.calls.tell(self._followers, _abort, (part.context.id, part.id))
            if timeout:
                raise timeout from None
            raise

    def _explore(self, roots: Sequence[Tensor]) -> None:
        """Follows the links from worker to worker, until every question has its answer."""
        part, workers = self._part, self._agent.directory.by_serial
        edges = [(r.grad_fn, r.output_nr) if r.grad_fn else get_gradient_edge(r)[:2] for r in roots]
        part.answers.append(part.explore((), edges))
        questions = 1
        while questions:
            while not part.answers:
                part.listen()
            needs: Needs = part.answers.pop()
            questions += len(needs) - 1
            for serial, stamps in needs.items():
                if (worker := workers[serial]) is self._agent.me:
                    part.answers.append(part.explore(stamps))
                elif worker in self._followers:
                    part.mailbox.send(worker, EXPLORE, stamps)
                else:
                    self._recruit(worker, stamps)

    def _recruit(self, worker: Worker, stamps: list[int]) -> None:
        part = self._part
        self._followers.append(worker)
        part.awaited.add(worker)
        part.check()
        arguments = part.context.id, part.id, self._agent.me.serial, stamps, self._retain_graph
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


def _follow(context_id: int, pass_id: int, leader_serial: int, stamps: list[int], retain_graph: bool) -> None:
    agent = _state.require_agent()
    leader, mailbox = agent.directory.by_serial[leader_serial], Mailbox(agent, pass_id)
    try:
        with Part(_contexts.find(context_id), pass_id, leader) as part:
            mailbox.send(leader, NEEDS, part.explore(stamps))
            while not part.has_started:
                part.listen()
            part.run((), (), retain_graph)
    except Stalled:
        pass
    except BaseException as error:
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
