"""Typed records (msgspec) as JSON, and their framing on a stream: a 32-bit length, then the JSON.

msgspec checks the types. The text itself goes through `json`, because msgspec's codec refuses the lone surrogates
that undecodable file names and arguments leave in a `str`, and writes infinity as null.
"""

import json
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

_LENGTH_BYTES = 4


class Message(msgspec.Struct, tag=True):
    """A record that carries its class's name as "type", so that a reader can expect one of several."""


def encode(record: object) -> bytes:
    return json.dumps(msgspec.to_builtins(record)).encode()


def decode(data: bytes | str, kind: Any) -> Any:
    """`kind` is a type, or a union of `Message` types. Raises ValueError for anything else."""
    try:
        return convert(json.loads(data), kind)
    except RecursionError as error:
        raise ValueError(str(error)) from None


def convert(fields: Any, kind: Any) -> Any:
    """Gives a type to the part of a decoded record that was declared as `Any`."""
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def frame(record: object) -> bytes:
    data = encode(record)
    return len(data).to_bytes(_LENGTH_BYTES, "little") + data


async def read_frame(read_exactly: Callable[[int], Awaitable[bytes]], kind: Any, max_bytes: int) -> Any:
    """Raises ConnectionError for a frame that is too long, or is not a `kind`."""
    size = int.from_bytes(await read_exactly(_LENGTH_BYTES), "little")
    if size > max_bytes:
        raise ConnectionError(f"the other side announced {size} bytes")
    data = await read_exactly(size)
    try:
        return decode(data, kind)
    except ValueError as error:
        raise ConnectionError(f"the other side sent a malformed message: {error}") from None
