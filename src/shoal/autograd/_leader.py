"""The protocol of a backward pass. Its *leader*, the worker that calls `backward`, finds the transfers that the roots
depend on. Each other worker that sent one is a *follower*. Then all of them run their local passes at once.
"""

import contextlib
import itertools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from shoal._errors import Error, Timeout
from shoal._torch import autograd as private
from shoal.autograd import _contexts
from shoal.autograd._contexts import Context
from shoal.autograd._gradients import PassGradients, collecting
from shoal.autograd._local_pass import LocalPass
from shoal.autograd._mailbox import Explore, Explored, Finished, Mailbox, Stalled
from shoal.autograd._transfers import running
from shoal.rpc import _agent
from shoal.rpc._failure import Failure
from shoal.rpc._workers import Worker

_PROBE_S = 1.0  # how long a worker has to say whether it is waiting, once the pass has timed out

# A pass's port is this far past its leader's first, which is random. RPC's own ports count up from that one.
_port_offsets = itertools.count(1 << 32)


class Leader:
    def __init__(self, context: Context, retain_graph: bool, outer: PassGradients | None = None) -> None:
        agent = _agent.require_agent()
        self._me, self._workers, self._client = agent.me, agent.directory.by_serial, agent.client
        self._context, self._retain_graph = context, retain_graph
        self._mailbox = Mailbox(agent.me.request_port + next(_port_offsets), agent.me)
        self._mailbox.timeout_s = agent.client.limit(agent.client.timeout)
        self._local = LocalPass(agent.me, context, self._mailbox, outer)
        self._followers: list[Worker] = []

    def run(self, roots: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        with self._local:
            try:
                for worker, stamps in self._explore(roots).items():
                    self._send(worker, list(stamps), is_last=True)
                self._local.run(roots, gradients, self._retain_graph)
                while self._mailbox.unfinished:
                    self._mailbox.receive()
            except BaseException as error:
                timeout = self._timeout() if isinstance(error, Stalled) else None
                self._client.call_one_way(self._followers, _abort, (self._context.id, self._mailbox.port))
                if timeout:
                    raise timeout from None
                raise

    def _explore(self, roots: Sequence[Tensor]) -> dict[Worker, set[int]]:
        """Follows the transfers from worker to worker. Returns the followers, each with the transfers that it was not
        asked about, because their dependencies had come with its replies."""
        edges = [(r.grad_fn, r.output_nr) if r.grad_fn else get_gradient_edge(r)[:2] for r in roots]
        unasked: dict[Worker, set[int]] = {}
        found, questions = [self._local.explore((), edges)], 0
        while found or questions:
            while not found:
                if isinstance(answer := self._mailbox.receive(), Explored):
                    found.append(answer.dependencies)
                    questions -= 1
            for serial, stamps in found.pop().items():
                if (worker := self._workers[serial]) is self._me:
                    found.append(self._local.explore(stamps))
                    continue
                skipped, unknown = unasked.setdefault(worker, set()), []
                for stamp in stamps:
                    if (known := self._context.dependencies.get((serial, stamp))) is None:
                        unknown.append(stamp)
                    elif stamp not in skipped:
                        skipped.add(stamp)
                        found.append(known)
                if unknown:
                    self._send(worker, unknown, is_last=False)
                    questions += 1
        return unasked

    def _send(self, worker: Worker, stamps: list[int], is_last: bool) -> None:
        """A follower's first `Explore` comes as a call, which gives the pass a thread there."""
        if worker in self._followers:
            self._mailbox.send(worker, Explore(stamps, is_last))
            return
        self._followers.append(worker)
        self._mailbox.unfinished.add(worker)
        self._context.check(self._mailbox)
        arguments = self._context.id, self._mailbox.port, self._me.serial, self._retain_graph, stamps, is_last
        self._client.call_one_way([worker], _follow, arguments)

    def _timeout(self) -> Timeout:
        """Blames the followers that have not finished, and are not themselves waiting for a gradient."""
        mailbox, args = self._mailbox, (self._context.id, self._mailbox.port)
        probes = {w: self._client.call_internal(w, "backward", _is_waiting, args, _PROBE_S) for w in mailbox.unfinished}
        stuck = list(probes)
        for worker, probe in probes.items():
            with contextlib.suppress(Error):
                if probe.wait():
                    stuck.remove(worker)
        stuck = stuck or list(probes)
        return Timeout(
            f"The backward pass has waited for more than {mailbox.timeout_s:g} s for "
            f"{' and '.join(map(str, stuck))}. If it is only slow, raise the option `rpc_timeout`.",
            [worker.info.id for worker in stuck],
        )


# What the leader has the followers run.


def _follow(context_id: int, port: int, leader: int, retain_graph: bool, stamps: list[int], is_last: bool) -> None:
    agent = _agent.require_agent()
    mailbox = Mailbox(port, agent.directory.by_serial[leader])
    try:
        with LocalPass(agent.me, _contexts.find(context_id), mailbox) as local:
            message: object = Explore(stamps, is_last)
            while not (isinstance(message, Explore) and message.is_last):
                if isinstance(message, Explore):
                    mailbox.send(mailbox.leader, Explored(local.explore(message.stamps)))
                message = mailbox.receive()
            local.explore(message.stamps)
            local.run((), (), retain_graph)
    except Stalled:
        pass
    except BaseException as error:
        mailbox.close()  # gradients may have come ahead of this call
        mailbox.send(mailbox.leader, Finished(agent.me.serial, pickle.dumps(Failure.of(error, agent.me))))
    else:
        mailbox.send(mailbox.leader, Finished(agent.me.serial))


def _abort(context_id: int, port: int) -> None:
    """Stops the local pass, even one that has yet to start. It reports nothing, as the leader knows what failed."""
    if mailbox := _find(context_id, port):
        mailbox.fail(Stalled())
    elif agent := _agent.current:
        agent.engine.close_port(port)


def _is_waiting(context_id: int, port: int) -> bool:
    return (mailbox := _find(context_id, port)) is not None and mailbox.is_waiting


def _find(context_id: int, port: int) -> Mailbox | None:
    return context.passes.get(port) if (context := _contexts.get(context_id)) else None


def _on_engine_call(engine: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """A backward inside a pass, as a reentrant checkpoint makes, is a pass too: it may meet new transfers."""
    if running.get() is None:
        return engine(*args, **options)
    roots, gradients, retain_graph, create_graph, inputs = args[:5]
    if not inputs and not create_graph and all(isinstance(root, Tensor) for root in roots):
        outer = collecting.get()
        return Leader(outer.context, retain_graph, outer).run(roots, gradients)
    token = running.set(None)
    try:
        return engine(*args, **options)
    finally:
        running.reset(token)


private.intercept_engine(_on_engine_call)
