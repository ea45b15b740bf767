"""Where torch's C++ objects keep the few fields that the native entry reads: see csrc/engine/torch_objects.h.

Asking for them through Python would cost more than a small collective does. torch promises no layout, so each offset
is measured: it is the first one at which every sample holds the value that torch itself reports. If there is none,
the function returns None, and calls take the general path.
"""

import ctypes
import functools
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_SEARCHED_BYTES = 256
_DTYPES = {torch.int16: 2, torch.int64: 4, torch.float32: 6, torch.float64: 7}  # with their numbers in C++
_RANKS = {number: number for number in (0x1234_5678_9ABC, 3)}
# For each field of the options: its C type, and values with the numbers that C++ keeps for them.
_FIELDS: dict[str, tuple[Any, dict[Any, int]]] = {
    "reduceOp": (ctypes.c_uint8, {dist.ReduceOp.MAX: 4, dist.ReduceOp.SUM: 0, dist.ReduceOp.BXOR: 7}),
    "rootRank": (ctypes.c_int64, _RANKS),
    "rootTensor": (ctypes.c_int64, _RANKS),
    "timeout": (ctypes.c_int64, {timedelta(milliseconds=count): count for count in (123_456, 7)}),
    "asyncOp": (ctypes.c_uint8, {False: 0, True: 1}),
}

Samples = Callable[[], Iterable[tuple[int, int]]]  # each an object's address, and the value that it holds


@functools.cache
def of_tensors() -> dict[str, Any] | None:
    """The arguments of `engine.TensorLayout`."""
    if (api := getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)) is None:
        return None
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        tensors = []
        for index, dtype in enumerate(_DTYPES):
            with torch.inference_mode(index % 2 == 1):
                tensors.append(torch.empty(11 + index, dtype=dtype, device="cpu"))
        storages = [tensor.untyped_storage() for tensor in tensors]
        keys = [torch._C._dispatch_keys(tensor).raw_repr() for tensor in tensors]
        word = ctypes.c_uint64
        offsets = {
            "impl": _find(word, lambda: [(id(tensor), tensor._cdata) for tensor in tensors]),
            "keys": _find(word, lambda: zip([tensor._cdata for tensor in tensors], keys, strict=True)),
            "dtype": _find(ctypes.c_uint16, lambda: [(tensor._cdata, _DTYPES[tensor.dtype]) for tensor in tensors]),
            "storage": _find(word, lambda: [(tensor._cdata, tensor.untyped_storage()._cdata) for tensor in tensors]),
            "storage_data": _find(word, lambda: [(storage._cdata, storage.data_ptr()) for storage in storages]),
            "storage_bytes": _find(word, lambda: [(storage._cdata, storage.nbytes()) for storage in storages]),
        }
    if None in offsets.values():
        return None
    return {"api": api, "types": (torch.Tensor, torch.nn.Parameter), "plain_keys": keys[:2], **offsets}


@functools.cache
def of_options(kind: type) -> dict[str, Any] | None:
    """The arguments of `engine.OptionsLayout`."""
    if type(kind).__name__ != "pybind11_type":  # whose objects begin with a pointer to their C++ value
        return None
    options, value = kind(), object.__basicsize__
    address = ctypes.c_uint64.from_address(id(options) + value).value

    def set_in_turn(name: str) -> Iterable[tuple[int, int]]:
        for given, kept in _FIELDS[name][1].items():
            setattr(options, name, given)
            yield address, kept

    names = [name for name in _FIELDS if hasattr(options, name)]
    offsets = {name: _find(_FIELDS[name][0], functools.partial(set_in_turn, name)) for name in names}
    return None if None in offsets.values() else {"type": kind, "value": value, **offsets}


def _find(c_type: Any, samples: Samples) -> int | None:
    for offset in range(0, _SEARCHED_BYTES, ctypes.sizeof(c_type)):
        if all(c_type.from_address(address + offset).value == value for address, value in samples()):
            return offset
    return None
