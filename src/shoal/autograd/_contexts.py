"""Contexts: how one follows calls from worker to worker, and how it ends on all of them."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from msgspec import Struct, msgpack
from torch import Tensor
from torch.nn import Parameter

from shoal._errors import Error
from shoal.autograd import _transfers
from shoal.autograd._mailbox import Dependencies, Mailbox
from shoal.rpc import _agent, _call_context
from shoal.rpc._call_context import Arrival
from shoal.rpc._workers import Worker

_RANK_SHIFT = 48  # as in torch, an id is its creator's rank and then a count
_MAX_EAGER_NODES = 32  # a longer walk for each reply costs more than the round trip that it may save


class _Transfer(Struct, array_like=True, gc=False):
    place: int  # among the message's tensors
    stamp: int
    dependencies: Dependencies | None  # None if a backward pass has to ask for them


class _ContextHeader(Struct, array_like=True, gc=False):  # what a message carries of its context
    creator: int  # its serial
    count: int  # the id without the rank, with which it might not fit msgpack's 64 bits
    grad_enabled: bool
    transfers: list[_Transfer]


_read_header = msgpack.Decoder(_ContextHeader).decode


class Ended(NamedTuple):
    """Which of a creator's contexts had ended at some moment. The news of an end can overtake a call, which must not
    open the context again."""

    total: int  # the record with the larger total is the later one
    next_id: int
    still_open: frozenset[int]


class Context:
    """What one worker knows of a context."""

    def __init__(self, context_id: int, creator: Worker, parent: Worker) -> None:
        self.id = context_id
        self.creator = creator
        self.parent = parent  # the worker whose call brought it here, and that will pass on its end
        self.closed = False
        self.lock = threading.RLock()
        self.callees: set[Worker] = set()
        self.handles: dict[int, Tensor] = {}  # of the tensors that were sent, by stamp
        self.origins: _transfers.Origins = {}
        self.dependencies: dict[tuple[int, int], Dependencies] = {}  # those that came in replies, by sender and stamp
        self.gradients: dict[Tensor, Tensor] = {}
        self.passes: dict[int, Mailbox] = {}  # those that are running, by port

    def sending(self, to: Worker, tensors: list[Tensor], pickled: list[Tensor], is_reply: bool, /) -> Arrival | None:
        if not is_reply and to not in self.callees:
            with _lock:
                self.callees.add(to)
        if self.closed:
            return None
        grad_enabled, transfers = torch.is_grad_enabled(), []
        if grad_enabled:
            for tensor in pickled:
                _refuse_if_tracked(tensor)
            for place, tensor in enumerate(tensors):
                if tensor.requires_grad:
                    stamp, handle = _transfers.send(tensor)
                    self.handles[stamp] = handle
                    # The caller usually leads the backward pass, and then need not ask for these.
                    transfers.append(_Transfer(place, stamp, self._walk_if_short(handle) if is_reply else None))
        if is_reply and not transfers:
            return None
        count = self.id - (self.creator.info.id << _RANK_SHIFT)
        return _arrive, msgpack.encode(_ContextHeader(self.creator.serial, count, grad_enabled, transfers))

    def serve(self, function: Callable[..., Any], args: Any, kwargs: Any, /) -> Any:
        return function(*args, **kwargs)

    def receive(self, sender: Worker, tensors: list[Tensor], transfers: list[_Transfer]) -> None:
        _transfers.clock.advance_to(transfers[-1].stamp)
        plain, stamps = [], []
        for transfer in transfers:
            if transfer.dependencies is not None:
                self.dependencies[sender.serial, transfer.stamp] = transfer.dependencies
            # A Parameter stays a leaf, so that a module can be sent and then trained where it lands.
            if type(tensor := tensors[transfer.place]) is Parameter:
                self.origins[tensor] = sender, transfer.stamp
            else:
                plain.append(tensor)
                stamps.append(transfer.stamp)
        if plain:
            _transfers.receive(plain, self.id, sender, stamps)

    def check(self, *passes: Mailbox) -> None:
        """Fails each of these passes if a worker that it needs is gone, or if this context has ended."""
        for mailbox in passes:
            for worker in mailbox.leader, self.creator, *mailbox.unfinished.copy():
                if worker.gone:
                    mailbox.fail(worker.lost("the backward pass cannot finish"))
            if self.closed:
                mailbox.fail(Error(f"Autograd context {self.id} ended while its backward pass was running."))

    def close(self) -> None:
        self.closed = True
        self.check(*self.passes.values())
        self.handles, self.origins, self.dependencies, self.gradients, self.passes = {}, {}, {}, {}, {}

    def _walk_if_short(self, handle: Tensor) -> Dependencies | None:
        edges: list[_transfers.Edge] = [(handle.grad_fn, 0)]
        try:
            found = _transfers.walk(self.id, self.origins, edges, set(), _MAX_EAGER_NODES)
        except Error:  # a tensor of another context is an error only if a backward pass reaches it
            return None
        return None if edges else found


class _WithoutGrad:
    """A context as it serves a call that was made under `no_grad`."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def sending(self, to: Worker, tensors: list[Tensor], pickled: list[Tensor], is_reply: bool, /) -> Arrival | None:
        if not is_reply:
            return self.context.sending(to, tensors, pickled, is_reply)
        tensors[:] = [tensor if type(tensor) is Parameter else tensor.detach() for tensor in tensors]
        return None

    def serve(self, function: Callable[..., Any], args: Any, kwargs: Any, /) -> Any:
        with torch.no_grad():
            return function(*args, **kwargs)


def _refuse_if_tracked(tensor: Tensor) -> None:
    """No transfer is recorded for a tensor inside the pickle, so its gradient would be silently lost."""
    if tensor.requires_grad:
        kind = "nested tensor" if tensor.is_nested else "meta tensor" if tensor.is_meta else type(tensor).__name__
        raise TypeError(
            f"Gradients cannot follow a {kind} to another worker. Send the plain tensors inside it, or detach it."
        )


def _arrive(sender: Worker, tensors: list[Tensor], state: bytes) -> Context | _WithoutGrad | None:
    header = _read_header(state)
    creator = _agent.require_agent().directory.by_serial[header.creator]
    context_id = (creator.info.id << _RANK_SHIFT) + header.count
    if (context := _open.get(context_id) or _join(context_id, creator, sender)) is None:
        return None
    if header.transfers:
        context.receive(sender, tensors, header.transfers)
    return context if header.grad_enabled else _WithoutGrad(context)


_lock = threading.RLock()
_open: dict[int, Context] = {}
get = _open.get
_ended: dict[Worker, Ended] = {}


def current() -> Context | None:
    found = _call_context.current.get()
    if isinstance(found, _WithoutGrad):
        return found.context
    return found if isinstance(found, Context) else None


def find(context_id: int) -> Context:
    if (context := _open.get(context_id)) is None:
        raise Error(
            f"Could not find autograd context with id: {context_id}. It has ended, or no call that was made "
            "inside it has reached this worker."
        )
    return context


def create() -> Context:
    me = _agent.require_agent().me
    with _lock:
        total, context_id, still_open = _own_ended(me)
        _ended[me] = Ended(total, context_id + 1, still_open | {context_id})
        context = _open[context_id] = Context(context_id, me, me)
    return context


def end(context: Context) -> None:
    """Ends a context on its creator, and from there on every worker that it reached."""
    with _lock:
        if context.closed:
            return
        total, next_id, still_open = _ended[context.creator]
        ended = _ended[context.creator] = Ended(total + 1, next_id, still_open - {context.id})
    _release(context.id, context.creator.serial, ended)


def if_alone(context_id: int, action: Callable[..., None], *args: Any) -> None:
    """Runs the action unless another context is open on this worker. None opens meanwhile."""
    with _lock:
        if len(_open) <= (context_id in _open):
            action(*args)


def _own_ended(me: Worker) -> Ended:
    return _ended.get(me) or Ended(0, me.info.id << _RANK_SHIFT, frozenset())


def _join(context_id: int, creator: Worker, parent: Worker) -> Context | None:
    with _lock:
        ended = _ended.get(creator)
        if creator.gone or (ended and context_id < ended.next_id and context_id not in ended.still_open):
            return None
        context = _open.setdefault(context_id, Context(context_id, creator, parent))
    if parent.gone:
        _reparent(context)
    return context


def _release(context_id: int, creator_serial: int, ended: Ended) -> None:
    if (agent := _agent.current) is None:
        return
    creator = agent.directory.by_serial[creator_serial]
    with _lock:
        known = _ended.get(creator)
        if not creator.gone and (known is None or known.total < ended.total):
            _ended[creator] = ended
        if (context := _open.pop(context_id, None)) is None:
            return
        context.closed = True
        callees = context.callees - {agent.me, creator}
    context.close()
    if callees:
        agent.client.call_one_way(callees, _release, (context_id, creator_serial, ended))


def _reparent(context: Context) -> None:
    """The context's parent is gone and cannot pass on its end, so the creator is asked to."""
    context.parent = context.creator
    if agent := _agent.current:
        agent.client.call_one_way([context.creator], _adopt, (context.id, agent.me.serial))


def _adopt(context_id: int, orphan_serial: int) -> None:
    agent = _agent.require_agent()
    orphan = agent.directory.by_serial[orphan_serial]
    with _lock:
        if context := _open.get(context_id):
            context.callees.add(orphan)
            return
        ended = _own_ended(agent.me)
    agent.client.call_one_way([orphan], _release, (context_id, agent.me.serial, ended))


def _on_worker_gone() -> None:
    with _lock:
        for creator in [creator for creator in _ended if creator.gone]:
            del _ended[creator]
        contexts = list(_open.values())
    for context in contexts:
        context.check(*context.passes.values())
        if context.creator.gone:
            if _open.pop(context.id, None):
                context.close()
        elif context.parent.gone:
            _reparent(context)


def _on_shutdown() -> None:
    with _lock:
        contexts = list(_open.values())
        _open.clear()
        _ended.clear()
    for context in contexts:
        context.close()


def debug_info() -> dict[str, str]:
    contexts = list(_open.values())
    return {
        "num_autograd_contexts": str(len(contexts)),
        "num_current_backward_passes": str(sum(len(context.passes) for context in contexts)),
    }


_call_context.on_worker_gone.append(_on_worker_gone)
_call_context.on_shutdown.append(_on_shutdown)
_call_context.debug_info.append(debug_info)
