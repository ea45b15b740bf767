"""Splits a value into a pickle and its *attachments*: the tensors, RRefs and large buffers inside it.

Each attachment leaves the pickle as an out-of-band buffer would. `pickle.loads(body, buffers=attachments)`
puts back whatever objects it is given, so the receiver builds them first and needs no unpickler of its own.
"""

import pickle
import types
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from shoal._torch import rpc as torch_rpc
from shoal._torch.rpc_pickler import reducer_for
from shoal.rpc._pickling import PROTOCOL, CodePickler
from shoal.rpc._references import Reference
from shoal.rpc._tensors import is_attachable

_ATOMS = frozenset((type(None), bool, int, float, str))
_MIN_BUFFER_BYTES = 1024  # smaller ones are cheaper inside the pickle
_MAX_REUSE_BYTES = 4096  # a pickler's memo never shrinks, and clearing it costs its size
_MARKER = pickle.PickleBuffer(bytearray(1))
_SPECIAL_TYPES = (Tensor, Reference, torch.jit.ScriptFunction)
_JUST_AN_ATTACHMENT = pickle.dumps(_MARKER, PROTOCOL, buffer_callback=lambda _: False)

Split = tuple[bytes, list[Any], list[Tensor]]  # the pickle, its attachments, and the tensors that stay inside it


def split(value: object) -> Split:
    kind = type(value)
    if kind in _ATOMS:
        return pickle.dumps(value, PROTOCOL), [], []
    if kind is Tensor and is_attachable(value):  # type: ignore[arg-type]
        return _JUST_AN_ATTACHMENT, [value], []
    try:
        splitter = _spare.pop()
    except IndexError:
        splitter = _Splitter()
    try:
        result = splitter.split(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        pass  # perhaps a lambda; if not, the slower pickler raises it again
    else:
        if len(result[0]) <= _MAX_REUSE_BYTES:
            _spare.append(splitter)
        return result
    return _CodeSplitter().split(value)


class _Splitting:
    def __init__(self) -> None:
        # The pickler is given nothing that refers back to it, or only the garbage collector could free it.
        chunks: list[Any] = []
        attachments: list[Any] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if buffer is _MARKER:
                return False
            if buffer.raw().nbytes < _MIN_BUFFER_BYTES:
                return True
            attachments.append(buffer)
            return False

        self._chunks, self._attachments = chunks, attachments
        self._pickled_tensors: list[Tensor] = []
        file = types.SimpleNamespace(write=chunks.append)
        super().__init__(file, PROTOCOL, buffer_callback=stays_inside)  # type: ignore[call-arg]

    def split(self: Any, value: object) -> Split:
        self.dump(value)
        self.clear_memo()
        result = b"".join(self._chunks), self._attachments.copy(), self._pickled_tensors
        self._chunks.clear()
        self._attachments.clear()
        self._pickled_tensors = []
        return result

    def _reduce(self, obj: Any) -> Any:
        kind = type(obj)
        # torch's reducers for these two fill a table that only its own pickler has.
        if kind is not Tensor and not issubclass(kind, Reference) and (reducer := reducer_for(kind)):
            return reducer(obj)
        if kind is Tensor or kind is Parameter:
            if not is_attachable(obj):
                return self._leave_in_pickle(obj)
        elif isinstance(obj, Tensor):
            return torch_rpc.reduce_subclass(obj) if torch_rpc.is_thin_subclass(kind) else self._leave_in_pickle(obj)
        elif not isinstance(obj, Reference):
            raise TypeError(
                f"{obj.name} is a TorchScript function, which shoal's RPC does not send. Remove "
                "`torch.jit.script`, or call it from a plain function."
            )
        self._attachments.append(obj)
        if kind is Parameter and vars(obj):
            return _attached, (_MARKER,), vars(obj), None, None, _set_attributes
        return _attached, (_MARKER,)

    def _leave_in_pickle(self, tensor: Tensor) -> Any:
        """Leaves it to torch's own pickling."""
        self._pickled_tensors.append(tensor)
        return NotImplemented


class _Splitter(_Splitting, pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is types.FunctionType or kind is type:
            return NotImplemented
        if issubclass(kind, _SPECIAL_TYPES):
            return self._reduce(obj)
        return reducer(obj) if (reducer := reducer_for(kind)) else NotImplemented


class _CodeSplitter(_Splitting, CodePickler):
    def reducer_override(self, obj: Any) -> Any:
        if issubclass(type(obj), _SPECIAL_TYPES):
            return self._reduce(obj)
        return reducer(obj) if (reducer := reducer_for(type(obj))) else super().reducer_override(obj)


_spare: list[_Splitter] = []


def _attached(attachment: Any) -> Any:
    return attachment


def _set_attributes(parameter: Tensor, attributes: dict[str, Any]) -> None:
    vars(parameter).update(attributes)
