"""The one backend, under the name that programs written for torch ask for."""

import enum
from typing import Any

from shoal.rpc import constants
from shoal.rpc.options import TensorPipeRpcBackendOptions

__all__ = ["BackendType", "backend_registered", "construct_rpc_backend_options"]


class BackendType(enum.Enum):
    """Every call runs on shoal's links, whatever the name says."""

    TENSORPIPE = "TENSORPIPE"


def backend_registered(backend_name: str) -> bool:
    return backend_name in BackendType.__members__


def construct_rpc_backend_options(
    backend: BackendType,
    rpc_timeout: float = constants.DEFAULT_RPC_TIMEOUT_SEC,
    init_method: str = constants.DEFAULT_INIT_METHOD,
    **kwargs: Any,
) -> TensorPipeRpcBackendOptions:
    return TensorPipeRpcBackendOptions(rpc_timeout=rpc_timeout, init_method=init_method, **kwargs)
