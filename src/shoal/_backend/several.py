"""Calls in which each rank gives several tensors, as gloo allows. They travel as one."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from shoal._backend import arguments
from shoal._backend.arguments import ArgumentError, Factor
from shoal._backend.staging import Staging

_COMBINE = {
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def alike(items: Any, what: str) -> Sequence[torch.Tensor]:
    """One tensor or more, all of one kind."""
    tensors = arguments.tensors(items, what)
    if len(tensors) != 1:
        if not tensors:
            raise ArgumentError(f"{what} needs a tensor, and got an empty list.")
        arguments.same_dtype(tensors[0], tensors, what)
        if len({(tensor.shape, tensor.layout, tensor.device.type) for tensor in tensors}) > 1:
            raise ArgumentError(f"the tensors that one rank gives to {what} must have one shape, layout and device.")
    return tensors


def root_tensor(tensors: Sequence[torch.Tensor], index: int) -> torch.Tensor:
    if not 0 <= index < len(tensors):
        raise ArgumentError(f"invalid root tensor {index}: this call has the tensors 0 to {len(tensors) - 1}.")
    return tensors[index]


class Several(Staging):
    """The call's one tensor stands for all of `tensors`, and they all get its result.

    With an operator they are first reduced into it. As on gloo, AVG later divides by the number of ranks alone.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], op: str = "") -> None:
        super().__init__()
        self._all = tensors
        self._combine = _COMBINE.get(op, torch.add) if op else None

    def output(self, tensor: torch.Tensor, *, is_input: bool = False, factor: Factor = None) -> int:
        first, *others = self._all if self._combine else (tensor, *self._all)
        address = self._output_by_copy(first, is_input, factor)
        for other in others:
            self._output_by_copy(other, self._combine is not None, factor)
        return address

    def input(self, tensor: torch.Tensor, *, factor: Factor = None, may_lie_at: int = 0) -> int:
        return self.output(tensor, is_input=True)

    def load(self) -> None:
        combine, self._combine = self._combine, None
        super().load()
        if combine:
            with torch.inference_mode():
                self._kept[0].copy_(functools.reduce(combine, self._kept))

    def finish(self) -> None:
        self._copies = [(tensor, self._kept[0]) for tensor, _ in self._copies]
        super().finish()
