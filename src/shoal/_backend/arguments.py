"""Checks the arguments of a call, before anything is sent."""

import contextlib
import operator
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch.distributed import ReduceOp

Factor = float | torch.Tensor | None  # of premul_sum

_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_SIGNED = {torch.int8, torch.int16, torch.int32, torch.int64}
_EXACT = {torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64, *_SIGNED}
_COMPLEX = {torch.complex32, torch.complex64, torch.complex128}
_OPERATORS = {
    ReduceOp.SUM: ("sum", _FLOATS | _EXACT | _COMPLEX),
    ReduceOp.AVG: ("avg", _FLOATS | _COMPLEX),
    ReduceOp.PREMUL_SUM: ("premul_sum", _FLOATS | _COMPLEX),
    ReduceOp.PRODUCT: ("product", _FLOATS | _EXACT | _COMPLEX - {torch.complex32}),
    ReduceOp.MIN: ("min", _FLOATS | _EXACT),
    ReduceOp.MAX: ("max", _FLOATS | _EXACT),
    ReduceOp.BAND: ("band", _EXACT),
    ReduceOp.BOR: ("bor", _EXACT),
    ReduceOp.BXOR: ("bxor", _EXACT),
}
_BY_NUMBER = {int(op): entry for op, entry in _OPERATORS.items()}  # type: ignore[call-overload]
_NO_OPERATOR: tuple[str, set[torch.dtype]] = "", set()
_SUM = ReduceOp(ReduceOp.SUM)


class ArgumentError(ValueError, RuntimeError):
    """gloo raises one or the other."""


class Reduction(NamedTuple):
    op: str
    factor: Factor = None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


DTYPE_NAMES = {dtype: dtype_name(dtype) for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def reduction(opts: Any, dtype: torch.dtype) -> Reduction:
    """`opts` is torch's options object, a bare operator, or None for a sum."""
    op = _SUM if opts is None else getattr(opts, "reduceOp", opts)
    name, dtypes = _BY_NUMBER.get(hash(op), _NO_OPERATOR)  # an operator's hash is its number
    if dtype not in dtypes:
        if not name:
            raise ArgumentError(f"{op!r} is not an operator. Use one of torch.distributed.ReduceOp.")
        fitting = ", ".join(other.upper() for other, allowed in _OPERATORS.values() if dtype in allowed)
        cure = f"Use one of {fitting}, or convert the tensor." if fitting else "Convert the tensor first."
        raise ArgumentError(f"Cannot use ReduceOp.{name.upper()} with {dtype_name(dtype)}. {cure}")
    if name != "premul_sum":
        return Reduction(name)
    factor = op.__getstate__()[1] if type(op) is ReduceOp else None  # type: ignore[index]
    if factor is None or (isinstance(factor, torch.Tensor) and factor.numel() != 1):
        raise ArgumentError("ReduceOp.PREMUL_SUM needs one factor, as in ReduceOp.PREMUL_SUM(0.5).")
    return Reduction(name, factor.reshape(()) if isinstance(factor, torch.Tensor) else factor)


def timeout_s(timeout: timedelta | None) -> float | None:
    """torch writes "none" as zero or less."""
    return timeout.total_seconds() if timeout and timeout.days >= 0 else None


def root(opts: Any, size: int) -> int:
    return rank(getattr(opts, "rootRank", opts or 0), size, "root")


def rank(number: int, size: int, role: str) -> int:
    if not 0 <= number < size:
        raise ArgumentError(f"invalid {role} rank {number}: this group has the ranks 0 to {size - 1}.")
    return operator.index(number)


def tag(value: Any) -> int:
    if type(value) is not int:
        with contextlib.suppress(TypeError):
            value = operator.index(value)
    if type(value) is not int or not -(1 << 63) <= value < 1 << 63:
        raise ArgumentError(f"a tag must be an integer of 64 bits, and this one is {value!r}.")
    return value


def only(items: Any, what: str) -> Any:
    """torch wraps each argument in a list, which once held an entry for each GPU."""
    if type(items) is not list and isinstance(items, torch.Tensor):  # the first test is much the quicker
        return items
    if len(items) != 1:
        raise ArgumentError(f"{what} takes one tensor from each rank, and got {len(items)}.")
    return items[0]


def one_for_each_rank(tensors: Sequence[Any], size: int, what: str) -> Sequence[torch.Tensor]:
    if len(tensors) == 1 and not isinstance(tensors[0], torch.Tensor):
        tensors = tensors[0]
    if len(tensors) != size:
        raise ArgumentError(f"{what} needs a list of {size} tensors, one for each rank, and got {len(tensors)}.")
    return tensors


def same_dtype(first: torch.Tensor, others: Sequence[torch.Tensor], what: str) -> None:
    for other in others:
        if other.dtype is not first.dtype:
            names = f"{dtype_name(first.dtype)} and {dtype_name(other.dtype)}"
            raise ArgumentError(f"the tensors of {what} must have one dtype, but there are {names}.")


def count(tensor: torch.Tensor, expected: int, what: str) -> None:
    if tensor.numel() != expected:
        raise ArgumentError(f"{what} must have {expected} elements, but its shape is {list(tensor.shape)}.")


def pairs(outputs: Sequence[Any], inputs: Sequence[Any], what: str) -> zip:
    if len(outputs) != len(inputs):
        raise ArgumentError(f"{what} got {len(inputs)} inputs and {len(outputs)} outputs. Give as many of each.")
    return zip(outputs, inputs, strict=True)


def split_counts(tensor: torch.Tensor, splits: Sequence[int] | None, size: int, what: str) -> list[int]:
    """The elements for each rank, from lengths along dimension 0."""
    rows = tensor.shape[0] if tensor.dim() else 1
    if not splits:
        if rows % size:
            raise ArgumentError(f"the {what} has {rows} rows, which {size} ranks cannot share equally. Give splits.")
        return [tensor.numel() // size] * size
    if len(splits) != size or sum(splits) != rows or min(splits) < 0:
        raise ArgumentError(f"the {what} splits {list(splits)} must be {size} lengths that add up to its {rows} rows.")
    row = tensor.numel() // rows if rows else 0
    return [int(split) * row for split in splits]
