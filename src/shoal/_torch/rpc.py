"""The private torch names that RPC needs."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

# The base of every future, with the methods that `torch.futures.Future` only forwards to.
NativeFuture: Any = torch._C.Future

# The attribute by which torch's `async_execution` marks a function. Sharing it lets either decorator serve.
ASYNC_MARK = "_wrapped_async_rpc_function"

# torch's own classes, which stay reachable here when its RPC modules have been replaced.
_native: Any = torch._C._distributed_rpc
OPTIONS: Any = _native.RpcBackendOptions
TENSORPIPE_OPTIONS: Any = getattr(_native, "_TensorPipeRpcBackendOptionsBase", ())
WORKER_INFO: Any = _native.WorkerInfo

# What libraries take straight from torch's C module, to ask about the agent or for `isinstance`.
_NATIVE_NAMES = (
    "_is_current_rpc_agent_set",
    "_get_current_rpc_agent",
    "_rref_context_get_debug_info",
    "_set_rpc_timeout",
    "get_rpc_timeout",
    "PyRRef",
    "RpcAgent",
    "TensorPipeAgent",
    "WorkerInfo",
)
# The parts of torch that hold on to its RPC module or to `RRef`. DDP looks inside an RRef that a module returns.
_USERS = (
    "torch.nn.parallel.distributed",
    "torch.distributed._shard.sharded_tensor.api",
    "torch.distributed._shard.sharded_tensor.utils",
)


def is_tensorpipe(backend: object) -> bool:
    """Whether this is torch's `BackendType.TENSORPIPE`. torch remakes that class for each new backend."""
    return type(backend).__name__ == "BackendType" and getattr(backend, "name", None) == "TENSORPIPE"


def open_ended_store(init_method: str, rank: int) -> tuple[dist.Store, int]:
    """The store and rank of a job with no world size. Only a private function lets the size be left out."""
    helper = sys.modules["torch.distributed.rendezvous"]._rendezvous_helper
    store, rank, _ = next(helper(init_method, rank, None))
    return store, rank


def fail_natively(future: Any, make_error: Callable[[], BaseException]) -> None:
    """Completes the C++ side of a future so that reading it raises."""

    def unwrap(_: object) -> None:
        raise make_error()

    NativeFuture._set_unwrap_func(future, unwrap)
    NativeFuture.set_result(future, None)


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a sparse tensor, coalesced or not."""
    return tensor._indices(), tensor._values()


def is_thin_subclass(cls: Any) -> bool:
    """Whether a subclass of Tensor keeps its elements as a Tensor does, and leaves pickling to it."""
    return cls.__reduce_ex__ is torch.Tensor.__reduce_ex__ and cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def reduce_subclass(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Pickles such a tensor as a plain one, its class and its attributes."""
    plain = tensor.as_subclass(torch.Tensor)
    state = torch._utils._get_obj_state(tensor)
    return torch._tensor._rebuild_from_type_v2, (torch.as_tensor, type(tensor), (plain,), state)


def redirect(theirs: Any, ours: Any) -> None:
    """Leads torch's C module, and the parts of torch that were loaded with its own RPC, to shoal's."""
    for name in _NATIVE_NAMES:
        setattr(_native, name, getattr(ours, name))
    for name in _USERS:
        if module := sys.modules.get(name):
            for attribute, value in list(vars(module).items()):
                if value is theirs or value is theirs.RRef:
                    setattr(module, attribute, ours if value is theirs else ours.RRef)
