"""shoal's stores as instances of `torch.distributed.Store`."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Self

import torch.distributed as dist

from shoal._lifecycle import exits
from shoal._store import base, errors, server
from shoal._store.base import Data, Duration, Key
from shoal._store.client import Client
from shoal._store.hosting import Host
from shoal._store.urls import open_url
from shoal._store.watch import Event, Watch

_DEFAULT_TIMEOUT = timedelta(seconds=base.DEFAULT_TIMEOUT_S)


class StoreError(errors.StoreError, dist.DistStoreError):
    pass


class StoreTimeout(errors.StoreTimeout, dist.DistStoreError):
    pass


class QueueEmpty(errors.QueueEmpty, dist.QueueEmptyError):
    pass


class StoreUnreachable(errors.StoreUnreachable, dist.DistNetworkError):
    pass


class ConnectTimeout(errors.ConnectTimeout, dist.DistNetworkError):
    pass


def for_torch(error: errors.StoreError) -> errors.StoreError:
    """The same error, as one that is also caught by an `except` written for torch's stores."""
    for twin in (ConnectTimeout, StoreUnreachable, QueueEmpty, StoreTimeout, StoreError):
        if isinstance(error, twin.__bases__[0]):
            break
    translated = twin(*error.args)
    translated.__dict__.update(error.__dict__)
    return translated


class _Translating:
    """Passes the errors of its block through `for_torch`."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, errors.StoreError) and not isinstance(error, dist.DistError):
            raise for_torch(error) from error.__cause__


translating = _Translating()

# torch's C++ calls a Python store without keeping it alive, so an unreferenced one is kept here until closed.
_dropped: set["TorchStore"] = set()


class TorchStore(dist.Store):
    """Any kind of shoal store, for torch. The methods are those of `base.Store`."""

    _store: base.Store

    def __init__(self, store: base.Store) -> None:
        super().__init__()
        self._store = store
        self._timeout = store.timeout
        super().set_timeout(self._timeout)
        exits.at_exit(exits.Stage.GLOO, _leave_groups)

    def _timed(self) -> base.Store:
        """The store, with this one's timeout: a PrefixStore sets that in C++, and tells Python nothing."""
        if (timeout := self.timeout) != self._timeout:  # type: ignore[attr-defined]
            self._timeout = timeout
            self._store.set_timeout(timeout)
        return self._store

    def set(self, key: Key, value: Data, *, ephemeral: bool = False) -> None:
        """Sets a key. An ephemeral one vanishes when this client closes or dies."""
        with translating:
            self._store.set(key, value, ephemeral=ephemeral)

    def get(self, key: Key) -> bytes:
        """The key's value, once it has one."""
        try:  # cheaper than `with`, which shows in a call this short
            return self._timed().get(key)
        except errors.StoreError as error:
            raise for_torch(error) from error.__cause__

    def add(self, key: Key, value: int) -> int:
        """Adds to a count that starts at zero, and returns the sum."""
        try:
            return self._store.add(key, value)
        except errors.StoreError as error:
            raise for_torch(error) from error.__cause__

    def compare_set(self, key: Key, expected_value: Data, desired_value: Data, *, ephemeral: bool = False) -> bytes:
        """Sets the key if it has the expected value, where "" matches a missing key. Returns its value."""
        with translating:
            return self._store.compare_set(key, expected_value, desired_value, ephemeral=ephemeral)

    def append(self, key: Key, value: Data) -> None:
        with translating:
            self._store.append(key, value)

    def delete_key(self, key: Key) -> bool:
        with translating:
            return self._store.delete_key(key)

    def check(self, keys: Sequence[Key]) -> bool:
        with translating:
            return self._store.check(keys)

    def wait(self, keys: Sequence[Key], timeout: Duration | None = None) -> None:
        with translating:
            self._timed().wait(keys, timeout)

    def multi_get(self, keys: Sequence[Key]) -> list[bytes]:
        with translating:
            return self._timed().multi_get(keys)

    def multi_set(self, keys: Sequence[Key], values: Sequence[Data]) -> None:
        with translating:
            self._store.multi_set(keys, values)

    def num_keys(self) -> int:
        with translating:
            return self._store.num_keys()

    def list_keys(self) -> list[str]:
        with translating:
            return self._store.list_keys()

    def queue_push(self, key: Key, value: Data) -> None:
        with translating:
            self._store.queue_push(key, value)

    def queue_pop(self, key: Key, block: bool = True) -> bytes:
        with translating:
            return self._timed().queue_pop(key, block)

    def queue_len(self, key: Key) -> int:
        with translating:
            return self._store.queue_len(key)

    def barrier(self, key: Key, world_size: int, timeout: Duration | None = None) -> None:
        with translating:
            self._timed().barrier(key, world_size, timeout)

    def watch(self, prefix: Key = "", timeout: Duration | None = None) -> "TorchWatch":
        """An iterator of (key, value) for the keys under `prefix`: those there now, then each change.

        A deletion's value is None. With a timeout, a silence that long raises `shoal.Timeout`.
        """
        with translating:
            return TorchWatch(self._store.watch(prefix, timeout))

    def set_timeout(self, timeout: Duration) -> None:
        self._store.set_timeout(timeout)
        self._timeout = self._store.timeout
        super().set_timeout(self._timeout)

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> Self:
        """The same client with a timeout of its own. The client is closed when all its clones are."""
        twin = type(self).__new__(type(self))
        with translating:
            TorchStore.__init__(twin, self._timed().clone())
        return twin

    def close(self) -> None:
        """Ends this client, and with it its ephemeral keys."""
        self._store.close()
        _dropped.discard(self)

    @property
    def host(self) -> str:
        """Of a shoal:// or etcd:// store."""
        return self._store.host  # type: ignore[attr-defined]

    @property
    def port(self) -> int:
        """Of a shoal:// or etcd:// store."""
        return self._store.port  # type: ignore[attr-defined]

    # The names by which torch's C++ looks for them.
    deleteKey = delete_key
    getNumKeys = num_keys

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # While Python finalizes, every global of this module may be None already.
        if not is_finalizing() and hasattr(self, "_store") and not self._store.is_closed:
            _dropped.add(self)
            if isinstance(self._store, Host):
                self._store.yield_port()

    def __repr__(self) -> str:
        return repr(self._store)


class TorchWatch(Iterator[Event]):
    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def __next__(self) -> Event:
        with translating:
            return next(self._watch)

    def close(self) -> None:
        """Ends the iteration, also in a thread that is waiting in it."""
        self._watch.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class TCPStore(TorchStore):
    """A store on a server that the `is_master` process hosts, with the arguments of torch's TCPStore.

    With a `world_size` and `wait_for_workers`, the host waits until that many have joined. `use_libuv` is
    accepted and has no effect.
    """

    __module__ = "shoal"

    def __init__(
        self,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        timeout: Duration = _DEFAULT_TIMEOUT,
        wait_for_workers: bool = True,
        multi_tenant: bool = False,
        master_listen_fd: int | None = None,
        use_libuv: bool = True,
    ) -> None:
        if not isinstance(host_name, str):
            raise TypeError(f"host_name is a str, not {type(host_name).__name__}.")
        if world_size == 0:
            raise ValueError("TCPStore world size cannot be 0. Give the number of clients, or None.")
        size = max(world_size or 0, 0)  # torch takes a negative one for None
        with translating:
            if is_master:
                client: Client = Host.start(
                    host_name,
                    port,
                    timeout,
                    expected=size,
                    multi_tenant=multi_tenant,
                    listen_fd=master_listen_fd,
                )
            else:
                client = Client(host_name, port, timeout)
            try:
                if size and wait_for_workers:
                    client.join(size if is_master else 0)
            except BaseException:
                client.give_up() if isinstance(client, Host) else client.close()
                raise
        super().__init__(client)
        self._use_libuv = bool(use_libuv)

    @property
    def libuvBackend(self) -> bool:
        """What `use_libuv` was, as in torch."""
        return self._use_libuv

    def clone(self) -> Self:
        twin = super().clone()
        twin._use_libuv = self._use_libuv
        return twin

    def wait(self, keys: Sequence[Key], timeout: Duration | None = None) -> None:
        # torch's TCPStore, alone among its stores, takes a zero here to mean "now".
        super().wait(keys, 1e-9 if timeout in (0, timedelta(0)) else timeout)


def open_store(url: str, timeout: Duration = _DEFAULT_TIMEOUT) -> TorchStore:
    """Opens shoal://host:port, etcd://host:port,host:port/name, file:///path, memory:// or memory://name."""
    with translating:
        return TorchStore(open_url(url, timeout))


def _leave_groups() -> None:
    """A forked child skips finalization, so gloo's peers would not see it leave while it stays to serve its store."""
    if server.will_linger() and dist.is_initialized() and dist.get_backend() == "gloo":
        dist.destroy_process_group()
        gc.collect()
