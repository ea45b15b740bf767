"""The server side of torch's TCPStore protocol, for the store that a launcher offers at MASTER_PORT.

Ranks reach it with torch's own client, as they reach the store of torchrun's agent. A request is one byte that names
it, then its arguments. Numbers are in the host's byte order, and a string follows its 64-bit length.
"""

import asyncio
import struct
from collections import defaultdict, deque

FIRST_BYTE = b"\0"  # every client starts with the request "validate"
MAX_STRING_BYTES = 64 << 20
MAX_KEYS_PER_REQUEST = 1 << 20

# By code, from 1, as in QueryType of torch's TCPStoreBackend.hpp.
_REQUESTS = (
    *("set", "compare_set", "get", "add", "check", "wait", "num_keys", "delete_key", "append", "multi_get"),
    *("multi_set", "cancel_wait", "ping", "queue_push", "queue_pop", "queue_len", "list_keys", "barrier"),
)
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
        self.waiters: dict[bytes, dict[StoreConnection, None]] = defaultdict(dict)  # in order of arrival
        self.at_barrier: dict[bytes, dict[StoreConnection, None]] = defaultdict(dict)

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


class StoreConnection:
    def __init__(self, store: AgentStore, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._store = store
        self._read = reader.readexactly
        self._writer = writer
        self._awaited: set[bytes] = set()

    async def serve(self) -> None:
        """Serves a client whose FIRST_BYTE has been read. Raises EOFError or OSError when it leaves."""
        if await self._read(len(_MAGIC)) != _MAGIC:
            return
        try:
            while True:
                [code] = await self._read(1)
                if not 1 <= code <= len(_REQUESTS):
                    raise BadRequest(f"request {code}, which this version of shoal does not know")
                if reply := await self._handle(_REQUESTS[code - 1]):
                    self._writer.write(reply)
                    await self._writer.drain()
        finally:
            self._stop_waiting()

    def wake(self, key: bytes) -> None:
        self._awaited.discard(key)
        if not self._awaited:
            self._writer.write(_WAIT_OVER)

    def _stop_waiting(self) -> None:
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

    async def _handle(self, request: str) -> bytes | None:
        """Reads the request's arguments, and returns its reply if it has one now."""
        store, values = self._store, self._store.values
        match request:
            case "set":
                store.set(await self._string(), await self._string())
            case "compare_set":
                key, expected, desired = await self._string(), await self._string(), await self._string()
                if values.get(key, b"") == expected:
                    store.set(key, desired)
                return _string(values.get(key, expected))
            case "get":
                return _string(values.get(await self._string(), b""))
            case "add":
                return _NUMBER.pack(store.add(await self._string(), await self._number()))
            case "check":
                return _READY if all(map(store.has, await self._keys())) else _NOT_READY
            case "wait":
                return self._wait(await self._keys())
            case "num_keys":
                return _NUMBER.pack(len(values))
            case "delete_key":
                return _NUMBER.pack(values.pop(await self._string(), None) is not None)
            case "append":
                key, more = await self._string(), await self._string()
                store.set(key, values.get(key, b"") + more)
            case "multi_get":
                return b"".join(_string(values.get(key, b"")) for key in await self._keys())
            case "multi_set":
                count = await self._count(MAX_KEYS_PER_REQUEST, "keys")
                for key, value in [(await self._string(), await self._string()) for _ in range(count)]:
                    store.set(key, value)
            case "cancel_wait":
                self._stop_waiting()
                return _WAIT_CANCELLED
            case "ping":
                return await self._read(4)
            case "queue_push":
                store.push(await self._string(), await self._string())
            case "queue_pop":
                queue = store.queues.get(await self._string())
                return _NUMBER.pack(len(queue)) + _string(queue.popleft()) if queue else _NUMBER.pack(0)
            case "queue_len":
                return _NUMBER.pack(len(store.queues.get(await self._string(), ())))
            case "list_keys":
                return _NUMBER.pack(len(values)) + b"".join(map(_string, values))
            case "barrier":
                self._barrier(await self._string(), await self._number())
        return None

    def _wait(self, keys: list[bytes]) -> bytes | None:
        self._stop_waiting()
        self._awaited = {key for key in keys if not self._store.has(key)}
        for key in self._awaited:
            self._store.waiters[key][self] = None
        return None if self._awaited else _WAIT_OVER

    def _barrier(self, key: bytes, size: int) -> None:
        self._stop_waiting()
        arrived = self._store.add(key, 1)
        self._awaited = {key}
        self._store.at_barrier[key][self] = None
        if arrived >= size:
            for client in self._store.at_barrier.pop(key):
                client.wake(key)


def _string(data: bytes) -> bytes:
    return _NUMBER.pack(len(data)) + data
