"""What every kind of store shares: torch's methods, the checks of their arguments, and their errors."""

import copy
import math
import operator
import threading
import time
from abc import abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Self

from shoal._store.errors import QueueEmpty, StoreError, StoreTimeout, closed
from shoal._store.watch import Watch

MAX_KEY_BYTES = 8 << 10
MAX_VALUE_BYTES = 128 << 20
MAX_CALL_BYTES = 512 << 20
MAX_CALL_KEYS = 128 << 10
DEFAULT_TIMEOUT_S = 300.0

Key = str | bytes
Data = str | bytes | bytearray | memoryview
Duration = timedelta | float


def seconds(timeout: Duration) -> float:
    """A timeout in seconds. As in torch, zero means that there is none."""
    value = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not value >= 0:
        raise ValueError(f"The timeout is {timeout}. Give a positive one, or zero for none.")
    return value or math.inf


class Store(AbstractContextManager["Store"]):
    """A store that needs no torch. Any number of threads may use one at once."""

    max_value_bytes = MAX_VALUE_BYTES

    def __init__(self, url: str, timeout_s: Duration) -> None:
        self.url = url
        self.timeout_s = seconds(timeout_s)
        self._clones = {id(self)}  # this store and its clones, while they are open
        self._released = threading.Lock()  # acquired once, by the last clone to close
        self._closed = False

    def set(self, key: Key, value: Data, *, ephemeral: bool = False) -> None:
        """An ephemeral key vanishes when this client closes or dies."""
        self._set([self._key(key)], [self._value(value)], ephemeral)

    def get(self, key: Key) -> bytes:
        return self._get([self._key(key)], self.timeout_s)[0]

    def add(self, key: Key, value: int) -> int:
        amount = operator.index(value)
        if not -(1 << 63) <= amount < 1 << 63:
            raise ValueError(f"Cannot add {amount} to {key!r}: a store counts in 64 bits.")
        return self._add(self._key(key), amount)

    def compare_set(self, key: Key, expected_value: Data, desired_value: Data, *, ephemeral: bool = False) -> bytes:
        """The key's value afterwards or, as in torch, `expected_value` if there is no such key."""
        expected = self._value(expected_value)
        value = self._compare_set(self._key(key), expected, self._value(desired_value), ephemeral)
        return expected if value is None else value

    def append(self, key: Key, value: Data) -> None:
        self._append(self._key(key), self._value(value))

    def delete_key(self, key: Key) -> bool:
        return self._delete(self._key(key))

    def check(self, keys: Iterable[Key]) -> bool:
        return self._check(self._keys(keys))

    def wait(self, keys: Iterable[Key], timeout: Duration | None = None) -> None:
        timeout_s = self.timeout_s if timeout is None else seconds(timeout)
        self._wait(self._keys(keys), timeout_s)

    def multi_get(self, keys: Iterable[Key]) -> list[bytes]:
        return self._get(self._keys(keys), self.timeout_s)

    def multi_set(self, keys: Iterable[Key], values: Iterable[Data]) -> None:
        if isinstance(values, Key):
            raise TypeError("multi_set takes a list of values, not one value.")
        names, contents = self._keys(keys), [self._value(value) for value in values]
        if len(names) != len(contents):
            raise StoreError(f"multi_set got {len(names)} keys and {len(contents)} values. Give each key one.")
        _check_call_bytes(sum(map(len, names)) + sum(map(len, contents)))
        self._set(names, contents, False)

    def num_keys(self) -> int:
        self._check_open()
        return self._count()

    def list_keys(self) -> list[str]:
        self._check_open()
        return sorted(key.decode(errors="replace") for key in self._list())

    def queue_push(self, key: Key, value: Data) -> None:
        self._push(self._key(key), self._value(value))

    def queue_pop(self, key: Key, block: bool = True) -> bytes:
        name, timeout_s = self._key(key), self.timeout_s
        deadline = time.monotonic() + timeout_s
        # Waiting and taking are two steps, so that a wait which is interrupted has taken nothing.
        while (item := self._pop(name)) is None:
            if not block:
                raise QueueEmpty(f"The queue {key!r} is empty.")
            left_s = deadline - time.monotonic()
            if left_s <= 0 or not self._wait_item(name, left_s):
                raise StoreTimeout(f"Wait timeout after {timeout_s:g} s: the queue {key!r} of {self.url} is empty.")
        return item

    def queue_len(self, key: Key) -> int:
        return self._length(self._key(key))

    def barrier(self, key: Key, world_size: int, timeout: Duration | None = None) -> None:
        """Adds one to the key, and waits until it reaches `world_size`."""
        name, size = self._key(key), operator.index(world_size)
        timeout_s = self.timeout_s if timeout is None else seconds(timeout)
        if not 0 < size < 1 << 63:
            raise ValueError(f"The barrier {name.decode()!r} is for {size} clients. Give a world_size of 1 or more.")
        if self._add(name, 1) < size and not self._wait_count(name, size, timeout_s):
            raise StoreTimeout(
                f"Barrier timeout after {timeout_s:g} s: {self._add(name, 0)} of {size} clients "
                f"reached {name.decode()!r} in {self.url}."
            )

    def watch(self, prefix: Key = "", timeout: Duration | None = None) -> Watch:
        """Follows the keys that start with `prefix`. With a timeout, a silence that long is an error."""
        timeout_s = math.inf if timeout is None else seconds(timeout)
        watch = self._watch(self._key(prefix))
        watch.timeout_s = timeout_s
        return watch

    def set_timeout(self, timeout: Duration) -> None:
        self.timeout_s = seconds(timeout)

    @property
    def timeout(self) -> timedelta:
        return timedelta(seconds=self.timeout_s if self.timeout_s < math.inf else 0)

    @property
    def is_closed(self) -> bool:
        return self._closed

    def clone(self) -> Self:
        """The same client with a timeout of its own. The client is closed when all its clones are."""
        self._check_open()
        twin = copy.copy(self)
        self._clones.add(id(twin))
        return twin

    def close(self) -> None:
        self._closed = True
        self._clones.discard(id(self))
        if not self._clones and self._released.acquire(blocking=False):
            self._release()

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<shoal store {self.url}>"

    def _check_open(self) -> None:
        if self._closed:
            raise closed(self.url)

    def _key(self, key: Key) -> bytes:
        if self._closed:
            raise closed(self.url)
        if isinstance(key, str):
            name = key.encode()
        elif isinstance(key, bytes):
            name = key.decode().encode()
        else:
            raise TypeError(f"A store's key is a str, not {type(key).__name__}.")
        if len(name) > MAX_KEY_BYTES:
            raise ValueError(f"The key {key[:40]!r}... has {len(name):,} bytes. The limit is {MAX_KEY_BYTES:,}.")
        return name

    def _keys(self, keys: Iterable[Key]) -> list[bytes]:
        self._check_open()
        if isinstance(keys, Key):
            raise TypeError(f"This call takes a list of keys. Write [{keys!r}].")
        given: list = list(keys)
        if len(given) > MAX_CALL_KEYS:
            raise ValueError(f"This call has {len(given):,} keys. The limit is {MAX_CALL_KEYS:,}: split it.")
        try:  # the common case, without a Python call for each key
            names = list(map(str.encode, given))
        except TypeError:
            names = [self._key(key) for key in given]
        if (size := sum(map(len, names))) > MAX_KEY_BYTES:
            self._key(max(names, key=len))
            _check_call_bytes(size)
        return names

    def _value(self, value: Data) -> bytes:
        if isinstance(value, str):
            value = value.encode()
        elif not isinstance(value, bytes | bytearray | memoryview):
            raise TypeError(f"A store's value is a str or bytes, not {type(value).__name__}.")
        size = value.nbytes if isinstance(value, memoryview) else len(value)
        if size > self.max_value_bytes:
            raise ValueError(
                f"The value has {size:,} bytes, and the limit of {self.url} is {self.max_value_bytes:,}. "
                "Split it over several keys."
            )
        return bytes(value)

    # What a kind of store provides. Keys and values arrive checked.

    @abstractmethod
    def _set(self, keys: list[bytes], values: list[bytes], ephemeral: bool) -> None: ...

    @abstractmethod
    def _get(self, keys: list[bytes], timeout_s: float) -> list[bytes]:
        """Raises `errors.missing` after the timeout."""

    @abstractmethod
    def _add(self, key: bytes, amount: int) -> int: ...

    @abstractmethod
    def _compare_set(self, key: bytes, expected: bytes, desired: bytes, ephemeral: bool) -> bytes | None:
        """The key's value afterwards. An empty `expected` matches a missing key."""

    @abstractmethod
    def _append(self, key: bytes, value: bytes) -> None: ...

    @abstractmethod
    def _delete(self, key: bytes) -> bool: ...

    @abstractmethod
    def _check(self, keys: list[bytes]) -> bool:
        """As in torch, a queue with items counts as a key here and in `_wait`, and nowhere else."""

    @abstractmethod
    def _wait(self, keys: list[bytes], timeout_s: float) -> None:
        """Raises `errors.missing` after the timeout."""

    @abstractmethod
    def _wait_count(self, key: bytes, count: int, timeout_s: float) -> bool: ...

    @abstractmethod
    def _wait_item(self, key: bytes, timeout_s: float) -> bool: ...

    @abstractmethod
    def _count(self) -> int: ...

    @abstractmethod
    def _list(self) -> list[bytes]: ...

    @abstractmethod
    def _push(self, key: bytes, value: bytes) -> None: ...

    @abstractmethod
    def _pop(self, key: bytes) -> bytes | None: ...

    @abstractmethod
    def _length(self, key: bytes) -> int: ...

    @abstractmethod
    def _watch(self, prefix: bytes) -> Watch: ...

    @abstractmethod
    def _release(self) -> None: ...


def _check_call_bytes(size: int) -> None:
    if size > MAX_CALL_BYTES:
        raise ValueError(f"This call has {size:,} bytes. The limit is {MAX_CALL_BYTES:,}: split it.")
