"""Lets a program's own pickler serialize a message. What it returns is then sent as any other value is."""

from collections.abc import Callable
from typing import Any

from shoal._torch import rpc_pickler
from shoal._torch.rpc_pickler import STOCK, custom_pickler

# Returns `api._default_pickler`, which programs may assign to.
default_pickler: Callable[[], Any] = lambda: STOCK  # noqa: E731


def apply(value: object, is_request: bool) -> object:
    """The value itself if no such pickler is set, or else an object that unpickles as the value."""
    if not is_request or (pickler := default_pickler()) is STOCK:
        pickler = custom_pickler(is_request)
        if pickler is None:
            return value
    return _Serialized(*rpc_pickler.serialize(pickler, value, is_request))


class _Serialized:
    def __init__(self, body: bytes, table: list[Any]) -> None:
        self._parts = body, table

    def __reduce__(self) -> tuple[Any, ...]:
        return rpc_pickler.deserialize, self._parts
