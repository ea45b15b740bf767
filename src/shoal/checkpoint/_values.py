"""Plain values as JSON, so that loading them runs no code. What has no JSON form here is pickled."""

import base64
import collections
import io
import json
import math
import pathlib
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shoal._errors import CorruptCheckpoint, Error
from shoal.checkpoint._tensors import bytes_of, dtype_name, dtype_of, is_storable

_MAPPINGS: dict[type, str] = {dict: "dict", collections.OrderedDict: "ordered_dict", collections.Counter: "counter"}


def encode(value: Any) -> Any:
    """JSON's own types stand for themselves, except that an object is {tag: content}."""
    kind = type(value)
    if value is None or kind in (bool, str):
        return value
    if kind is int:
        return value if abs(value) < 1 << 53 else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is list:
        return [encode(item) for item in value]
    tag, content = _tagged(value, kind)
    return {tag: content}


def _tagged(value: Any, kind: type) -> tuple[str, Any]:
    if kind is torch.Size:
        return "size", list(value)
    if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return "tuple", encode(list(value))
    if kind in (set, frozenset):
        return kind.__name__, sorted(encode(list(value)), key=json.dumps)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind], [encode(list(pair)) for pair in value.items()]
    if kind is collections.deque:
        return "deque", [encode(list(value)), value.maxlen]
    if kind is range:
        return "range", encode([value.start, value.stop, value.step])
    if kind is complex:
        return "complex", encode([value.real, value.imag])
    if kind in (bytes, bytearray):
        return kind.__name__, _text(value)
    if kind is io.BytesIO:
        return "bytes_io", _text(value.getvalue())
    if kind is pathlib.PosixPath:
        return "path", str(value)
    if kind is torch.dtype:
        return "dtype", dtype_name(value)
    if kind is torch.device:
        return "device", str(value)
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcmMSU":
        shape = list(value.shape) if kind is np.ndarray else None
        return "numpy", [value.dtype.str, shape, _text(value.tobytes())]
    if kind is torch.Tensor and value.is_sparse:
        merged = value.coalesce()
        return "sparse", encode([merged.indices(), merged.values(), list(value.shape)])
    if kind is torch.Tensor and is_storable(value):
        return "tensor", [dtype_name(value.dtype), list(value.shape), _text(bytes_of(value))]
    return "pickle", _text(pickle.dumps(value, protocol=5))


def decode(encoded: Any, key: str, where: str, allow_pickle: bool) -> Any:
    def visit(node: Any) -> Any:
        if type(node) is list:
            return [visit(item) for item in node]
        if type(node) is not dict:
            return node
        ((tag, content),) = node.items()
        if tag == "pickle":
            return _unpickle(content, key, allow_pickle)
        return _DECODERS[tag](visit(content))

    try:
        return visit(encoded)
    except Error:
        raise
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        raise CorruptCheckpoint(f"the manifest of {where} has a bad value for key {key!r}: {error!r}") from None


def pickle_refusal(key: str) -> Error:
    return Error(
        f"key {key!r} holds a pickled object, and unpickling can run any code. "
        "If you trust the checkpoint, pass allow_pickle=True."
    )


def _unpickle(content: str, key: str, allow_pickle: bool) -> Any:
    if not allow_pickle:
        raise pickle_refusal(key)
    try:
        return pickle.loads(_bytes(content))
    except Exception as error:  # the checkpoint is sound; this program lacks a class, most likely
        raise Error(f"cannot unpickle key {key!r}: {error!r}") from error


def _text(content: bytes | memoryview) -> str:
    return base64.b64encode(content).decode()


def _bytes(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _numpy(dtype: str, shape: list[int] | None, text: str) -> Any:
    if shape is None and dtype in ("<U0", "|S0"):  # an empty text, which `frombuffer` refuses
        return np.dtype(dtype).type()
    flat = np.frombuffer(_bytes(text), np.dtype(dtype))  # refuses dtypes that hold objects
    return flat[0] if shape is None else flat.reshape(shape).copy()


def _tensor(dtype: str, shape: list[int], text: str) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype_of(dtype), device="cpu")
    bytes_of(tensor)[:] = _bytes(text)
    return tensor


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "int": lambda text: int(text, 16),
    "float": float,
    "size": torch.Size,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
    "counter": lambda pairs: collections.Counter(dict(pairs)),
    "deque": lambda parts: collections.deque(*parts),
    "range": lambda parts: range(*parts),
    "complex": lambda parts: complex(*parts),
    "bytes": _bytes,
    "bytearray": lambda text: bytearray(_bytes(text)),
    "bytes_io": lambda text: io.BytesIO(_bytes(text)),
    "path": pathlib.PosixPath,
    "dtype": dtype_of,
    "device": torch.device,
    "numpy": lambda parts: _numpy(*parts),
    "sparse": lambda parts: torch.sparse_coo_tensor(*parts, check_invariants=True),
    "tensor": lambda parts: _tensor(*parts),
}
