"""Which part of a tensor this rank holds, and the bytes of it."""

import ctypes
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from shoal._torch import checkpoint as internals
from shoal.checkpoint._boxes import Box, Shape, slices, whole
from shoal.checkpoint._manifest import DTYPES

_DTYPES = {name: getattr(torch, name) for name in DTYPES if hasattr(torch, name)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_ORDINARY = (torch.Tensor, torch.nn.Parameter)

Part = tuple[Box, torch.Tensor]
_Run = tuple[int, int, int]  # along one dimension: the start in the whole, the start in the local tensor, a length


class Held(NamedTuple):
    """A tensor as one rank has it. No part is empty."""

    dtype: str
    shape: Shape
    parts: list[Part]
    distributed: bool = False
    replicated: bool = True  # whether another rank may hold the same parts
    numpy: bool = False
    stale: bool = False  # a buffer that DDP is about to overwrite: any other copy counts before this one


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_of(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this torch has no dtype {name!r}")
    return dtype


def is_storable(value: Any) -> bool:
    """Whether this is a dense tensor or array of numbers, which is stored in pieces."""
    if isinstance(value, torch.Tensor):
        dense = isinstance(value, internals.ShardedTensor) or (value.layout is torch.strided and not value.is_nested)
        return dense and value.dtype in _NAMES
    if type(value) is np.ndarray:
        return value.dtype.name in _DTYPES and value.dtype.kind != "V" and value.dtype.isnative
    return False


def is_dense_in_memory(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory holds exactly the bytes that are stored for it."""
    return (
        type(tensor) in _ORDINARY
        and tensor.is_cpu
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    )


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The elements in row-major order: the tensor's own memory if it is dense there, and otherwise a copy."""
    if not is_dense_in_memory(tensor):
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    memory: Any = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor
    return memoryview(memory).cast("B")


def shareable(array: np.ndarray) -> np.ndarray:
    """The array if a tensor can share its memory, and otherwise a copy."""
    steps_fit = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    return array if array.flags.writeable and steps_fit else array.copy()


def identity(tensor: Any) -> object:
    """Equal for tied tensors: those that are the same view of the same memory."""
    if type(tensor) is DTensor:
        return identity(internals.local_tensor(tensor)), tensor.shape, tensor.placements
    if type(tensor) not in _ORDINARY or tensor.is_conj() or tensor.is_neg():
        return id(tensor)
    address = tensor.data_ptr() or internals.storage_id(tensor)  # empty and meta tensors have no address
    return address, tensor.get_device(), tensor.dtype, tensor.shape, tensor.stride()


class Locator:
    """Finds the parts that this rank holds. Use one for a single pass over a state: it remembers layouts."""

    def __init__(self) -> None:
        self._layouts: dict[object, tuple[Shape, list[tuple[Box, Box]], bool]] = {}

    def held(self, key: str, value: torch.Tensor | np.ndarray) -> Held:
        if isinstance(value, np.ndarray):
            return self.held(key, torch.from_numpy(shareable(value)))._replace(numpy=True)
        dtype, shape = _NAMES[value.dtype], tuple(value.shape)
        if isinstance(value, DTensor):
            held = Held(dtype, shape, *self._dtensor_parts(key, value, shape))
        elif isinstance(value, internals.ShardedTensor):
            shards = [shard for shard in value.local_shards() if shard.tensor.numel()]
            parts = [((tuple(s.metadata.shard_offsets), tuple(s.tensor.shape)), s.tensor) for s in shards]
            held = Held(dtype, shape, parts, distributed=True)
        else:
            held = Held(dtype, shape, [] if 0 in shape else [(whole(shape), value)])
        for _, part in held.parts:
            if part.is_meta:
                raise ValueError(f"key {key!r} is on the meta device. Give it memory first, as `to_empty` does.")
            if type(part) in _ORDINARY and not part.untyped_storage().nbytes():
                raise ValueError(f"the memory of key {key!r} has been freed. Pass the module, not its parameters.")
        return held

    def _dtensor_parts(self, key: str, tensor: DTensor, shape: Shape) -> tuple[list[Part], bool, bool]:
        kind = id(tensor.device_mesh), tensor.placements, shape
        if (layout := self._layouts.get(kind)) is None:
            layout = self._layouts[kind] = _layout(key, tensor, shape)
        local_shape, boxes, replicated = layout
        local = internals.local_tensor(tensor)
        if boxes and local.shape != local_shape:
            raise ValueError(
                f"key {key!r} has the local shape {list(local.shape)}, but {tensor.placements} "
                f"implies {list(local_shape)}. Give `DTensor.from_local` the whole's `shape` and `stride`."
            )
        if len(boxes) == 1:
            return [(boxes[0][0], local)], True, replicated
        frame = whole(local_shape)
        return [(box, local.detach()[slices(inside, frame)]) for box, inside in boxes], True, replicated


def _layout(key: str, tensor: DTensor, shape: Shape) -> tuple[Shape, list[tuple[Box, Box]], bool]:
    """The local shape; each box, with its place in the local tensor; and whether others hold them too."""
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return (), [], False
    indices: list[range | torch.Tensor] = [range(size) for size in shape]
    replicated = mesh.size() < torch.distributed.get_world_size()
    for placement, parts, part in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        dim = getattr(placement, "dim", 0)
        if internals.is_strided(placement):
            indices[dim] = internals.strided_share(placement, _listed(indices[dim]), parts, part)
        elif placement.is_shard():
            size = -(-len(indices[dim]) // parts)
            indices[dim] = indices[dim][part * size : (part + 1) * size]
        elif placement.is_replicate():
            replicated = True
        else:
            raise ValueError(f"key {key!r} is placed as {placement!r}. Redistribute it to Shard or Replicate.")
    boxes = []
    for runs in itertools.product(*map(_runs, indices)):
        start, local_start, sizes = (tuple(run[field] for run in runs) for field in range(3))
        boxes.append(((start, sizes), (local_start, sizes)))
    return tuple(map(len, indices)), boxes, replicated


def _listed(indices: range | torch.Tensor) -> torch.Tensor:
    return torch.tensor(indices, dtype=torch.int64, device="cpu") if isinstance(indices, range) else indices


def _runs(indices: range | torch.Tensor) -> list[_Run]:
    """The stretches of consecutive indices."""
    if len(indices) == 0:
        return []
    jumps = [] if isinstance(indices, range) else ((indices.diff() != 1).nonzero().flatten() + 1).tolist()
    return [(int(indices[at]), at, end - at) for at, end in itertools.pairwise([0, *jumps, len(indices)])]
