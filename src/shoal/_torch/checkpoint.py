"""What checkpoints need to know about the insides of tensors and modules."""

import dataclasses
import os
import re
import sys
import types
from typing import Any

import torch
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor.placement_types import _StridedShard

__all__ = ["ShardedTensor"]

EXTRA_STATE = "_extra_state"  # ends the key of what `get_extra_state` returns
PARAMETER_MARK = "_is_param"  # the attribute that makes an instance of a tensor subclass count as a Parameter
WRAPPER_REBUILDER = b"_rebuild_wrapper_subclass"  # the function that the pickle of a wrapper subclass calls
# What torch added to the state of its schedulers over time. One that an older checkpoint lacks keeps its value.
LATER_SCHEDULER_ATTRIBUTES = ("_is_initial", "_get_lr_called_within_step", "_anneal_func_type", "default_min_lr")

_COMPILE_MARK = re.compile(r"(?<![^.])_orig_mod\.")
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_FSDP2_FOLDER = os.path.join(_TORCH_FOLDER, "distributed", "fsdp", "_fully_shard", "")
_SAVING_METHODS = ("state_dict", "_save_to_state_dict")
_PLAIN_MODULE_FILES = {nn.modules.module.__file__, nn.modules.batchnorm.__file__, nn.modules.instancenorm.__file__}


def local_tensor(tensor: DTensor) -> torch.Tensor:
    """As `to_local`, without autograd's cost."""
    return tensor._local_tensor


def with_local_tensor(tensor: DTensor, local: torch.Tensor) -> DTensor:
    """A DTensor laid out as `tensor`. Unlike `from_local`, this runs no operator, which a subclass may lack."""
    return DTensor(local, dataclasses.replace(tensor._spec), requires_grad=False)


def waited(tensor: torch.Tensor) -> torch.Tensor:
    """The result of a functional collective, or else the tensor itself."""
    return tensor.trigger_wait() if type(tensor) is AsyncCollectiveTensor else tensor


def is_wrapper(tensor: Any) -> bool:
    """Whether this is of a subclass that keeps its data in other tensors, and has no memory of its own."""
    kind = type(tensor)
    if kind is torch.Tensor or not isinstance(tensor, torch.Tensor):
        return False
    if kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return False
    with torch._C.DisableTorchFunctionSubclass():
        return hasattr(kind, "__tensor_flatten__") or tensor.data_ptr() == 0


def as_subclass(tensor: torch.Tensor, kind: Any, requires_grad: bool) -> torch.Tensor:
    """The same memory as an instance of a subclass. It is a leaf for autograd, where `Tensor.as_subclass` is a view."""
    return torch.Tensor._make_subclass(kind, tensor, requires_grad)


def bare_wrapper(kind: Any, shape: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
    """An instance of a wrapper subclass with no attributes, made without calling the class."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, strides=stride, dtype=dtype, device=torch.device("cpu"))


def quantized_parts(tensor: torch.Tensor) -> list[Any]:
    """The arguments for `quantized_tensor`."""
    scheme: list[Any]
    if tensor.qscheme() is torch.per_tensor_affine:
        scheme = [tensor.q_scale(), tensor.q_zero_point(), None]
    else:
        scheme = [tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points(), tensor.q_per_channel_axis()]
    return [tensor.dtype, list(tensor.shape), tensor.cpu().contiguous().int_repr().flatten(), *scheme]


def quantized_tensor(
    dtype: torch.dtype, shape: list[int], integers: torch.Tensor, scale: Any, zero_point: Any, axis: int | None
) -> torch.Tensor:
    if axis is None:
        tensor = torch._empty_affine_quantized(shape, scale=scale, zero_point=zero_point, dtype=dtype)
    elif not (0 <= axis < len(shape) and scale.shape == zero_point.shape == (shape[axis],)):  # torch does not check
        raise ValueError("the scales do not fit the shape")
    else:
        tensor = torch._empty_per_channel_affine_quantized(
            shape, scales=scale, zero_points=zero_point, axis=axis, dtype=dtype
        )
    memory = torch.empty(0, dtype=integers.dtype).set_(tensor.untyped_storage())
    memory.zero_()[: len(integers)] = integers
    return tensor


def unpickles(dtype: torch.dtype) -> bool:
    """Whether `pickle` can load a tensor of this dtype. It dumps the newer ones, such as float8, but then fails."""
    return dtype in torch.storage._dtype_to_storage_type_map()


def storage_id(tensor: torch.Tensor) -> tuple[int, int]:
    """Identifies where a tensor starts in its storage, even if that has no memory."""
    return tensor.untyped_storage()._cdata, int(tensor.storage_offset())


def is_strided(placement: Placement) -> bool:
    """Whether this is the interleaved sharding that FSDP2 puts on top of tensor parallelism."""
    return isinstance(placement, _StridedShard)


def strided_share(placement: Placement, indices: torch.Tensor, parts: int, part: int) -> torch.Tensor:
    """Those of the `indices` along its dimension that a strided placement gives to one part."""
    assert isinstance(placement, _StridedShard)
    along_dimension = indices.reshape([1] * placement.dim + [len(indices)])
    return placement._split_tensor(along_dimension, parts, with_padding=False)[0][part].flatten()


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside a `torch.compile` wrapper, or else the module itself."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")  # slow to import, and nothing is compiled without it
    return module._orig_mod if dynamo and isinstance(module, dynamo.OptimizedModule) else module


def without_compile_marks(name: Any) -> Any:
    """A key of a module's `state_dict`, which an override need not keep as text."""
    return _COMPILE_MARK.sub("", name) if isinstance(name, str) and "_orig_mod." in name else name


def saves_own_tensors(module: nn.Module) -> bool:
    """Whether `state_dict` returns each parameter and buffer detached, with no other change."""
    return all(not part._state_dict_hooks and _are_plain(part, _SAVING_METHODS) for part in module.modules())


def loads_by_copy_alone(module: nn.Module) -> bool:
    """Whether `state_dict` holds the parameters and buffers, and `load_state_dict` does nothing but copy into them.

    FSDP2's hooks do not count. One reshards, as `state_dict` has just done. The other adopts a parameter that was
    replaced, and a load in place replaces none.
    """
    methods = (*_SAVING_METHODS, "get_extra_state", "load_state_dict", "_load_from_state_dict")
    for part in module.modules():
        hooks = (*part._load_state_dict_pre_hooks.values(), *part._load_state_dict_post_hooks.values())
        by_fsdp2 = all(_source_file(getattr(hook, "hook", hook)).startswith(_FSDP2_FOLDER) for hook in hooks)
        if part._state_dict_hooks or not (by_fsdp2 and _are_plain(part, methods)):
            return False
    return True


def has_custom_loader(module: nn.Module, root: bool) -> bool:
    """Whether `load_state_dict` runs code for this module that may accept other keys or shapes than it has.

    The hooks that torch itself registers, as FSDP does, never do. Only the root's own `load_state_dict` is called.
    """
    hooks = [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]
    methods = ("_load_from_state_dict", "load_state_dict")[: 1 + root]
    by_torch = all(_source_file(hook).startswith(_TORCH_FOLDER) for hook in hooks)
    return not (by_torch and _are_plain(module, methods))


def fixed_tensors(module: nn.Module) -> list[Any]:
    """A module's own parameters, and its persistent buffers unless it may resize them as it loads."""
    if "_parameters" not in vars(module):  # it is still being built
        return []
    names = () if has_custom_loader(module, root=False) else module._buffers.keys() - module._non_persistent_buffers_set
    return [*module._parameters.values(), *(module._buffers[name] for name in names)]


def _are_plain(module: nn.Module, names: tuple[str, ...]) -> bool:
    """Whether these methods run torch's own code, with no override, patch or decorator on the class or the instance."""
    for name in names:
        method = getattr(module, name)
        if getattr(method, "__self__", None) is not module or _source_file(method) not in _PLAIN_MODULE_FILES:
            return False
    return True


def _source_file(function: Any) -> str:
    """`functools.wraps` copies a function's name and module, and a proxy its `__code__` too, but not its type."""
    function = function.__func__ if type(function) is types.MethodType else function
    return function.__code__.co_filename if type(function) is types.FunctionType else ""


# The classes and functions, by module, that the pickle of DCP's metadata calls on. None has a side effect.
DCP_METADATA_NAMES = {
    "collections": {"OrderedDict"},
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed._shard.sharded_tensor.metadata": {"MEM_FORMAT_ENCODING", "TensorProperties"},  # before 2.3
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}
