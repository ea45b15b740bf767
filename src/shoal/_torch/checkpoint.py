"""What checkpoints need to know about the insides of DTensors and modules."""

import torch
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor.placement_types import _StridedShard

__all__ = ["ShardedTensor"]


def local_tensor(tensor: DTensor) -> torch.Tensor:
    """As `to_local`, without autograd's cost."""
    return tensor._local_tensor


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
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def without_compile_marks(key: str) -> str:
    return key.replace("_orig_mod.", "")


def loads_by_copy_alone(module: nn.Module) -> bool:
    """Whether `state_dict` returns the module's own tensors, and `load_state_dict` only copies into them."""
    kinds = set()
    for part in module.modules():
        if part._state_dict_hooks or part._load_state_dict_pre_hooks or part._load_state_dict_post_hooks:
            return False
        kinds.add(type(part))
    methods = ("state_dict", "_save_to_state_dict", "get_extra_state", "load_state_dict", "_load_from_state_dict")
    return all(getattr(kind, name).__module__.startswith("torch.nn.modules.") for kind in kinds for name in methods)


# The classes and functions, by module, that the pickle of DCP's metadata calls on. None has a side effect.
DCP_METADATA_NAMES = {
    "collections": {"OrderedDict"},
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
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
