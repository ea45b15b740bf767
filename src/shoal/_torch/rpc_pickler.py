"""torch's RPC pickler, on which programs hang their hooks. It stays torch's, so early hooks count too."""

import pickle
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

# `import torch` has loaded both, and drop-in replaces the first only after it has loaded this file.
_api: Any = sys.modules["torch.distributed.rpc.api"]
internal: Any = sys.modules["torch.distributed.rpc.internal"]

STOCK: Any = _api._internal_rpc_pickler
_stock_tensor_reducer = STOCK._tensor_reducer
_tables = internal._thread_local_tensor_tables


def reducer_for(kind: type) -> Callable[[Any], Any] | None:
    return STOCK._class_reducer_dict.get(kind) or STOCK._dispatch_table.get(kind)


def custom_pickler(is_request: bool) -> Any:
    """The pickler that must see the whole message, because a hook does more than reduce a class. Usually None."""
    if is_request and _api._default_pickler is not STOCK:
        return _api._default_pickler
    if (
        internal._internal_rpc_pickler is not STOCK
        or internal._pickler is not pickle.Pickler
        or internal._unpickler is not pickle.Unpickler
        or Tensor in STOCK._class_reducer_dict
        or STOCK._dispatch_table.get(Tensor) != _stock_tensor_reducer
    ):
        return internal._internal_rpc_pickler
    return None


def serialize(pickler: Any, value: Any, is_request: bool) -> tuple[bytes, list[Any]]:
    """The pickle, and the *table* of what travels beside it."""
    if is_request:
        function, args, kwargs = value
        value = internal.PythonUDF(function, args, kwargs or {})
    outer = vars(_tables).copy()
    try:
        return pickler.serialize(value)
    finally:  # after an error torch leaves its table behind, and `is_serializing` would stay true
        vars(_tables).clear()
        vars(_tables).update(outer)


def deserialize(body: bytes, table: list[Any]) -> Any:
    value = internal.deserialize(body, table)
    # torch returns this error. One that was sent as a value has lost its cause in the pickle.
    if isinstance(value, AttributeError) and value.__cause__:
        raise value.__cause__
    return value


def is_serializing() -> bool:
    """Whether this thread is inside the `serialize` of torch's pickler."""
    return hasattr(_tables, "send_tables")


def add_to_table(item: object) -> int:
    """While `is_serializing`. The table is meant for tensors, and carries anything."""
    _tables.send_tables.append(item)
    return len(_tables.send_tables) - 1


def from_table(place: int) -> Any:
    return _tables.recv_tables[place]
