"""Autograd's own calls. They carry no context, are never held back, and never wait behind users' calls."""

from collections.abc import Callable
from typing import Any

from shoal.rpc import _state
from shoal.rpc._future import Future
from shoal.rpc._kinds import CALL
from shoal.rpc._workers import Worker
from shoal.rpc.constants import UNSET_RPC_TIMEOUT


def ask(worker: Worker, function: Callable[..., Any], *args: Any, timeout: float = UNSET_RPC_TIMEOUT) -> Future[Any]:
    calls = _state.require_agent().calls
    return calls.start(worker, CALL, "backward", (function, args, None), timeout, internal=True)


def tell(worker: Worker, function: Callable[..., None], *args: Any) -> None:
    if agent := _state.agent:
        agent.calls.tell(worker, function, args)
