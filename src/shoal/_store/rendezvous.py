"""What `init_process_group` does with `init_method="shoal://..."` or `"etcd://..."`."""

import contextlib
import os
import time
from datetime import timedelta
from urllib.parse import urlencode

import torch.distributed as dist

from shoal._lifecycle import forks
from shoal._net import addresses, names
from shoal._store import errors, meeting, placement, process, urls
from shoal._store.base import Store, seconds
from shoal._store.client import Client
from shoal._store.hosting import Host
from shoal._store.placement import Placement
from shoal._store.torch_store import TorchStore, translating

_ONE_TRY_S = 0.001  # a try always gets long enough for a server on this host
_FAR_TRY_S = 1.0
_LOOKUP_S = 5.0
_PORT_KEY = "shoal/store_port"

_hosts: dict[int, Host] = {}  # servers that stay for the life of this process, by the URL's port
forks.in_child(_hosts.clear)


def rendezvous(url: str, timeout: timedelta | None) -> tuple[dist.Store, int, int]:
    """(store, rank, size). The store holds nothing of earlier jobs."""
    timeout_s = seconds(dist.default_pg_timeout if timeout is None else timeout)
    if "://" not in url.partition("?")[0]:
        url = url.replace(":", "://", 1)  # torch drops the slashes of a URL with no host
    scheme, authority, path, options = urls.split(url)
    place = placement.find(_take_number(options, "rank"), _take_number(options, "world_size"))
    url = f"{scheme}://{authority or _launchers_address(scheme)}{path}"
    deadline = time.monotonic() + timeout_s
    with translating:
        while True:
            if scheme == "shoal":
                urls.check_options(url, options, "rank", "world_size")
                store: Store = _open_or_host(url, place, timeout_s)
            else:
                store = urls.open_url(f"{url}?{urlencode(options)}", timeout_s)
            try:
                prefix = "dynamic" if place.size == -1 else meeting.meet(store, place.rank, place.size)
                return dist.PrefixStore(prefix, TorchStore(store)), place.rank, place.size
            except BaseException as error:
                store.close()
                # The server may have been that of an earlier job, which has now ended.
                if not isinstance(error, errors.StoreUnreachable) or time.monotonic() > deadline:
                    raise


def _open_or_host(url: str, place: Placement, timeout_s: float) -> Client:
    _, authority, path, _ = urls.split(url)
    host, port = urls.host_and_port(authority, url)
    if path.strip("/"):
        raise ValueError(f"{urls.shown(url)} has a path. Write shoal://host:port.")
    # A job on one host needs neither the network nor a name lookup.
    nearby = addresses.LOOPBACK if place.on_one_host else []
    listen_host = "localhost" if place.on_one_host and not addresses.is_loopback(host) else host
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and os.environ.get("MASTER_PORT") == str(port):
        return _beside_launcher(host, listen_host, port, place.rank, timeout_s)
    if place.rank != 0:
        return Client(host, port, timeout_s, nearby=nearby)
    is_here = not _is_elsewhere(host)
    with contextlib.suppress(errors.ConnectTimeout):  # a store that already serves there is used as it is
        client = Client(host, port, _ONE_TRY_S if is_here else min(_FAR_TRY_S, timeout_s), nearby=nearby)
        client.set_timeout(timeout_s)
        return client
    hosting = Host.start(listen_host, port, timeout_s, multi_tenant=True)
    if is_here or place.on_one_host:
        return hosting
    # The address leads either here, through NAT, or to a store that starts late. Go where the others go.
    try:
        return Client(host, port, timeout_s)
    finally:
        _hosts[port] = hosting


def _is_elsewhere(host: str) -> bool:
    """Whether the name has addresses, and none is one of this host's."""
    try:
        return not names.is_this_host(host) and not any(map(addresses.is_own, names.resolve(host, _LOOKUP_S)))
    except OSError as error:
        process.raise_if_from_signal_handler(error)
        return False


def _beside_launcher(host: str, listen_host: str, port: int, rank: int, timeout_s: float) -> Client:
    """The launcher's own store has the port, so rank 0 takes a free one and leaves its number there."""
    deadline = time.monotonic() + timeout_s
    patience = timedelta(seconds=min(timeout_s, 1e6))
    launchers = dist.TCPStore(os.environ.get("MASTER_ADDR", host), port, timeout=patience)
    if rank == 0:
        if port not in _hosts:
            _hosts[port] = Host.start(listen_host, 0, timeout_s)
        launchers.set(_PORT_KEY, str(_hosts[port].port))
        launchers.get(_PORT_KEY)  # torch's set does not wait for an answer
        client: Client = _hosts[port].clone()
    else:
        while True:  # the number may be from before a restart, until rank 0 replaces it
            try:
                client = Client(listen_host, int(launchers.get(_PORT_KEY)), min(_FAR_TRY_S, timeout_s))
                break
            except errors.ConnectTimeout:
                if time.monotonic() > deadline:
                    raise
    client.set_timeout(timeout_s)
    return client


def _launchers_address(scheme: str) -> str:
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT", "")
    if scheme != "shoal" or not host or not port.isdecimal():
        variables = ", or set MASTER_ADDR and MASTER_PORT" if scheme == "shoal" else ""
        raise ValueError(f"The init_method has no address. Write {scheme}://host:port{variables}.")
    return addresses.endpoint(host.strip("[]"), int(port))


def _take_number(options: dict[str, str], name: str) -> int | None:
    if name not in options:
        return None
    try:
        return int(options.pop(name))
    except ValueError:
        raise ValueError(f"The init_method's {name} must be a whole number.") from None
