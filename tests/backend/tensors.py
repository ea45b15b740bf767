"""Inputs that every rank can derive for every other, and what one process makes of them."""

import functools
import math

import numpy as np
import torch
from torch.distributed import ReduceOp

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
WIDE_UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
EXACT = [torch.bool, torch.uint8, *SIGNED, *WIDE_UNSIGNED]
COMPLEX = [torch.complex64, torch.complex128]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
DTYPES = [*FLOATS, *EXACT, *COMPLEX, *FLOAT8]

FACTOR = 0.5
# torch's operator, numpy's for the unsigned types that torch only stores, and the dtypes.
OPERATORS = {
    "SUM": (torch.add, np.add, FLOATS + EXACT + COMPLEX),
    "AVG": (torch.add, None, FLOATS + COMPLEX),
    "PREMUL_SUM": (torch.add, None, FLOATS + COMPLEX),
    "PRODUCT": (torch.mul, np.multiply, FLOATS + EXACT + COMPLEX),
    "MIN": (torch.minimum, np.minimum, FLOATS + EXACT),
    "MAX": (torch.maximum, np.maximum, FLOATS + EXACT),
    "BAND": (torch.bitwise_and, np.bitwise_and, EXACT),
    "BOR": (torch.bitwise_or, np.bitwise_or, EXACT),
    "BXOR": (torch.bitwise_xor, np.bitwise_xor, EXACT),
}
REDUCTIONS = [(op, dtype) for op, (_, _, dtypes) in OPERATORS.items() for dtype in dtypes]
STRIDES = ["contiguous", "unaligned", "transposed", "column", "inner"]


def reduce_op(name, factor=FACTOR):
    return torch.distributed._make_nccl_premul_sum(factor) if name == "PREMUL_SUM" else getattr(ReduceOp, name)


def random_bits(seed, shape, dtype):
    count = math.prod(shape)
    data = np.random.default_rng(seed).integers(
        0, 2 if dtype is torch.bool else 256, (count + 1) * dtype.itemsize, np.uint8
    )
    return torch.from_numpy(data).view(dtype)[:count].view(shape)


def values(seed, shape, dtype):
    """Floats are small powers of two, whose sums and products are exact in any order."""
    if dtype in COMPLEX:
        return torch.view_as_complex(values(seed, (*shape, 2), dtype.to_real()))
    if dtype in FLOATS:
        choices = torch.tensor([-4, -2, -1, -0.5, 0.5, 1, 2, 4], dtype=dtype)
        return choices[random_bits(seed, shape, torch.uint8).int() % 8].clone()
    return random_bits(seed, shape, dtype)


def reduced(op, tensors):
    """In rank order, with 16-bit floats in float32 and rounded once."""
    ours, numpys, _ = OPERATORS[op]
    dtype = tensors[0].dtype
    if dtype in WIDE_UNSIGNED:
        return torch.from_numpy(np.asarray(functools.reduce(numpys, [tensor.numpy() for tensor in tensors])))
    if op == "PREMUL_SUM":
        tensors = [tensor * FACTOR for tensor in tensors]
    wide = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
    total = functools.reduce(ours, [tensor.to(wide) for tensor in tensors]).clone()
    if op == "AVG":
        (torch.view_as_real(total) if total.is_complex() else total).div_(len(tensors))
    return total.to(dtype)


def bits(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if bits(actual) != bits(expected):
        assert actual.dtype in FLOATS + COMPLEX, f"{actual} != {expected}"
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


class Views:
    """Makes tensors that are views into larger ones, and checks that nothing around them is written."""

    def __init__(self, strides):
        self._strides = strides
        self._made = []

    def of(self, tensor):
        shape = tuple(tensor.shape)
        outer, view = {
            "contiguous": (shape, lambda base: base),
            "unaligned": ((tensor.numel() + 2,), lambda base: base[1:-1].view(shape)),
            "transposed": (shape[::-1], lambda base: base.permute(tuple(range(len(shape)))[::-1])),
            "column": ((*shape, 3), lambda base: base[..., 1]),
            "inner": (tuple(n + 2 for n in shape), lambda base: base[(slice(1, -1),) * len(shape)]),
        }[self._strides]
        base = values(len(self._made), outer, tensor.dtype)
        self._made.append((base, base.clone(), view))
        return view(base).copy_(tensor)

    def blank(self, shape, dtype):
        return self.of(values(999, shape, dtype))

    def assert_surroundings_unchanged(self):
        for base, before, view in self._made:
            view(before).copy_(view(base))
            assert bits(base) == bits(before)
