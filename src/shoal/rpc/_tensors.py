"""Turns a tensor into a description and the bytes of its own elements, and back."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor
from torch.nn import Parameter

from shoal._errors import Error
from shoal._torch import rpc as torch_rpc

# A view with gaps arrives packed, unless putting the gaps back takes no more than this.
_MAX_RESTORED_BYTES = 4096

_DTYPE_NAMES = {value: str(value) for value in vars(torch).values() if isinstance(value, torch.dtype)}
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}
_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_LAYOUTS = {str(layout): layout for layout in (torch.sparse_coo, *_BY_ROW, torch.sparse_csc, torch.sparse_bsc)}

Sizes = tuple[int, ...]


class _Dense(Struct, array_like=True, gc=False):
    dtype: str
    shape: Sizes
    sent_shape: Sizes = ()  # these three only if it is not contiguous; an expanded dimension is sent once
    sent_strides: Sizes = ()
    restored_strides: Sizes | None = None  # for a small view with gaps


class TensorSpec(Struct, tag=True, array_like=True, gc=False):
    pieces: list[_Dense]  # one, or the indices and values of a sparse tensor
    device: str | None  # on the receiver; None is the CPU
    requires_grad: bool
    is_parameter: bool
    sparse_layout: str | None = None
    sparse_shape: Sizes = ()
    coalesced: bool = False


def is_attachable(tensor: Tensor) -> bool:
    """Whether it is sent outside the pickle. Quantized, nested and meta tensors are pickled as torch pickles them."""
    if tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        return False
    return tensor.layout is torch.strided or str(tensor.layout) in _LAYOUTS


class Packer:
    """Collects the parts of one message. They are addresses, valid while this object lives."""

    __slots__ = ("_alive", "parts", "size")

    def __init__(self) -> None:
        self.parts: list[Any] = []
        self.size = 0
        self._alive: list[Tensor] = []

    def add_buffer(self, buffer: memoryview | bytes) -> None:
        self.parts.append(buffer)
        self.size += len(buffer)

    def add_tensor(self, tensor: Tensor, devices: Mapping[torch.device, str], receiver: object) -> TensorSpec:
        is_parameter, requires_grad, device = type(tensor) is Parameter, tensor.requires_grad, None
        if devices or not tensor.is_cpu:
            device = devices.get(tensor.device)
            if device is None and not tensor.is_cpu:
                raise Error(
                    f"A tensor on {tensor.device} cannot be sent to {receiver}, as no device map names that "
                    "device. Move it to the CPU, or call `set_device_map` on the caller's options."
                )
            tensor = tensor.detach().cpu()
        if tensor.layout is torch.strided:
            return TensorSpec([self._add_dense(tensor)], device, requires_grad, is_parameter)
        pieces = [self._add_dense(piece.contiguous()) for piece in _sparse_pieces(tensor.detach())]
        sparse = str(tensor.layout), tuple(tensor.shape), tensor.is_sparse and tensor.is_coalesced()
        return TensorSpec(pieces, device, requires_grad, is_parameter, *sparse)

    def _add_dense(self, tensor: Tensor) -> _Dense:
        spec = _Dense(_DTYPE_NAMES[tensor.dtype], tuple(tensor.shape))
        if not tensor.is_contiguous():
            tensor, spec.restored_strides = _without_gaps(tensor.detach())
            spec.sent_shape, spec.sent_strides = tuple(tensor.shape), tensor.stride()
        address, size = tensor.data_ptr(), tensor.nbytes
        if size:
            if tensor.is_conj() or tensor.is_neg() or not address:  # its memory is not its values
                tensor = tensor.detach().resolve_conj().resolve_neg().clone()
                address = tensor.data_ptr()
                if not address:
                    raise Error("A tensor whose storage has been freed cannot be sent.")
            self._alive.append(tensor)
            self.parts.append((address, size))
            self.size += size
        return spec


def unpack(spec: TensorSpec, blocks: Iterator[Any]) -> Tensor:
    """The tensor lives in the memory that it arrived in."""
    tensor = _sparse(spec, _LAYOUTS[name], blocks) if (name := spec.sparse_layout) else _dense(spec.pieces[0], blocks)
    if spec.device:
        tensor = tensor.to(spec.device)
    if spec.is_parameter:
        return Parameter(tensor, spec.requires_grad)
    return tensor.requires_grad_() if spec.requires_grad else tensor


def _sparse_pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    if tensor.is_sparse:
        return torch_rpc.coo_parts(tensor)
    if tensor.layout in _BY_ROW:
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def _without_gaps(tensor: Tensor) -> tuple[Tensor, Sizes | None]:
    """The elements in one run of memory, and the strides that the receiver should restore, if any."""
    strides = tensor.stride()
    core = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    order = sorted(range(core.dim()), key=lambda dim: -strides[dim])
    if core.permute(order).is_contiguous():
        return core, None
    small = _span(core.shape, strides) * tensor.element_size() <= _MAX_RESTORED_BYTES
    return core.contiguous(), strides if small else None


def _span(shape: Sizes, strides: Sizes) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _dense(spec: _Dense, blocks: Iterator[Any]) -> Tensor:
    dtype, shape = _DTYPES[spec.dtype], spec.shape
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    # Reshaped in place, because autograd treats a view differently from a tensor of its own.
    tensor = torch.frombuffer(next(blocks), dtype=dtype)
    if not spec.sent_shape:
        return tensor if len(shape) == 1 else tensor.resize_(shape)
    tensor.as_strided_(spec.sent_shape, spec.sent_strides)
    if strides := spec.restored_strides:
        tensor = tensor.new_zeros(_span(spec.sent_shape, strides)).as_strided_(spec.sent_shape, strides).copy_(tensor)
    return tensor if spec.sent_shape == shape else tensor.expand(shape).detach()


def _sparse(spec: TensorSpec, layout: torch.layout, blocks: Iterator[Any]) -> Tensor:
    arguments: list[Any] = [*(_dense(piece, blocks) for piece in spec.pieces), spec.sparse_shape]
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(*arguments, is_coalesced=spec.coalesced, check_invariants=False)
    return torch.sparse_compressed_tensor(*arguments, layout=layout, check_invariants=False)
