"""Contexts: how one follows calls from worker to worker, and how it ends on all of them."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from shoal._errors import Error
from shoal.autograd import _links
from shoal.autograd._graph import Needs, foresee
from shoal.rpc import _context as seam
from shoal.rpc import _state
from shoal.rpc._workers import Worker

if TYPE_CHECKING:
    from shoal.autograd._part import Part

_RANK_SHIFT = 48  # as in torch, an id is its creator's rank and then a count

Link = tuple[int, int, Needs | None]  # the place of a tensor in its message, its stamp, and its needs if foreseen


class Census(NamedTuple):
    """Which of a creator's contexts had ended at some moment. An ending can overtake a call, and by the
    latest census a worker knows not to open the context again for that call."""

    ended: int  # how many; it orders censuses
    next_id: int
    still_open: frozenset[int]

    def has_ended(self, context_id: int) -> bool:
        return context_id < self.next_id and context_id not in self.still_open


class Context:
    """What one worker knows of a context."""

    def __init__(self, context_id: int, creator: Worker, introducer: Worker) -> None:
        self.id = context_id
        self.creator = creator
        self.introducer = introducer  # who will say that it has ended
        self.closed = False
        self.lock = threading.RLock()
        self.callees: set[Worker] = set()
        self.handles: dict[int, Tensor] = {}  # of the tensors that were sent, by stamp
        self.copies: dict[Tensor, tuple[Worker, int]] = {}  # the parameters that came, with their links
        self.foreseen: dict[tuple[int, int], Needs] = {}  # of the links that came, by sender and stamp
        self.gradients: dict[Tensor, Tensor] = {}
        self.parts: dict[int, Part] = {}

    def sending(
        self, receiver: Worker, tensors: list[Tensor], hidden: list[Tensor], is_reply: bool, /
    ) -> seam.Arrival | None:
        if not is_reply and receiver not in self.callees:
            with _lock:
                self.callees.add(receiver)
        if self.closed:
            return None
        recording = torch.is_grad_enabled()
        links: list[Link] = []
        if recording:
            for tensor in hidden:
                _refuse_if_tracked(tensor)
            for place, tensor in enumerate(tensors):
                if tensor.requires_grad:
                    stamp, handle = _links.send(tensor)
                    self.handles[stamp] = handle
                    # A pass is most often led by the caller, who can then do without a round trip.
                    links.append((place, stamp, foresee(self, handle) if is_reply else None))
        if is_reply and not links:
            return None
        return _arrive, (self.id, self.creator.serial, recording, links)

    def serve(self, function: Callable[..., Any], args: Any, kwargs: Any, /) -> Any:
        return function(*args, **kwargs)

    def receive(self, sender: Worker, tensors: list[Tensor], links: list[Link]) -> None:
        _links.clock.witness(links[-1][1])
        plain, stamps = [], []
        for place, stamp, needs in links:
            if needs is not None:
                self.foreseen[sender.serial, stamp] = needs
            # A Parameter stays a leaf, so that a module can be sent and then trained where it lands.
            if type(tensor := tensors[place]) is Parameter:
                self.copies[tensor] = sender, stamp
            else:
                plain.append(tensor)
                stamps.append(stamp)
        if plain:
            _links.receive(plain, self.id, sender, stamps)

    def close(self) -> None:
        self.closed = True
        for part in list(self.parts.values()):
            part.check()
        self.handles, self.copies, self.foreseen, self.gradients, self.parts = {}, {}, {}, {}, {}


class _WithoutGrad:
    """A context as it serves a call that was made under `no_grad`."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def sending(
        self, receiver: Worker, tensors: list[Tensor], hidden: list[Tensor], is_reply: bool, /
    ) -> seam.Arrival | None:
        if not is_reply:
            return self.context.sending(receiver, tensors, hidden, is_reply)
        tensors[:] = [tensor if type(tensor) is Parameter else tensor.detach() for tensor in tensors]
        return None

    def serve(self, function: Callable[..., Any], args: Any, kwargs: Any, /) -> Any:
        with torch.no_grad():
            return function(*args, **kwargs)


def _refuse_if_tracked(hidden: Tensor) -> None:
    """Its gradient would be lost without a word."""
    if hidden.requires_grad:
        kind = "nested tensor" if hidden.is_nested else "meta tensor" if hidden.is_meta else type(hidden).__name__
        raise TypeError(
            f"Gradients cannot follow a {kind} to another worker. Send the plain tensors inside it, or detach it."
        )


def _arrive(
    sender: Worker, tensors: list[Tensor], context_id: int, creator_serial: int, recording: bool, links: list[Link]
) -> Context | _WithoutGrad | None:
    context = _open.get(context_id) or _join(context_id, creator_serial, sender)
    if context is None:
        return None
    if links:
        context.receive(sender, tensors, links)
    return context if recording else _WithoutGrad(context)


_lock = threading.RLock()
_open: dict[int, Context] = {}
_censuses: dict[Worker, Census] = {}


def current() -> Context | None:
    found = seam.current.get()
    if isinstance(found, _WithoutGrad):
        return found.context
    return found if isinstance(found, Context) else None


def get(context_id: int) -> Context | None:
    return _open.get(context_id)


def find(context_id: int) -> Context:
    context = _open.get(context_id)
    if context is None:
        raise Error(
            f"Could not find autograd context with id: {context_id}. It has ended, or no call that was made "
            "inside it has reached this worker."
        )
    return context


def create() -> Context:
    me = _state.require_agent().me
    with _lock:
        ended, context_id, still_open = _own_census(me)
        _censuses[me] = Census(ended, context_id + 1, still_open | {context_id})
        context = _open[context_id] = Context(context_id, me, me)
    return context


def end(context: Context) -> None:
    """Ends a context on its creator, and from there on every worker that it reached."""
    with _lock:
        if context.closed:
            return
        ended, next_id, still_open = _censuses[context.creator]
        census = _censuses[context.creator] = Census(ended + 1, next_id, still_open - {context.id})
    _release(context.id, context.creator.serial, census)


def if_alone(context_id: int, action: Callable[..., None], *args: Any) -> None:
    """Runs the action unless another context is open on this worker. None opens meanwhile."""
    with _lock:
        if len(_open) <= (context_id in _open):
            action(*args)


def _own_census(me: Worker) -> Census:
    return _censuses.get(me) or Census(0, me.info.id << _RANK_SHIFT, frozenset())


def _join(context_id: int, creator_serial: int, introducer: Worker) -> Context | None:
    creator = _state.require_agent().directory.by_serial[creator_serial]
    with _lock:
        census = _censuses.get(creator)
        if creator.gone or (census and census.has_ended(context_id)):
            return None
        context = _open.setdefault(context_id, Context(context_id, creator, introducer))
    if introducer.gone:
        _turn_to_creator(context)
    return context


def _release(context_id: int, creator_serial: int, census: Census) -> None:
    agent = _state.agent
    if agent is None:
        return
    creator = agent.directory.by_serial[creator_serial]
    with _lock:
        known = _censuses.get(creator)
        if not creator.gone and (known is None or known.ended < census.ended):
            _censuses[creator] = census
        context = _open.pop(context_id, None)
        if context is None:
            return
        context.closed = True
        callees = context.callees - {agent.me, creator}
    context.close()
    if callees:
        agent.calls.tell(callees, _release, (context_id, creator_serial, census))


def _turn_to_creator(context: Context) -> None:
    """The worker that brought the context here is gone, and cannot pass on its end."""
    context.introducer = context.creator
    if agent := _state.agent:
        agent.calls.tell([context.creator], _adopt, (context.id, agent.me.serial))


def _adopt(context_id: int, orphan_serial: int) -> None:
    agent = _state.require_agent()
    orphan = agent.directory.by_serial[orphan_serial]
    with _lock:
        if context := _open.get(context_id):
            context.callees.add(orphan)
            return
        census = _own_census(agent.me)
    agent.calls.tell([orphan], _release, (context_id, agent.me.serial, census))


def _on_worker_gone() -> None:
    with _lock:
        for creator in [creator for creator in _censuses if creator.gone]:
            del _censuses[creator]
        contexts = list(_open.values())
    for context in contexts:
        for part in list(context.parts.values()):
            part.check()
        if context.creator.gone:
            if _open.pop(context.id, None):
                context.close()
        elif context.introducer.gone:
            _turn_to_creator(context)


def _on_shutdown() -> None:
    with _lock:
        contexts = list(_open.values())
        _open.clear()
        _censuses.clear()
    for context in contexts:
        context.close()


def debug_info() -> dict[str, str]:
    contexts = list(_open.values())
    return {
        "num_autograd_contexts": str(len(contexts)),
        "num_current_backward_passes": str(sum(len(context.parts) for context in contexts)),
    }


seam.on_worker_gone.append(_on_worker_gone)
seam.on_shutdown.append(_on_shutdown)
seam.debug_info.append(debug_info)
