"""Checks the arguments of a call, before anything is sent."""

import contextlib
import math
import operator
from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
from torch.distributed import ReduceOp

Factor = float | torch.Tensor | None  # of premul_sum

_T = TypeVar("_T")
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


class ArgumentError(ValueError, RuntimeError):
    """gloo raises one or the other."""


class Reduction(NamedTuple):
    op: str
    factor: Factor = None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


DTYPE_NAMES = {dtype: dtype_name(dtype) for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def reduction(opts: Any, dtype: torch.dtype) -> Reduction:
    op = opts.reduceOp
    name, dtypes = _BY_NUMBER.get(hash(op), _NO_OPERATOR)  # an operator's hash is its number
    if dtype not in dtypes:
        if not name:
            raise not_an_operator(op)
        fitting = ", ".join(other.upper() for other, allowed in _OPERATORS.values() if dtype in allowed)
        cure = f"Use one of {fitting}, or convert the tensor." if fitting else "Convert the tensor first."
        raise ArgumentError(f"Cannot use ReduceOp.{name.upper()} with {dtype_name(dtype)}. {cure}")
    if name != "premul_sum":
        return Reduction(name)
    factor = op.__getstate__()[1] if type(op) is ReduceOp else None  # type: ignore[index]
    if factor is None or (isinstance(factor, torch.Tensor) and factor.numel() != 1):
        raise ArgumentError("ReduceOp.PREMUL_SUM needs one factor, as in ReduceOp.PREMUL_SUM(0.5).")
    return Reduction(name, factor.reshape(()) if isinstance(factor, torch.Tensor) else factor)


def not_an_operator(op: Any) -> ArgumentError:
    return ArgumentError(f"{op!r} is not an operator. Use one of torch.distributed.ReduceOp.")


def timeout_s(timeout: timedelta | None) -> float | None:
    """torch writes "none" as zero or less."""
    if timeout is None:
        return None
    timeout = timeout if type(timeout) is timedelta else duration(timeout)
    return timeout.total_seconds() if timeout and timeout.days >= 0 else None


def group_timeout_s(timeout: Any) -> float:
    return timeout_s(duration(timeout)) or math.inf


def duration(timeout: Any) -> timedelta:
    """As in torch, a float is a number of seconds."""
    return timedelta(seconds=timeout) if isinstance(timeout, float) else of_type(timeout, timedelta, "the timeout")


def size(number: Any) -> int:
    if _integer(number, "the size of a group") < 1:
        raise ArgumentError(f"a group needs at least one rank, and this size is {number}.")
    return operator.index(number)


def members(ranks: Any, size: int) -> list[int]:
    """The ranks of a part of a group."""
    numbers = [rank(number, size, "member") for number in sequence(ranks, "the ranks of a split")]
    if not numbers or len(set(numbers)) != len(numbers):
        raise ArgumentError(f"a split needs at least one rank, and each only once, but got {numbers}.")
    return numbers


def root(opts: Any, size: int) -> int:
    return rank(opts.rootRank, size, "root")


def rank(number: Any, size: int, role: str) -> int:
    if type(number) is not int:
        number = _integer(number, f"the {role} rank")
    if not 0 <= number < size:
        raise ArgumentError(f"invalid {role} rank {number}: this group has the ranks 0 to {size - 1}.")
    return number


def tag(value: Any) -> int:
    if type(value) is not int:
        with contextlib.suppress(TypeError):
            value = operator.index(value)
    if type(value) is not int or not -(1 << 63) <= value < 1 << 63:
        raise ArgumentError(f"a tag must be an integer of 64 bits, and this one is {value!r}.")
    return value


def of_type(value: Any, kind: type[_T], what: str) -> _T:
    if not isinstance(value, kind):
        raise TypeError(f"{what} must be a {kind.__name__}, and got {type(value).__name__}.")
    return value


def tensors(items: Any, what: str) -> Sequence[torch.Tensor]:
    """A list of tensors, from a list or from one tensor."""
    if type(items) is not list:
        if isinstance(items, torch.Tensor):
            return [items]
        items = sequence(items, f"the tensors of {what}")
    for item in items:
        if type(item) is not torch.Tensor and not isinstance(item, torch.Tensor):  # the first test is the quicker
            raise TypeError(f"{what} expected a tensor, and got {type(item).__name__}.")
    return items


def only(items: Any, what: str) -> torch.Tensor:
    """torch wraps each argument in a list, which once held an entry for each GPU."""
    if type(items) is torch.Tensor:
        return items
    if len(items := tensors(items, what)) != 1:
        raise ArgumentError(f"{what} takes one tensor from each rank, and got {len(items)}.")
    return items[0]


def unwrapped(items: Any, what: str) -> Sequence[torch.Tensor]:
    """A list of tensors, which torch may have wrapped in another list."""
    items = sequence(items, f"the tensors of {what}")
    return tensors(items[0] if len(items) == 1 and isinstance(items[0], list | tuple) else items, what)


def one_for_each_rank(items: Any, size: int, what: str) -> Sequence[torch.Tensor]:
    if len(items := unwrapped(items, what)) != size:
        raise ArgumentError(f"{what} needs a list of {size} tensors, one for each rank, and got {len(items)}.")
    return items


def lists(items: Any, count: int, length: int, what: str) -> list[Sequence[torch.Tensor]]:
    rows = [tensors(row, what) for row in sequence(items, f"the output lists of {what}")]
    if len(rows) != count or any(len(row) != length for row in rows):
        raise ArgumentError(f"{what} needs {count} output lists, each of {length} tensors.")
    return rows


def sequence(items: Any, what: str) -> Sequence[Any]:
    if type(items) is list:
        return items
    if isinstance(items, str | bytes) or not isinstance(items, Collection) or getattr(items, "ndim", 1) == 0:
        raise TypeError(f"{what} must be a list, and got {type(items).__name__}.")
    return list(items)


def _integer(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, and got {type(value).__name__}.") from None


def same_dtype(first: torch.Tensor, others: Sequence[torch.Tensor], what: str) -> None:
    for other in others:
        if other.dtype is not first.dtype:
            names = f"{dtype_name(first.dtype)} and {dtype_name(other.dtype)}"
            raise ArgumentError(f"the tensors of {what} must have one dtype, but there are {names}.")


def count(tensor: torch.Tensor, expected: int, what: str) -> None:
    if tensor.numel() != expected:
        raise ArgumentError(f"{what} must have {expected} elements, but its shape is {list(tensor.shape)}.")


def pairs(outputs: Any, inputs: Any, what: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
    outputs, inputs = tensors(outputs, what), tensors(inputs, what)
    if len(outputs) != len(inputs):
        raise ArgumentError(f"{what} got {len(inputs)} inputs and {len(outputs)} outputs. Give as many of each.")
    return list(zip(outputs, inputs, strict=True))


def split_counts(tensor: torch.Tensor, splits: Sequence[int] | None, size: int, what: str) -> list[int]:
    """The elements for each rank, from lengths along dimension 0."""
    rows = tensor.shape[0] if tensor.dim() else 1
    if splits is not None:
        splits = [n if type(n) is int else _integer(n, "a split") for n in sequence(splits, f"the {what} splits")]
    if not splits:
        if rows % size:
            raise ArgumentError(f"the {what} has {rows} rows, which {size} ranks cannot share equally. Give splits.")
        return [tensor.numel() // size] * size
    if len(splits) != size or sum(splits) != rows or min(splits) < 0:
        raise ArgumentError(f"the {what} splits {list(splits)} must be {size} lengths that add up to its {rows} rows.")
    row = tensor.numel() // rows if rows else 0
    return [split * row for split in splits]
