"""The operators under `torch.ops.c10d`, which are what dispatch modes, tracers and a group's hooks see of a call.

Their kernels ask the group for a C++ backend. Where torch cannot reach shoal that way, a kernel of ours does it, which
runs ahead of torch's under the key `BackendSelect`. A kernel that replaced torch's could call that only with the GIL
held, and gloo's threads wait for the GIL while they hold the lock of their queue.
"""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._dispatch.python import no_python_dispatcher
from torch.autograd import profiler
from torch.utils import _python_dispatch

from shoal._torch.backend import backend_of, own_work
from shoal._torch.registration import HAS_PYTHON_BACKENDS
from shoal._torch.watch import hide_from_dynamo

# It is given the group, whether the tensors are on the CPU, a function that makes the call and returns its boxed work,
# and whether that blocks and has no work.
Interceptor = Callable[[dist.ProcessGroup, bool, Callable[[], Any], bool], Any]

METHODS: dict[str, str] = {}  # the backend's method for each operator; `shoal._backend` fills it

_Key = torch.DispatchKey
_LATER_KEYS = torch._C._dispatch_keyset_full_after(_Key.BackendSelect)  # the Python dispatcher passes the earlier too
_CPU, _CUDA = torch.device("cpu"), torch.device("cuda")
_DEVICES = {_Key.CPU: _CPU, _Key.SparseCPU: _CPU, _Key.CUDA: _CUDA, _Key.SparseCUDA: _CUDA}
_MILLISECOND = timedelta(milliseconds=1)
_UNUSED: dict[str, Any] = {"sparse_indices": None, "device_ids": [], "wait_all_ranks": True}
_OPTIONS = {
    "reduce_op": "reduceOp",
    "root_rank": "rootRank",
    "root_tensor": "rootTensor",
    "async_op": "asyncOp",
    "timeout": "timeout",
}

_interceptor: Interceptor | None = None
_called_with: ContextVar[Any] = ContextVar("called_with", default=None)  # the ReduceOp of the `call` under way
active_modes = torch._C._len_torch_dispatch_stack
# While these variables are false and `active_modes()` is 0, no profiler and no dispatch mode sees this thread's calls.
OBSERVERS = [(vars(profiler), "_is_profiler_enabled"), (vars(_python_dispatch), "_is_in_torch_dispatch_mode")]


def is_traced() -> bool:
    """Whether a dispatch mode sees this thread's operators. A pre-dispatch mode is not on the stack of modes."""
    return active_modes() > 0 or (
        _python_dispatch._is_in_torch_dispatch_mode
        and torch._C._dispatch_tls_is_dispatch_key_included(_Key.PreDispatch)
    )


def call(name: str, group: dist.ProcessGroup, args: Sequence[Any]) -> Any:
    """Makes a call through its operator. `args` are its data, and then its options or its tag."""
    if not hasattr(torch.ops.c10d, name):
        raise RuntimeError(f"tracing {METHODS[name]} needs torch 2.14 or later.")
    operator, opts, data = getattr(torch.ops.c10d, name).default, args[-1], iter(args)
    if type(opts) is int and not -(1 << 31) <= opts < 1 << 31:
        raise ValueError(f"the tag {opts} needs more than 32 bits, which torch's dispatcher does not pass on.")
    values: list[Any] = []
    for argument in operator._schema.arguments:
        if argument.name == "process_group":
            values.append(group.boxed())
        elif argument.name in _OPTIONS:
            values.append(_boxed_option(argument.name, getattr(opts, _OPTIONS[argument.name])))
        elif argument.name in _UNUSED:
            values.append(_UNUSED[argument.name])
        elif argument.name == "tensor":  # a barrier's, which only chooses the device
            values.append(torch.empty(1, dtype=torch.uint8, device="cpu"))
        else:
            values.append(_wrapped(next(data), str(argument.type)))
    token = _called_with.set(getattr(opts, "reduceOp", None))
    try:
        result = own_work(operator, *values)
    finally:
        _called_with.reset(token)
    work = result[-1] if isinstance(result, tuple) else result
    return dist.Work.unbox(work) if isinstance(work, torch.ScriptObject) else work


def _boxed_option(name: str, value: Any) -> Any:
    if name == "reduce_op":
        return _boxed_operator(value)
    if name == "timeout":
        return -1 if value is None else -(-value // _MILLISECOND)
    return value


class _Probe(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise _Probed(args[2])


class _Probed(Exception):
    pass


def _boxed_operator(op: Any) -> Any:
    """Only C++ can box a `ReduceOp`. So an empty group starts a call, which is stopped at the dispatcher."""
    with _python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction(), no_python_dispatcher():
        probe = torch.Tensor._make_subclass(_Probe, torch.empty(0, device="cpu"))
        try:
            dist.ProcessGroup(0, 1).allreduce([probe], op)  # type: ignore[call-arg]
        except _Probed as probed:
            return probed.args[0]


def _unboxed_operator(boxed: Any) -> Any:
    """Python can read a boxed operator's kind, and not its factor."""
    kind = dist.ReduceOp.RedOpType(boxed.op())
    if kind.name != "PREMUL_SUM":
        return kind
    if (op := _called_with.get()) is None:
        raise RuntimeError("PREMUL_SUM in a traced graph needs torch 2.14 or later. Multiply first, and use SUM.")
    return op


def _wrapped(value: Any, kind: str) -> Any:
    """In as many lists as the schema has, which torch's short forms leave out."""
    if kind == "List[Tensor]" and isinstance(value, torch.Tensor):
        return [value]
    if kind == "List[List[Tensor]]" and len(value) and isinstance(value[0], torch.Tensor):
        return [value]
    return [] if value is None else value


@functools.cache
def add_kernels() -> None:
    """From now on the operators reach shoal's backends."""
    for name in filter(_is_ours_to_route, METHODS):
        _add_kernel(name)


def intercept(interceptor: Interceptor) -> None:
    """From now on it gets every call on one of torch's own groups, from C++ too."""
    global _interceptor
    _interceptor = interceptor
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::"):
            _add_kernel(name.removeprefix("c10d::"))


def _is_ours_to_route(name: str) -> bool:
    """torch 2.14 reaches a backend in Python, for all operators but one."""
    is_known = name in METHODS and hasattr(torch.ops.c10d, name)
    return is_known and (name == "gather_into_tensor_" or not HAS_PYTHON_BACKENDS)


@functools.cache
def _add_kernel(name: str) -> torch.library.Library:
    """It lasts as long as the result, which the cache keeps."""
    library, operator = torch.library.Library("c10d", "IMPL"), getattr(torch.ops.c10d, name).default
    names = [argument.name for argument in operator._schema.arguments]
    if "process_group" in names:
        kernel = functools.partial(_kernel, name, operator, names.index("process_group"))
        library.impl(operator, kernel, "BackendSelect", with_keyset=True)
    hide_from_dynamo(_kernel)
    return library


def _kernel(name: str, operator: Any, position: int, keys: Any, *args: Any) -> Any:
    keys, group, result = keys & _LATER_KEYS, args[position], None
    if keys.has(_Key.Meta):  # while a graph is traced
        return operator.redispatch(keys, *args)
    group = group if isinstance(group, dist.ProcessGroup) else dist.ProcessGroup.unbox(group)
    device = _DEVICES.get(keys.remove(_Key.PythonDispatcher).highestPriorityTypeId())
    backend = backend_of(group, device) if device and _is_ours_to_route(name) else None

    def call() -> Any:
        nonlocal result
        result = operator.redispatch(keys, *args) if backend is None else _run(name, operator._schema, backend, args)
        return result[-1] if isinstance(result, tuple) else result

    work = _interceptor(group, device is _CPU, call, not operator._schema.returns) if _interceptor else call()
    return (*result[:-1], work) if isinstance(result, tuple) else work


def _run(name: str, schema: Any, backend: Any, args: Sequence[Any]) -> Any:
    values = {argument.name: argument.default_value for argument in schema.arguments}
    values.update(zip(list(values), args, strict=False))
    data = [value for key, value in values.items() if key not in {*_OPTIONS, *_UNUSED, "process_group", "tensor"}]
    if options := {field: _unboxed_option(key, values[key]) for key, field in _OPTIONS.items() if key in values}:
        data.append(SimpleNamespace(**options))
    work = getattr(backend, METHODS[name])(*data)
    if not schema.returns:
        return None
    return work.boxed() if len(schema.returns) == 1 else (args[0], work.boxed())


def _unboxed_option(name: str, value: Any) -> Any:
    if name == "reduce_op":
        return _unboxed_operator(value) if isinstance(value, torch.ScriptObject) else value
    return value * _MILLISECOND if name == "timeout" else value
