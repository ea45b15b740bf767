"""The server side of torch's TCPStore protocol, for the store that a launcher offers at MASTER_PORT.

Ranks reach it with torch's own client, as they reach torchrun's. This file does not import torch.
A request is one byte that names it, then its arguments. Numbers are in the host's byte order, and a string
follows its 64-bit length.
"""

import asyncio
import struct
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable

FIRST_BYTE = b"\0"  # every client starts with the request "validate"
MAX_STRING_BYTES = 64 << 20
MAX_KEYS_PER_REQUEST = 1 << 20

_MAGIC = struct.pack("=I", 0x3C85F7CE)
_NUMBER = struct.Struct("=q")
_READY, _NOT_READY = b"\0", b"\1"
_WAIT_OVER, _WAIT_CANCELLED = b"\0", b"\1"


class BadRequest(Exception):
    pass


class AgentStore:
    def __init__(self) -> None:
        self.values: dict[bytes, bytes] = {}
        self.queues: dict[bytes, deque[bytes]] = defaultdict(deque)
        self.waiters: dict[bytes, dict[_Client, None]] = defaultdict(dict)  # in order of arrival
        self.at_barrier: dict[bytes, dict[_Client, None]] = defaultdict(dict)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serves a client, whose FIRST_BYTE has been read, until it leaves."""
        client = _Client(self, reader, writer)
        try:
            if await reader.readexactly(len(_MAGIC)) == _MAGIC:
                await client.serve()
        except (EOFError, OSError):
            pass
        finally:
            client.stop_waiting()

    def has(self, key: bytes) -> bool:
        return key in self.values or bool(self.queues.get(key))

    def set(self, key: bytes, value: bytes) -> None:
        self.values[key] = value
        for client in self.waiters.pop(key, ()):
            client.wake(key)

    def add(self, key: bytes, amount: int) -> int:
        try:
            total = int(self.values.get(key, b"0")) + amount
        except ValueError:
            raise BadRequest(f"add() on the key {key!r}, whose value is not a number") from None
        total = (total + 2**63) % 2**64 - 2**63
        self.set(key, b"%d" % total)
        return total

    def push(self, key: bytes, value: bytes) -> None:
        self.queues[key].append(value)
        if waiting := self.waiters.get(key):
            first = next(iter(waiting))
            del waiting[first]
            first.wake(key)


class _Client:
    def __init__(self, store: AgentStore, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._store = store
        self._read = reader.readexactly
        self._writer = writer
        self._awaited: set[bytes] = set()

    async def serve(self) -> None:
        requests: dict[int, Callable[[], Awaitable[bytes | None]]] = {
            1: self._set,
            2: self._compare_set,
            3: self._get,
            4: self._add,
            5: self._check,
            6: self._wait,
            7: self._num_keys,
            8: self._delete_key,
            9: self._append,
            10: self._multi_get,
            11: self._multi_set,
            12: self._cancel_wait,
            13: self._ping,
            14: self._queue_push,
            15: self._queue_pop,
            16: self._queue_len,
            17: self._list_keys,
            18: self._barrier,
        }
        while True:
            [code] = await self._read(1)
            if code not in requests:
                raise BadRequest(f"request {code}, which this version of shoal does not know")
            if reply := await requests[code]():
                self._writer.write(reply)
                await self._writer.drain()

    def wake(self, key: bytes) -> None:
        self._awaited.discard(key)
        if not self._awaited:
            self._writer.write(_WAIT_OVER)

    def stop_waiting(self) -> None:
        for key in self._awaited:
            self._store.waiters.get(key, {}).pop(self, None)
            self._store.at_barrier.get(key, {}).pop(self, None)
        self._awaited.clear()

    async def _number(self) -> int:
        return _NUMBER.unpack(await self._read(_NUMBER.size))[0]

    async def _count(self, limit: int, unit: str) -> int:
        count = await self._number()
        if not 0 <= count <= limit:
            raise BadRequest(f"{count} {unit} at once, where the limit is {limit}")
        return count

    async def _string(self) -> bytes:
        return await self._read(await self._count(MAX_STRING_BYTES, "bytes"))

    async def _keys(self) -> list[bytes]:
        return [await self._string() for _ in range(await self._count(MAX_KEYS_PER_REQUEST, "keys"))]

    async def _set(self) -> None:
        self._store.set(await self._string(), await self._string())

    async def _compare_set(self) -> bytes:
        key, expected, desired = await self._string(), await self._string(), await self._string()
        if self._store.values.get(key, b"") == expected:
            self._store.set(key, desired)
        return _string(self._store.values.get(key, expected))

    async def _get(self) -> bytes:
        return _string(self._store.values.get(await self._string(), b""))

    async def _add(self) -> bytes:
        return _NUMBER.pack(self._store.add(await self._string(), await self._number()))

    async def _check(self) -> bytes:
        return _READY if all(map(self._store.has, await self._keys())) else _NOT_READY

    async def _wait(self) -> bytes | None:
        keys = await self._keys()
        self.stop_waiting()
        self._awaited = {key for key in keys if not self._store.has(key)}
        for key in self._awaited:
            self._store.waiters[key][self] = None
        return None if self._awaited else _WAIT_OVER

    async def _cancel_wait(self) -> bytes:
        self.stop_waiting()
        return _WAIT_CANCELLED

    async def _num_keys(self) -> bytes:
        return _NUMBER.pack(len(self._store.values))

    async def _delete_key(self) -> bytes:
        return _NUMBER.pack(self._store.values.pop(await self._string(), None) is not None)

    async def _append(self) -> None:
        key, more = await self._string(), await self._string()
        self._store.set(key, self._store.values.get(key, b"") + more)

    async def _multi_get(self) -> bytes:
        return b"".join(_string(self._store.values.get(key, b"")) for key in await self._keys())

    async def _multi_set(self) -> None:
        count = await self._count(MAX_KEYS_PER_REQUEST, "keys")
        for key, value in [(await self._string(), await self._string()) for _ in range(count)]:
            self._store.set(key, value)

    async def _ping(self) -> bytes:
        return await self._read(4)

    async def _queue_push(self) -> None:
        self._store.push(await self._string(), await self._string())

    async def _queue_pop(self) -> bytes:
        queue = self._store.queues.get(await self._string())
        return _NUMBER.pack(len(queue)) + _string(queue.popleft()) if queue else _NUMBER.pack(0)

    async def _queue_len(self) -> bytes:
        return _NUMBER.pack(len(self._store.queues.get(await self._string(), ())))

    async def _list_keys(self) -> bytes:
        return _NUMBER.pack(len(self._store.values)) + b"".join(map(_string, self._store.values))

    async def _barrier(self) -> None:
        key, size = await self._string(), await self._number()
        self.stop_waiting()
        arrived = self._store.add(key, 1)
        self._awaited = {key}
        self._store.at_barrier[key][self] = None
        if arrived >= size:
            for client in self._store.at_barrier.pop(key):
                client.wake(key)


def _string(data: bytes) -> bytes:
    return _NUMBER.pack(len(data)) + data
