"""Turns a tensor into a description and the bytes of its own elements, and back."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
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

Spec = tuple[Any, ...]


def travels_apart(tensor: Tensor) -> bool:
    """The rest (quantized, nested and meta tensors) are pickled as torch pickles them."""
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

    def add_tensor(self, tensor: Tensor, devices: Mapping[torch.device, str], receiver: object) -> Spec:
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
            return None, self._add_dense(tensor), device, requires_grad, is_parameter
        return str(tensor.layout), self._add_sparse(tensor.detach()), device, requires_grad, is_parameter

    def _add_dense(self, tensor: Tensor) -> Spec:
        shape, strides = tuple(tensor.shape), None
        if not tensor.is_contiguous():
            tensor, strides = _without_gaps(tensor.detach())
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
        return _DTYPE_NAMES[tensor.dtype], shape, strides

    def _add_sparse(self, tensor: Tensor) -> Spec:
        pieces: tuple[Tensor, ...]
        if tensor.is_sparse:
            pieces = torch_rpc.coo_parts(tensor)
        elif tensor.layout in _BY_ROW:
            pieces = tensor.crow_indices(), tensor.col_indices(), tensor.values()
        else:
            pieces = tensor.ccol_indices(), tensor.row_indices(), tensor.values()
        specs = [self._add_dense(piece.contiguous()) for piece in pieces]
        return specs, tuple(tensor.shape), tensor.is_sparse and tensor.is_coalesced()


def unpack(spec: Spec, blocks: Iterator[Any]) -> Tensor:
    """The tensor lives in the memory that it arrived in."""
    layout, elements, device, requires_grad, is_parameter = spec
    tensor = _sparse(layout, *elements, blocks) if layout else _dense(*elements, blocks)  # type: ignore[call-arg]
    if device:
        tensor = tensor.to(device)
    if is_parameter:
        return Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def _without_gaps(tensor: Tensor) -> tuple[Tensor, Spec]:
    """The elements in one run of memory, an expanded one only once, and how to lay them out again."""
    strides = tensor.stride()
    core = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    order = sorted(range(core.dim()), key=lambda dim: -strides[dim])
    dense = core.permute(order).is_contiguous()
    small = _span(core.shape, strides) * tensor.element_size() <= _MAX_RESTORED_BYTES
    restored = strides if small and not dense else None
    if not dense:
        core = core.contiguous()
    return core, (tuple(core.shape), core.stride(), restored)


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _dense(dtype_name: str, shape: tuple[int, ...], strides: Spec | None, blocks: Iterator[Any]) -> Tensor:
    dtype = _DTYPES[dtype_name]
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    # Reshaped in place, because autograd treats a view differently from a tensor of its own.
    tensor = torch.frombuffer(next(blocks), dtype=dtype)
    if strides is None:
        return tensor if len(shape) == 1 else tensor.resize_(shape)
    core_shape, core_strides, restored = strides
    tensor.as_strided_(core_shape, core_strides)
    if restored:
        spread = tensor.new_zeros(_span(core_shape, restored))
        tensor = spread.as_strided_(core_shape, restored).copy_(tensor)
    return tensor if core_shape == shape else tensor.expand(shape).detach()


def _sparse(layout: str, specs: list[Spec], shape: tuple[int, ...], coalesced: bool, blocks: Iterator[Any]) -> Tensor:
    pieces: list[Any] = [_dense(dtype, size, strides, blocks) for dtype, size, strides in specs]
    if _LAYOUTS[layout] is torch.sparse_coo:
        indices, values = pieces
        return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced, check_invariants=False)
    compressed, plain, values = pieces
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=_LAYOUTS[layout], check_invariants=False
    )
