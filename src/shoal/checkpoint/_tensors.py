"""Which part of a tensor this rank holds, and the bytes of it."""

import contextlib
import ctypes
import itertools
import operator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shoal._torch import checkpoint as internals
from shoal.checkpoint import _classes
from shoal.checkpoint._boxes import Box, Shape, slices, whole
from shoal.checkpoint._manifest import DTYPES

_DTYPES = {name: getattr(torch, name) for name in DTYPES if hasattr(torch, name)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_PROTOCOL = ("__create_write_items__", "__create_chunk_list__", "__get_tensor_shard__")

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
    mesh: tuple[int, ...] | None = None  # the global ranks of a DTensor's mesh, unless they are all ranks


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
        if torch.nn.parameter.is_lazy(value):
            return False
        dense = isinstance(value, internals.ShardedTensor) or (value.layout is torch.strided and not value.is_nested)
        return dense and value.dtype in _NAMES
    if type(value) is np.ndarray:
        return value.dtype.name in _DTYPES and value.dtype.kind != "V" and value.dtype.isnative
    return False


def is_distributed(value: Any) -> bool:
    """Whether other ranks may hold other parts of this tensor."""
    return isinstance(value, DTensor | internals.ShardedTensor) or _has_own_layout(value)


def _has_own_layout(value: Any) -> bool:
    """Whether a tensor lists its own parts, by DCP's protocol. A DTensor leaves that to its local tensor."""
    if isinstance(value, DTensor) and all(getattr(type(value), name) is getattr(DTensor, name) for name in _PROTOCOL):
        value = internals.local_tensor(value)
    return hasattr(value, "__create_write_items__") or hasattr(value, "__create_chunk_list__")


def local_of(value: Any) -> Any:
    return internals.local_tensor(value) if isinstance(value, DTensor) else value


def flatten_wrapper(wrapper: Any) -> tuple[dict[str, torch.Tensor], Any, bool]:
    """A wrapper subclass's inner tensors, its context, and whether those come from `__tensor_flatten__`.

    Otherwise they are its attributes, which is how `torch.save` takes it apart.
    """
    if hasattr(wrapper, "__tensor_flatten__") and hasattr(wrapper, "__tensor_unflatten__"):
        with contextlib.suppress(NotImplementedError):
            names, context = wrapper.__tensor_flatten__()
            inner = {name: getattr(wrapper, name) for name in names}
            if all(isinstance(tensor, torch.Tensor) and is_storable(tensor) for tensor in inner.values()):
                return inner, context, True
    attributes = _classes.attributes_of(wrapper)
    inner = {
        name: value for name, value in attributes.items() if isinstance(value, torch.Tensor) and is_storable(value)
    }
    return inner, {k: v for k, v in attributes.items() if k not in (*inner, internals.PARAMETER_MARK)}, False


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
    if type(tensor) not in _ORDINARY:
        if isinstance(tensor, DTensor):
            return identity(internals.local_tensor(tensor)), tensor.shape, tensor.placements
        if not isinstance(tensor, torch.Tensor) or is_distributed(tensor):
            return id(tensor)
        if internals.is_wrapper(tensor):
            inner = next(iter(flatten_wrapper(tensor)[0].values()), None)
            return id(tensor) if inner is None else (type(tensor), tensor.shape, identity(inner))
    if tensor.is_conj() or tensor.is_neg():
        return id(tensor)
    address = tensor.data_ptr() or internals.storage_id(tensor)  # empty and meta tensors have no address
    return address, tensor.get_device(), tensor.dtype, tensor.shape, tensor.stride()


class _Layout(NamedTuple):
    """How a DTensor's placements cut it."""

    local_shape: Shape
    boxes: list[tuple[Box, Box]]  # each with its place in the local tensor
    replicated: bool
    mesh: tuple[int, ...] | None


class Locator:
    """Finds the parts that this rank holds. Use one for a single pass over a state: it remembers layouts."""

    def __init__(self) -> None:
        self._layouts: dict[object, _Layout] = {}

    def shape(self, key: str, value: torch.Tensor | np.ndarray) -> Shape:
        """That of the whole tensor."""
        if not isinstance(value, DTensor) and hasattr(value, "__create_write_items__"):
            return self.held(key, value, loading=True).shape
        return tuple(value.shape)

    def held(self, key: str, value: torch.Tensor | np.ndarray, loading: bool = False) -> Held:
        if isinstance(value, np.ndarray):
            return self.held(key, torch.from_numpy(shareable(value)))._replace(numpy=True)
        dtype, shape = _NAMES[value.dtype], tuple(value.shape)
        if _has_own_layout(value) and hasattr(local_of(value) if type(value) is DTensor else value, _PROTOCOL[loading]):
            held = _by_protocol(key, value, loading)
        elif isinstance(value, DTensor):
            held = self._dtensor(key, value, dtype, shape)
        elif isinstance(value, internals.ShardedTensor):
            held = Held(dtype, shape, self._shards(key, value, loading), distributed=True)
        else:
            held = Held(dtype, shape, [] if 0 in shape else [(whole(shape), internals.waited(value))])
        for _, part in held.parts:
            if part.is_meta:
                raise ValueError(f"key {key!r} is on the meta device. Give it memory first, as `to_empty` does.")
            if type(part) in _ORDINARY and not part.untyped_storage().nbytes():
                raise ValueError(f"the memory of key {key!r} has been freed. Pass the module, not its parameters.")
        return held

    def _shards(self, key: str, tensor: Any, loading: bool) -> list[Part]:
        """Under FSDP with tensor parallelism, a shard is itself a sharded tensor."""
        return [
            ((tuple(map(operator.add, shard.metadata.shard_offsets, start)), sizes), part)
            for shard in tensor.local_shards()
            for (start, sizes), part in self.held(key, shard.tensor, loading).parts
        ]

    def _dtensor(self, key: str, tensor: DTensor, dtype: str, shape: Shape) -> Held:
        kind = id(tensor.device_mesh), tensor.placements, shape
        if (layout := self._layouts.get(kind)) is None:
            layout = self._layouts[kind] = _layout(key, tensor, shape)
        local = internals.waited(internals.local_tensor(tensor))
        if layout.boxes and local.shape != layout.local_shape:
            raise ValueError(
                f"key {key!r} has the local shape {list(local.shape)}, but {tensor.placements} "
                f"implies {list(layout.local_shape)}. Give `DTensor.from_local` the whole's `shape` and `stride`."
            )
        if len(layout.boxes) == 1:
            parts = [(layout.boxes[0][0], local)]
        else:
            parts = [(box, narrow(local.detach(), at, whole(layout.local_shape))) for box, at in layout.boxes]
        return Held(dtype, shape, parts, True, layout.replicated, mesh=layout.mesh)


def narrow(tensor: torch.Tensor, inner: Box, outer: Box) -> torch.Tensor:
    """Takes one box out of a tensor that holds another. It slices only where needed, as a subclass may not know how."""
    for dim, cut in enumerate(slices(inner, outer)):
        if inner[1][dim] < outer[1][dim]:
            tensor = tensor.narrow(dim, cut.start, inner[1][dim])
    return tensor


def _by_protocol(key: str, tensor: Any, loading: bool) -> Held:
    """The parts that a tensor names to DCP: its write items for a save, and its chunk list for a load."""
    items = tensor.__create_write_items__(key, tensor) if hasattr(tensor, "__create_write_items__") else []
    if any(item.tensor_data is None or item.index.fqn != key for item in items):
        raise ValueError(f"the write items of key {key!r} are not all parts of that one tensor. Save it with DCP.")
    if loading:
        chunks = [(MetadataIndex(key, c.offsets, n), c) for n, c in enumerate(tensor.__create_chunk_list__())]
    else:
        chunks = [(item.index, item.tensor_data.chunk) for item in items]
    parts = []
    for index, chunk in chunks:
        start, sizes = tuple(chunk.offsets), tuple(chunk.sizes)
        if 0 in sizes:
            continue
        shard = tensor.__get_tensor_shard__(index) if hasattr(tensor, "__get_tensor_shard__") else tensor
        if shard.ndim != len(sizes) or any(map(operator.lt, shard.shape, sizes)):
            raise ValueError(f"key {key!r} lists a chunk of shape {list(sizes)}, but holds {list(shard.shape)} for it")
        parts.append(((start, sizes), narrow(shard, whole(sizes), whole(tuple(shard.shape)))))  # it may be padded
    dtype = parts[0][1].dtype if parts else tensor.dtype  # LocalShardsWrapper calls itself float32, whatever it holds
    shape = items[0].tensor_data.size if items else tensor.shape
    mesh = _mesh_ranks(tensor.device_mesh) if isinstance(tensor, DTensor) else None
    return Held(dtype_name(dtype), tuple(shape), parts, distributed=True, mesh=mesh)


def _mesh_ranks(mesh: DeviceMesh) -> tuple[int, ...] | None:
    return tuple(mesh.mesh.flatten().tolist()) if mesh.size() < torch.distributed.get_world_size() else None


def _layout(key: str, tensor: DTensor, shape: Shape) -> _Layout:
    mesh = tensor.device_mesh
    coordinate, ranks = mesh.get_coordinate(), _mesh_ranks(mesh)
    if coordinate is None:
        return _Layout((), [], False, ranks)
    indices: list[range | torch.Tensor] = [range(size) for size in shape]
    replicated = ranks is not None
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
    return _Layout(tuple(map(len, indices)), boxes, replicated, ranks)


def _listed(indices: range | torch.Tensor) -> torch.Tensor:
    return torch.tensor(indices, dtype=torch.int64, device="cpu") if isinstance(indices, range) else indices


def _runs(indices: range | torch.Tensor) -> list[_Run]:
    """The stretches of consecutive indices."""
    if len(indices) == 0:
        return []
    jumps = [] if isinstance(indices, range) else ((indices.diff() != 1).nonzero().flatten() + 1).tolist()
    return [(int(indices[at]), at, end - at) for at, end in itertools.pairwise([0, *jumps, len(indices)])]
