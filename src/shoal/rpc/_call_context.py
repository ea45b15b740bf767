"""The hooks by which a higher layer, such as distributed autograd, follows calls without RPC importing it.

While `current` holds a context, every request that the thread or task makes carries it: `rpc_sync`,
`rpc_async`, `remote`, `to_here` and the proxies. The callee runs the target with the context that arrived as
its `current`, and the reply carries that one back, also when it is sent later (`async_execution`,
`async def`, a value that did not exist yet). A callback of a future runs with the context that was current
when it was added. A failed call, and the confirmation of `remote`, carry nothing back.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from torch import Tensor

from shoal.rpc._workers import Worker

T = TypeVar("T")

# A context as it is sent: a module-level function, and its state. The receiver calls `function(sender, tensors, state)`
# before it unpickles the message. For a request, that returns the context to serve it in.
Arrival = tuple[Callable[[Worker, list[Tensor], bytes], "CallContext | None"], bytes]


class CallContext(Protocol):
    def sending(self, to: Worker, tensors: list[Tensor], pickled: list[Tensor], is_reply: bool, /) -> Arrival | None:
        """Sees a message's tensors, each once and in the receiver's order, and may replace items.

        The `pickled` ones stay inside the pickle, so the receiver's context will not see them. If this returns None,
        the message carries no context.
        """

    def serve(self, function: Callable[..., Any], args: Any, kwargs: Any, /) -> Any:
        """Calls the target of a request that arrived with this context."""


current: ContextVar[CallContext | None] = ContextVar("shoal.rpc.context", default=None)

# `RRef.backward` with a context id: called with the RRef, the id and `retain_graph`.
backward: Callable[[Any, int, bool], None] | None = None

# Called in the pool when a worker has died or left.
on_worker_gone: list[Callable[[], None]] = []

# Called when this worker's RPC has stopped. It may be started again.
on_shutdown: list[Callable[[], None]] = []

# Each adds its items to `_get_debug_info()`.
debug_info: list[Callable[[], dict[str, str]]] = []


def call_in(context: CallContext | None, function: Callable[..., T], *args: Any) -> T:
    token = current.set(context)
    try:
        return function(*args)
    finally:
        current.reset(token)
