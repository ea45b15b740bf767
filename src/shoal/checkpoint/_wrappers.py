"""Wrapper subclasses, such as torchao's quantized tensors: tensors whose data is in *inner* tensors.

A wrapper is stored as its inner tensors and a description: its class, and its *context*, which is all else that it
holds. Only the class knows what the inner tensors mean, so any cut or conversion is left to its own operators.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import torch

from shoal._torch import checkpoint as internals
from shoal.checkpoint import _classes, _values
from shoal.checkpoint._boxes import Box, overlap, slices
from shoal.checkpoint._manifest import Counts
from shoal.checkpoint._tensors import Part, bytes_of, dtype_name, dtype_of, flatten_wrapper, narrow

Inner = dict[str, torch.Tensor]


class Description(msgspec.Struct, array_like=True):
    class_name: str
    dtype: str
    stride: Counts
    inner_names: list[str]
    traceable: bool  # whether the context is that of `__tensor_flatten__`, rather than the other attributes
    context: Any  # encoded


def describe(wrapper: torch.Tensor) -> tuple[Description, Inner]:
    inner, context, traceable = flatten_wrapper(wrapper)
    name, encoded = _classes.name_of(type(wrapper)), _values.encode(context, records=True)
    return Description(name, dtype_name(wrapper.dtype), wrapper.stride(), list(inner), traceable, encoded), inner


def builder(
    key: str, description: Description, box: Box, context: Any, template: Any
) -> Callable[[Inner], torch.Tensor]:
    """A function that makes the described wrapper from its inner tensors."""
    kind = _classes.require(description.class_name, torch.Tensor, key, template)
    dtype = dtype_of(description.dtype)
    return lambda inner: _build(kind, inner, context, description.traceable, box[1], description.stride, dtype)


def _build(
    kind: Any, inner: Inner, context: Any, traceable: bool, shape: Any, stride: Any, dtype: torch.dtype
) -> torch.Tensor:
    if traceable:
        return kind.__tensor_unflatten__(inner, context, torch.Size(shape), tuple(stride))
    wrapper = internals.bare_wrapper(kind, shape, stride, dtype)
    _classes.set_attributes(wrapper, context | inner)
    return wrapper


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The values that a wrapper stands for."""
    if not internals.is_wrapper(tensor):
        return tensor
    if type(tensor).dequantize is not torch.Tensor.dequantize:
        return dense(tensor.dequantize()).to(tensor.dtype)
    result = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    result.copy_(tensor)
    return result


def overwrite(target: torch.Tensor, loaded: torch.Tensor) -> bool:
    """Gives a wrapper the loaded value in place. Returns False if that had to be converted, as by quantizing it."""
    if type(target) is not type(loaded):
        target.copy_(dense(loaded).to(target.device))
        return False
    if target.dtype != loaded.dtype:
        target.copy_(loaded)
        return True
    # A class's own `copy_` may leave out inner tensors or quantize again. Others may hold views of the inner tensors.
    attributes, present = _classes.attributes_of(loaded), _classes.attributes_of(target)
    for name, new in list(attributes.items()):
        if not isinstance(new, torch.Tensor):
            continue
        old: Any = present.get(name)
        if type(old) is not type(new) or (old.shape, old.dtype) != (new.shape, new.dtype):
            attributes[name] = new.to(target.device)
            continue
        overwrite(old, new) if internals.is_wrapper(old) else old.copy_(new)
        del attributes[name]
    _classes.set_attributes(target, attributes)
    return True


def reshard(parts: list[Part], box: Box) -> torch.Tensor:
    """One box of a tensor, from the saved parts that overlap it.

    It is a wrapper, bit for bit, if the class can slice itself at the edges of the box. Otherwise it is dense.
    """
    if len(parts) == 1 and parts[0][0] == box:
        return parts[0][1]
    shared = [overlap(part_box, box) or part_box for part_box, _ in parts]
    if all(internals.is_wrapper(part) for _, part in parts):
        with contextlib.suppress(Exception):  # classes refuse an operator with any kind of error
            return _join([(inside, narrow(part, inside, at)) for inside, (at, part) in zip(shared, parts, strict=True)])
    result = torch.empty(box[1], dtype=parts[0][1].dtype, device="cpu")
    for inside, (part_box, part) in zip(shared, parts, strict=True):
        result[slices(inside, box)] = dense(part)[slices(inside, part_box)]
    return result


def _join(parts: list[Part], dim: int = 0) -> torch.Tensor:
    """Joins wrappers that form a grid, one dimension at a time."""
    if len(parts) == 1:
        return parts[0][1]
    parts = sorted(parts, key=lambda part: part[0][0][dim])
    rows = [_join(list(row), dim + 1) for _, row in itertools.groupby(parts, key=lambda part: part[0][0][dim])]
    if len(rows) == 1:
        return rows[0]
    for candidate in _concatenations(rows, dim):
        starts = itertools.accumulate((row.shape[dim] for row in rows), initial=0)
        with contextlib.suppress(Exception):
            if all(
                _same(candidate.narrow(dim, at, row.shape[dim]), row) for at, row in zip(starts, rows, strict=False)
            ):
                return candidate
    raise ValueError("no concatenation of the inner tensors slices back into the parts")


def _concatenations(rows: list[torch.Tensor], dim: int) -> Iterator[torch.Tensor]:
    """Each inner tensor may be concatenated along any of its dimensions, or be common to all rows, as a code book is.

    The caller keeps a candidate only if the class's own slicing gives the rows back.
    """
    first = rows[0]
    _, context, traceable = flatten_wrapper(first)
    inners = [flatten_wrapper(row)[0] for row in rows]
    shape = (*first.shape[:dim], sum(row.shape[dim] for row in rows), *first.shape[dim + 1 :])
    stride = torch.empty(shape, device="meta").stride()
    ways = [[*sorted(range(t.ndim), key=lambda d: d != dim), None] for t in inners[0].values()]
    for *dims, new_context in itertools.product(*ways, [context, _with_shape(context, first.shape, shape)]):
        with contextlib.suppress(Exception):
            inner = {
                name: inners[0][name] if along is None else torch.cat([each[name] for each in inners], along)
                for name, along in zip(inners[0], dims, strict=True)
            }
            candidate = _build(type(first), inner, new_context, traceable, shape, stride, first.dtype)
            if candidate.shape == shape:
                yield candidate


def _with_shape(context: Any, old: torch.Size, new: tuple[int, ...]) -> Any:
    if isinstance(context, tuple) and context == old:
        return type(context)(new)
    if type(context) in (list, tuple):
        return type(context)(_with_shape(item, old, new) for item in context)
    if type(context) is dict:
        return {name: _with_shape(item, old, new) for name, item in context.items()}
    return context


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (type(first), first.shape, first.dtype) != (type(second), second.shape, second.dtype):
        return False
    if not internals.is_wrapper(first):
        return bytes_of(first) == bytes_of(second)
    (ours, our_context, _), (theirs, their_context, _) = flatten_wrapper(first), flatten_wrapper(second)
    return our_context == their_context and all(_same(ours[name], theirs[name]) for name in ours)
