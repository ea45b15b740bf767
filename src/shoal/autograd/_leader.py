"""Leads a backward pass: finds the links that its roots depend on, runs each worker's part, and awaits them."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from shoal._errors import Error, Timeout
from shoal._torch import autograd as private
from shoal.autograd import _contexts, _links, _part
from shoal.autograd._contexts import Context
from shoal.autograd._messages import ask, tell
from shoal.autograd._part import Needs, Part, PassId, Stalled
from shoal.rpc import _state
from shoal.rpc._future import Future
from shoal.rpc._kinds import CALL
from shoal.rpc._workers import Worker
from shoal.rpc.constants import UNSET_RPC_TIMEOUT

_PROBE_S = 1.0  # how long a worker has to say what it is doing, once the pass has timed out

_numbers = itertools.count()


def lead(
    context: Context,
    roots: Sequence[Tensor],
    gradients: Sequence[Tensor],
    retain_graph: bool,
    outer: Part | None = None,
) -> None:
    agent = _state.require_agent()
    part = Part(context, (context.id, agent.me.serial, next(_numbers)), outer)
    part.patience_s = agent.calls.limit(UNSET_RPC_TIMEOUT)
    others: list[Worker] = []
    runs: dict[Worker, Future[None]] = {}
    try:
        _explore_everywhere(part, roots, others)
        for worker in others:
            runs[worker] = agent.calls.start(
                worker, CALL, "backward", (_run, (part.id, retain_graph), None), 0
            )
            runs[worker].add_done_callback(functools.partial(_report, part, worker))
        part.run(roots, gradients, retain_graph)
        for worker in others:
            part.take(_finished(worker))
    except BaseException as error:
        timeout = _timeout(part, runs) if isinstance(error, Stalled) else None
        for worker in others:
            tell(worker, _abort, part.id)
        if timeout:
            raise timeout from None
        raise
    finally:
        part.end()


def _explore_everywhere(part: Part, roots: Sequence[Tensor], others: list[Worker]) -> None:
    """Follows links in rounds, and adds each other worker that it meets to `others`."""
    agent = _state.require_agent()
    edges = [
        (root.grad_fn, root.output_nr) if root.grad_fn else get_gradient_edge(root)[:2] for root in roots
    ]
    found = [part.explore((), edges)]
    while found:
        needs: Needs = {}
        while found:
            for serial, stamps in found.pop().items():
                if serial == agent.me.serial:
                    found.append(part.explore(stamps))
                else:
                    needs.setdefault(serial, []).extend(stamps)
        answers = []
        for serial, stamps in needs.items():
            worker = agent.directory.by_serial[serial]
            if worker not in others:
                others.append(worker)
            answers.append(ask(worker, _explore, part.id, stamps))
        found = [answer.wait() for answer in answers]


def _finished(worker: Worker) -> int:
    """The key under which the leader's part hears that a worker has finished. No stamp is negative."""
    return -1 - worker.serial


def _report(part: Part, worker: Worker, run: Future[None]) -> None:
    try:
        run.value()
    except Exception as error:
        part.fail(error.with_traceback(None))
    else:
        part.accept({_finished(worker): None})


def _timeout(part: Part, runs: dict[Worker, Future[None]]) -> Timeout:
    """Blames the workers that have not finished, and do not wait for another."""
    probes = {
        worker: ask(worker, _is_waiting, part.id, timeout=_PROBE_S)
        for worker in runs
        if not runs[worker].done()
    }
    stuck = list(probes)
    for worker, probe in probes.items():
        with contextlib.suppress(Error):
            if probe.wait():
                stuck.remove(worker)
    stuck = stuck or list(runs)
    return Timeout(
        f"The backward pass has waited for more than {part.patience_s:g} s for {' and '.join(map(str, stuck))}. "
        "If it is only slow, raise `rpc_timeout` in the options of init_rpc.",
        [worker.info.id for worker in stuck],
    )


# What the leader has the other workers run.


def _explore(pass_id: PassId, stamps: list[int]) -> Needs:
    context = _contexts.find(pass_id[0])
    return (context.parts.get(pass_id) or Part(context, pass_id)).explore(stamps)


def _run(pass_id: PassId, retain_graph: bool) -> None:
    part = _part.find(pass_id)
    if part is None:
        _contexts.find(pass_id[0])
        return
    try:
        part.run((), (), retain_graph)
    except _Aborted:
        pass
    finally:
        part.end()


class _Aborted(Error):
    """The leader knows of a failure already."""


def _abort(pass_id: PassId) -> None:
    if part := _part.find(pass_id):
        part.fail(_Aborted())
        part.end()


def _is_waiting(pass_id: PassId) -> bool:
    part = _part.find(pass_id)
    return part is None or part.is_waiting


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
