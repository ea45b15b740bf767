"""The operators under `torch.ops.c10d`, which are what dispatch modes, tracers and a group's hooks see of a call.

Their kernels ask the group for a C++ backend. Where torch cannot reach shoal that way, `add_kernels` does it.
"""

import functools
import warnings
from collections.abc import Sequence
from contextvars import ContextVar
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._dispatch.python import no_python_dispatcher
from torch.autograd import profiler
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_leaves

from shoal._torch.backend import backend_of, own_work
from shoal._torch.registration import HAS_PYTHON_BACKENDS

METHODS: dict[str, str] = {}  # the backend's method for each operator; `shoal._backend` fills it

_MILLISECOND = timedelta(milliseconds=1)
_UNUSED: dict[str, Any] = {"sparse_indices": None, "device_ids": [], "wait_all_ranks": True}
_OPTIONS = {
    "reduce_op": "reduceOp",
    "root_rank": "rootRank",
    "root_tensor": "rootTensor",
    "async_op": "asyncOp",
    "timeout": "timeout",
}

_called_with: ContextVar[Any] = ContextVar("called_with", default=None)  # the ReduceOp of the `call` under way
active_modes = torch._C._len_torch_dispatch_stack
# While these variables are false and `active_modes()` is 0, no profiler and no dispatch mode sees this thread's calls.
OBSERVERS = [(vars(profiler), "_is_profiler_enabled"), (vars(_python_dispatch), "_is_in_torch_dispatch_mode")]


def is_traced() -> bool:
    """Whether a dispatch mode sees this thread's operators. A pre-dispatch mode is not on the stack of modes."""
    return active_modes() > 0 or (
        _python_dispatch._is_in_torch_dispatch_mode
        and torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PreDispatch)
    )


def call(name: str, group: dist.ProcessGroup, args: Sequence[Any]) -> Any:
    """Makes a call through its operator. `args` are its data, and then its options or its tag."""
    if not hasattr(torch.ops.c10d, name):
        raise RuntimeError(f"tracing {METHODS[name]} needs torch 2.14 or later.")
    operator, opts, data = getattr(torch.ops.c10d, name).default, args[-1], iter(args)
    if type(opts) is int and not -(1 << 31) <= opts < 1 << 31:
        raise ValueError(f"the tag {opts} needs more than 32 bits, which torch's dispatcher does not pass on.")
    if any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in tree_leaves(args[:-1])):
        add_kernels("CUDA")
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
def add_kernels(key: str) -> torch.library.Library:
    """For a dispatch key. They last as long as the result, which the cache keeps. Other groups get torch's kernels."""
    library = torch.library.Library("c10d", "IMPL")
    for name in ["gather_into_tensor_"] if HAS_PYTHON_BACKENDS else METHODS:  # 2.14 leaves that one out of Python
        for own_key in (key, f"Sparse{key}") if hasattr(torch.ops.c10d, name) else ():
            if torch._C._dispatch_has_kernel_for_dispatch_key(f"c10d::{name}", own_key):
                kernel = functools.partial(_run, name, torch.library.get_kernel(f"c10d::{name}", own_key), key.lower())
                with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
                    library.impl(name, kernel, own_key, with_keyset=True)
    return library


def _run(name: str, torchs: Any, device: str, keys: Any, *args: Any) -> Any:
    schema = getattr(torch.ops.c10d, name).default._schema
    values = {argument.name: argument.default_value for argument in schema.arguments}
    values.update(zip(list(values), args, strict=False))
    group = values.pop("process_group")
    group = group if isinstance(group, dist.ProcessGroup) else dist.ProcessGroup.unbox(group)
    if (backend := backend_of(group, torch.device(device))) is None:
        return torchs.call_boxed(keys, *args)
    data = [value for key, value in values.items() if key not in {*_OPTIONS, *_UNUSED, "tensor"}]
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
