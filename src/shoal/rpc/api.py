"""The functions of `shoal.rpc`, and the private ones of torch's that libraries rely on."""

import contextlib
import functools
import numbers
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import torch

from shoal._errors import Error
from shoal._lifecycle import exits
from shoal._torch import rpc as torch_rpc
from shoal._torch import rpc_pickler
from shoal.rpc import _agent, _call_context, _custom_pickler, _joining
from shoal.rpc._agent import Agent, require_agent
from shoal.rpc._all_gather import all_gather
from shoal.rpc._future import Future, Slot
from shoal.rpc._rref import RRef
from shoal.rpc._wire import CALL
from shoal.rpc._workers import Worker, WorkerInfo
from shoal.rpc.backend_registry import BackendType
from shoal.rpc.constants import DEFAULT_SHUTDOWN_TIMEOUT, UNSET_RPC_TIMEOUT
from shoal.rpc.options import RpcBackendOptions, TensorPipeRpcBackendOptions

__all__ = [
    "RRef",
    "WorkerInfo",
    "get_rpc_timeout",
    "get_worker_info",
    "init_rpc",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]

P = ParamSpec("P")
R = TypeVar("R")
To = str | int | WorkerInfo | Worker
Args = Sequence[Any] | None
Kwargs = Mapping[str, Any] | None

_starting = threading.Lock()
_thread_local_var = threading.local()
_default_pickler = _internal_rpc_pickler = rpc_pickler.STOCK
_custom_pickler.default_pickler = lambda: _default_pickler


def init_rpc(
    name: str,
    backend: Any = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: Any = None,
) -> None:
    """Makes this process the worker `name`.

    With a `world_size` it waits for all the workers. Without one it joins those that are there.
    """
    if backend is not None and backend is not BackendType.TENSORPIPE and not torch_rpc.is_tensorpipe(backend):
        raise TypeError(f"Argument backend must be a member of BackendType, or None, not {backend!r}.")
    options = _own_options(rpc_backend_options, backend)
    WorkerInfo(name, rank)
    for argument, value in ("rank", rank), ("world_size", world_size or 0):
        if not isinstance(value, numbers.Integral):
            raise TypeError(f"{argument} must be an integer, not {value!r}.")
        if value < -1:
            raise ValueError(f"{argument} must not be negative, and is {value}.")
    if world_size and 0 < world_size <= rank:
        raise ValueError(f"rank must be less than world_size, and they are {rank} and {world_size}.")
    with _starting:
        if _agent.current:
            raise Error("RPC is already initialized in this process. Call shutdown before init_rpc.")
        _joining.start(name, int(rank), world_size and int(world_size), options)
    exits.at_exit(exits.Stage.CALLS, _stop_at_exit)


def shutdown(graceful: bool = True, timeout: float = DEFAULT_SHUTDOWN_TIMEOUT) -> None:
    """Stops RPC in this process, also when it raises.

    A graceful shutdown goes on serving until every worker that lives has called it and all calls have ended,
    or for `timeout` seconds if that is not 0. With no world size it waits only for this worker's calls.
    """
    agent = require_agent()
    limit = 0.0 if timeout == UNSET_RPC_TIMEOUT else agent.client.limit(timeout)
    ended = False
    try:
        if graceful and agent.is_static_group:
            _wait_all_workers(limit)
            agent.shutdown.wait_until_all_idle()
            ended = True
        elif graceful:
            agent.shutdown.leave(limit)
    finally:
        agent.stop("has shut down its RPC", job_ended=ended)


def rpc_sync(
    to: To, func: Callable[..., Any], args: Args = None, kwargs: Kwargs = None, timeout: float = UNSET_RPC_TIMEOUT
) -> Any:
    """Runs `func(*args, **kwargs)` on a worker, and returns the result. A `timeout` of 0 is no limit."""
    agent = _agent.current or require_agent()
    request = func, args if type(args) is tuple else _as_tuple(args), kwargs
    return agent.client.sync(agent.directory.find(to), CALL, _name(func), request, timeout)


def rpc_async(
    to: To, func: Callable[..., Any], args: Args = None, kwargs: Kwargs = None, timeout: float = UNSET_RPC_TIMEOUT
) -> Future[Any]:
    """As `rpc_sync`, but returns a future. The arguments have been sent or copied by then."""
    agent = _agent.current or require_agent()
    request = func, args if type(args) is tuple else _as_tuple(args), kwargs
    future = agent.client.start(agent.directory.find(to), CALL, _name(func), request, timeout)
    if _thread_local_var.__dict__:
        _thread_local_var.future_list.append(future)
    return future


def remote(
    to: To, func: Callable[..., Any], args: Args = None, kwargs: Kwargs = None, timeout: float = UNSET_RPC_TIMEOUT
) -> RRef[Any]:
    """As `rpc_async`, but the result stays on that worker, and this returns a reference to it."""
    agent = _agent.current or require_agent()
    request = func, args if type(args) is tuple else _as_tuple(args), kwargs
    return agent.client.remote(agent.directory.find(to), CALL, _name(func), request, timeout)


def get_worker_info(worker_name: str | int | None = None) -> WorkerInfo:
    """The worker with this name or rank, or by default this one."""
    return require_agent().get_worker_info(worker_name)


def get_rpc_timeout() -> float:
    """The seconds that a call may take unless it says otherwise; 0 is no limit."""
    return require_agent().client.timeout


def _set_rpc_timeout(timeout: float) -> None:
    require_agent().client.timeout = RpcBackendOptions(timeout).rpc_timeout


def _is_current_rpc_agent_set() -> bool:
    return _agent.current is not None


def _get_current_rpc_agent() -> Agent:
    return require_agent()


def _require_initialized(func: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(func)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        require_agent()
        return func(*args, **kwargs)

    return checked


@contextlib.contextmanager
def _use_rpc_pickler(pickler: Any) -> Iterator[None]:
    """Within the block, `pickler.serialize` pickles the requests of all threads. Replies are pickled as before."""
    global _default_pickler
    outer, _default_pickler = _default_pickler, pickler
    try:
        yield
    finally:
        _default_pickler = outer


def _all_gather(
    obj: object, worker_names: Iterable[str] | None = None, timeout: float = UNSET_RPC_TIMEOUT
) -> dict[str, Any]:
    """Each named worker's object, by name. All of them must call it; by default that is every worker."""
    return all_gather(obj, worker_names, timeout)


def _barrier(worker_names: Iterable[str]) -> None:
    _all_gather(None, worker_names)


def _wait_all_workers(timeout: float = DEFAULT_SHUTDOWN_TIMEOUT) -> None:
    """Waits until every worker that lives has called this, or `shutdown`."""
    require_agent().shutdown.barrier(max(timeout, 0))


@contextlib.contextmanager
def _wait_all() -> Iterator[None]:
    """Leaving the block waits for each `rpc_async` that this thread made in it."""
    outer = vars(_thread_local_var).copy()
    futures: list[Any] = []
    _thread_local_var.future_list = futures
    try:
        yield
    finally:
        del _thread_local_var.future_list
        vars(_thread_local_var).update(outer)
        torch.futures.wait_all(futures)


def _rref_context_get_debug_info() -> dict[str, str]:
    agent = require_agent()
    unconfirmed = sum(isinstance(call.result, Slot) for call in agent.client.pending.copy().values())
    info = {**agent.references.debug_info(), "num_pending_users": unconfirmed, "num_pending_futures": 0}
    return {key: str(value) for key, value in info.items()}


def _get_debug_info() -> dict[str, str]:
    info = _rref_context_get_debug_info() | require_agent().get_debug_info()
    for more in _call_context.debug_info:
        info |= more()
    return info


def _as_tuple(args: Any) -> tuple[Any, ...]:
    if args is None:
        return ()
    if isinstance(args, torch.Tensor) or not isinstance(args, Iterable):
        raise TypeError(f"args must be a tuple, not a {type(args).__name__}. For one argument, write (x,).")
    return tuple(args)


def _name(func: Any) -> str:
    """For errors and reports, which must not keep the function alive."""
    if not callable(func):
        raise TypeError(f"The function should be callable, and it is {func!r}.")
    name = getattr(func, "__name__", None)
    return name if type(name) is str else type(func).__name__


def _own_options(given: Any, backend: object) -> TensorPipeRpcBackendOptions:
    """A checked copy, from shoal's options or torch's."""
    if given is None:
        return TensorPipeRpcBackendOptions()
    if not isinstance(given, (RpcBackendOptions, torch_rpc.OPTIONS)):
        raise TypeError(f"Argument rpc_backend_options must be an instance of RpcBackendOptions: {given!r}")
    names = ["rpc_timeout", "init_method"]
    if isinstance(given, (TensorPipeRpcBackendOptions, torch_rpc.TENSORPIPE_OPTIONS)):
        names += "num_worker_threads", "device_maps", "devices"
    elif type(given) not in (RpcBackendOptions, torch_rpc.OPTIONS):
        problem = "" if backend else f"Could not infer backend for options {given!r}: "
        raise TypeError(
            f"{problem}`rpc_backend_options` must be a `TensorPipeRpcBackendOptions` or a plain "
            f"`RpcBackendOptions`, and a {type(given).__name__} is for a backend that shoal lacks."
        )
    return TensorPipeRpcBackendOptions(**{name: getattr(given, name) for name in names})


def _stop_at_exit() -> None:
    if _agent.current:
        error = exits.quote(exits.exception_in_flight())
        _agent.current.stop(f"raised {error}" if error else "exited without calling shutdown")
