"""Gives the engine plain host memory for any tensor.

A contiguous CPU tensor is used where it lies. Any other goes through a copy, written back on success.
"""

from collections.abc import Sequence
from typing import Any

import torch

from shoal._backend.arguments import ArgumentError, Factor
from shoal._torch import process_group as private

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory is simply its elements, in order."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not (tensor.is_neg() or tensor.is_conj() or tensor.is_quantized)
    )


class Staging:
    """The memory of one call. It keeps the tensors alive, `load` fills their copies, and `finish` writes those back."""

    __slots__ = ("_copies", "_events", "_kept", "_loads", "_written", "has_copies", "tensors")

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []  # the caller's
        self.has_copies = False
        self._kept: list[torch.Tensor] = []  # what the engine reads and writes
        self._loads: list[tuple[torch.Tensor, torch.Tensor, Factor]] = []  # each a tensor, its copy and a factor
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._written: list[tuple[int, int]] = []  # each an address and a length in bytes
        self._events: dict[torch.device, Any] = {}  # where the caller's CUDA streams stood at the call

    def output(self, tensor: torch.Tensor, *, is_input: bool = False, factor: Factor = None) -> int:
        """The address to write to. With `is_input` it starts with the tensor's values, times the factor."""
        if factor is None and is_plain(tensor):
            address = self._use_in_place(tensor)
            self._written.append((address, tensor.nbytes))
            return address
        return self._output_by_copy(tensor, is_input, factor)

    def outputs(self, tensors: Sequence[torch.Tensor], *, is_input: bool = False, factor: Factor = None) -> list[int]:
        """Where outputs overlap each other, the last one's values stand."""
        first, copies, loads = len(self._written), len(self._copies), len(self._loads)
        addresses = [self.output(tensor, is_input=is_input, factor=factor) for tensor in tensors]
        end = 0
        for at, size in sorted(self._written[first:]):
            if at < end:  # the engine writes them in any order, and may pass on what it has written
                del self._written[first:], self._copies[copies:], self._loads[loads:]
                return [self._output_by_copy(tensor, is_input, factor) for tensor in tensors]
            end = at + size
        return addresses

    def input(self, tensor: torch.Tensor, *, factor: Factor = None, may_lie_at: int = 0) -> int:
        """The address to read from. Give the outputs first: an input that overlaps one is copied.

        `may_lie_at` is the address at which it overlaps one output in just the way that the call allows.
        """
        if factor is None and is_plain(tensor):
            start = tensor.data_ptr()
            end = start + tensor.nbytes
            overlaps = 0
            for at, size in self._written:
                overlaps += at < end and start < at + size
            if overlaps <= (start == may_lie_at):
                return self._use_in_place(tensor)
        return self._new_copy(_dense(tensor), True, factor).data_ptr()

    def inputs(self, outputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """What the call reads, for the profiler."""
        written = {id(tensor) for tensor in (*outputs, *(copy for _, copy in self._copies))}
        return [tensor for tensor in self._kept if id(tensor) not in written] or outputs

    def extents(self) -> list[tuple[int, int]]:
        """The first address, and the one past the last, of each of the caller's tensors."""
        return [(tensor.data_ptr(), _end(tensor)) for tensor in self.tensors if tensor.numel()]

    def load(self) -> None:
        """Call it before the op starts, once earlier calls have written the tensors. A second call does nothing."""
        if self._loads:
            loads, self._loads = self._loads, []
            self._follow_callers_streams()
            with torch.inference_mode():
                for tensor, copy, factor in loads:
                    copy.copy_(tensor if factor is None else tensor * factor)

    def finish(self) -> None:
        if self._copies:
            self._follow_callers_streams()
            with torch.inference_mode():
                for tensor, copy in self._copies:
                    tensor.data.copy_(copy)  # through `data`, since a collective bumps no version counter
                    if tensor.is_cuda:
                        torch.cuda.current_stream(tensor.device).synchronize()

    def _follow_callers_streams(self) -> None:
        """This may be another thread, whose stream must not touch a tensor ahead of the caller's earlier kernels."""
        for device, event in self._events.items():
            torch.cuda.current_stream(device).wait_event(event)

    def _output_by_copy(self, tensor: torch.Tensor, is_input: bool, factor: Factor) -> int:
        tensor = _dense(tensor)
        if tensor.numel() and any(step == 0 and n > 1 for step, n in zip(tensor.stride(), tensor.shape, strict=True)):
            raise ArgumentError("cannot write to an expanded tensor, whose elements share memory. Pass its clone().")
        copy = self._new_copy(tensor, is_input, factor)
        self._copies.append((tensor, copy))
        return copy.data_ptr()

    def _new_copy(self, tensor: torch.Tensor, is_input: bool, factor: Factor) -> torch.Tensor:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        if is_input:
            self._loads.append((tensor, copy, factor))
        if tensor.is_cuda:
            self._events[tensor.device] = torch.cuda.current_stream(tensor.device).record_event()
        self.has_copies = True
        self.tensors.append(tensor)
        self._kept.append(copy)
        return copy

    def _use_in_place(self, tensor: torch.Tensor) -> int:
        address = tensor.data_ptr()
        check_extent(tensor, address + tensor.nbytes)
        self.tensors.append(tensor)
        self._kept.append(tensor)
        return address


def check_extent(tensor: torch.Tensor, end: int) -> None:
    """`end` is the address past its last element. Its storage may have been resized since it was made, as FSDP does."""
    storage = tensor.untyped_storage()
    if end > storage.data_ptr() + storage.nbytes() and tensor.numel():
        raise ArgumentError(
            f"the tensor has no memory: its storage has been freed, or cut to {storage.nbytes()} bytes. "
            "Resize the storage again, or make the call before it is freed."
        )


def _end(tensor: torch.Tensor) -> int:
    last = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a tensor, and got {type(tensor).__name__}.")
    tensor = private.awaited(tensor)
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else str(tensor.layout)
        raise ArgumentError(f"this call takes dense tensors, and got a {kind} one. Convert it first.")
    if tensor.numel() and (tensor.is_meta or not tensor.data_ptr()):
        raise ArgumentError(
            f"this {type(tensor).__name__} on {tensor.device} has no memory of its own. "
            "Pass the tensor that holds the values, such as a DTensor's to_local()."
        )
    check_extent(tensor, _end(tensor))
    return tensor
