"""Plain values as JSON, so that loading them runs no code. What has no JSON form here is pickled."""

import base64
import collections
import dataclasses
import enum
import io
import json
import math
import operator
import pathlib
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from shoal._errors import CorruptCheckpoint, Error
from shoal._torch import checkpoint as internals
from shoal.checkpoint import _classes
from shoal.checkpoint._tensors import bytes_of, dtype_name, dtype_of

_MAPPINGS: dict[type, str] = {dict: "dict", collections.OrderedDict: "ordered_dict", collections.Counter: "counter"}
_INTEGERS = {dtype.itemsize: dtype for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)}
_CONSTANTS = (torch.qscheme, torch.layout, torch.memory_format)
_UNINITIALIZED: tuple[Any, Any] = (nn.UninitializedBuffer, nn.UninitializedParameter)


def encode(value: Any, records: bool = False) -> Any:
    """JSON's own types stand for themselves, except that an object is {tag: content}.

    With `records`, enums and dataclasses are stored by the name of their class, as a tensor subclass's context needs.
    """
    kind = type(value)
    if value is None or kind in (bool, str):
        return value
    if kind is int:
        return value if abs(value) < 1 << 53 else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is list:
        return [encode(item, records) for item in value]
    tagged = _tagged(value, kind) or (_record(value) if records else None)
    tag, content = tagged or ("pickle", _text(_pickled(value)))
    if tag in ("set", "frozenset"):
        return {tag: sorted(encode(content, records), key=json.dumps)}
    return {tag: encode(content, records)}


def _tagged(value: Any, kind: type) -> tuple[str, Any] | None:
    """The tag, and the content still to be encoded."""
    if kind is torch.Size:
        return "size", list(value)
    if kind in (tuple, set, frozenset):
        return kind.__name__, list(value)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind], [list(pair) for pair in value.items()]
    if kind is collections.deque:
        return "deque", [list(value), value.maxlen]
    if kind is range:
        return "range", [value.start, value.stop, value.step]
    if kind is complex:
        return "complex", [value.real, value.imag]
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
    if kind in _CONSTANTS:
        return "constant", str(value).removeprefix("torch.")
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcmMSU":
        shape = list(value.shape) if kind is np.ndarray else None
        return "numpy", [value.dtype.str, shape, _text(value.tobytes())]
    if isinstance(value, torch.Tensor):
        return _tagged_tensor(value, kind)
    if isinstance(value, tuple) and (hasattr(kind, "_fields") or hasattr(kind, "n_sequence_fields")):
        return "instance", [_classes.describe(value), tuple(value)]
    if isinstance(value, dict | collections.UserDict) and (description := _classes.describe(value)):
        return None if description[1] is None else ("instance", [description, dict(value.items())])
    return None


def _tagged_tensor(value: torch.Tensor, kind: type) -> tuple[str, Any] | None:
    if kind in _UNINITIALIZED:
        return "uninitialized", [kind is nn.UninitializedParameter, value.dtype]
    if kind is nn.Parameter:
        return "instance", [_classes.describe(value), value.detach()]
    if value.is_nested:
        return "nested", [value.layout, [part.detach() for part in value.unbind()]]
    if kind is not torch.Tensor or value.is_meta:
        return None
    if value.is_sparse:
        merged = value.coalesce()
        return "sparse", [merged.indices(), merged.values(), list(value.shape)]
    if value.layout in (torch.sparse_csr, torch.sparse_bsr):
        return "compressed", [value.layout, value.crow_indices(), value.col_indices(), value.values(), value.shape]
    if value.layout in (torch.sparse_csc, torch.sparse_bsc):
        return "compressed", [value.layout, value.ccol_indices(), value.row_indices(), value.values(), value.shape]
    if value.is_quantized:
        return "quantized", internals.quantized_parts(value)
    if value.layout is torch.strided:
        return "tensor", [dtype_name(value.dtype), list(value.shape), _text(bytes_of(value))]
    return None


def _record(value: Any) -> tuple[str, Any] | None:
    if isinstance(value, enum.Enum) and value.name in type(value).__members__:
        return "enum", [_classes.name_of(type(value)), value.name]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return "dataclass", [_classes.name_of(type(value)), _classes.attributes_of(value)]
    return None


class _Pickler(pickle.Pickler):
    has_finalizers = False

    def reducer_override(self, value: Any) -> Any:
        self.has_finalizers |= hasattr(type(value), "__del__")
        if type(value) is not torch.Tensor or value.layout is not torch.strided or internals.unpickles(value.dtype):
            return NotImplemented
        return operator.methodcaller("view", value.dtype), (value.detach().view(_INTEGERS[value.itemsize]),)


def _pickled(value: Any) -> bytes:
    (pickler := _Pickler(content := io.BytesIO(), protocol=5)).dump(value)
    if not pickler.has_finalizers:  # a trial copy's would release what the original still holds
        try:
            pickle.loads(content.getbuffer())
        except Exception as error:
            raise pickle.PicklingError(f"its pickle would not load ({error!r})") from error
    return content.getvalue()


def decode(encoded: Any, key: str, where: str, allow_pickle: bool, records: bool = False) -> Any:
    restorer = _classes.Restorer()

    def visit(node: Any) -> Any:
        if type(node) is list:
            return [visit(item) for item in node]
        if type(node) is not dict:
            return node
        ((tag, content),) = node.items()
        if tag == "pickle":
            return _unpickle(content, key, allow_pickle)
        if tag == "instance":
            return restorer.restore(visit(content[1]), content[0], None, key)
        if records and tag in ("enum", "dataclass"):
            name, fields = visit(content)
            return _from_record(tag, name, fields, key)
        return (_DECODERS.get(tag) or _VERSION_2_DECODERS[tag])(visit(content))

    try:
        return visit(encoded)
    except Error:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise CorruptCheckpoint(f"the manifest of {where} has a bad value for key {key!r}: {error!r}") from None


def _from_record(tag: str, name: str, fields: Any, key: str) -> Any:
    kind: Any = _classes.require(name, enum.Enum if tag == "enum" else object, key)
    if tag == "enum":
        return kind[fields]
    if not dataclasses.is_dataclass(kind):
        raise TypeError(f"{name} is not a dataclass")
    record = object.__new__(kind)  # type: ignore[arg-type]
    _classes.set_attributes(record, fields)
    return record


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


def _constant(name: str) -> Any:
    if type(constant := vars(torch)[name]) not in _CONSTANTS:
        raise TypeError(f"torch.{name} is not a constant")
    return constant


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
_VERSION_2_DECODERS: dict[str, Callable[[Any], Any]] = {
    "constant": _constant,
    "compressed": lambda parts: torch.sparse_compressed_tensor(*parts[1:], layout=parts[0], check_invariants=True),
    "nested": lambda parts: torch.nested.nested_tensor(parts[1], layout=parts[0]),
    "quantized": lambda parts: internals.quantized_tensor(*parts),
    "uninitialized": lambda parts: _UNINITIALIZED[parts[0]](dtype=parts[1]),
}
