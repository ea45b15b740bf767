"""Remote calls and remote references, with the API of `torch.distributed.rpc`."""

from shoal.rpc import api, backend_registry, constants, functions, internal, options  # noqa: F401
from shoal.rpc._tensorpipe_agent import TensorPipeAgent
from shoal.rpc.api import (
    RRef,
    WorkerInfo,
    _get_current_rpc_agent,  # noqa: F401
    _get_debug_info,  # noqa: F401
    _is_current_rpc_agent_set,  # noqa: F401
    _rref_context_get_debug_info,  # noqa: F401
    _set_rpc_timeout,  # noqa: F401
    get_rpc_timeout,
    get_worker_info,
    init_rpc,
    remote,
    rpc_async,
    rpc_sync,
    shutdown,
)
from shoal.rpc.backend_registry import BackendType
from shoal.rpc.options import RpcBackendOptions, TensorPipeRpcBackendOptions

__all__ = [
    "BackendType",
    "RRef",
    "RpcBackendOptions",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "api",
    "backend_registry",
    "constants",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "init_rpc",
    "is_available",
    "options",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]

# Names that code written for torch uses in `isinstance`.
PyRRef = RRef
RpcAgent = TensorPipeAgent


def is_available() -> bool:
    return True
