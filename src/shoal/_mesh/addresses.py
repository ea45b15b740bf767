"""Which of this host's addresses to advertise. The host's own name is never looked up."""

import ipaddress
import socket
from typing import Any

from shoal import _settings

LOOPBACK = ("127.0.0.1", "::1")


def store_host(store: Any) -> str | None:
    """The host of a network store, under any number of prefixes."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None)


def source_toward(host: str | None) -> str | None:
    """This host's address on its route to another. No packet is sent."""
    try:
        targets = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM) if host else []
    except OSError:
        return None
    for family, kind, _, _, target in targets:
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                return probe.getsockname()[0]
        except OSError:
            continue
    return None


def advertised(store_host: str | None) -> tuple[str, ...]:
    """Where other hosts should look for this one, best first."""
    if wanted := _settings.interface():
        interfaces = _interfaces()
        chosen = interfaces.get(wanted) or tuple(a for found in interfaces.values() for a in found if a == wanted)
        if not chosen:
            known = ", ".join(f"{name} ({' '.join(found)})" for name, found in interfaces.items() if found)
            raise ValueError(f"SHOAL_INTERFACE is {wanted!r}, but this host has {known}. Set it to one of these.")
        return chosen
    source = source_toward(store_host)
    if source and not is_loopback(source):
        return (source,)
    # The store is a file, or is on this host, so its route says nothing. Peers try each address.
    others = tuple(a for found in _interfaces().values() for a in found if not is_loopback(a))
    return others or loopback()


def loopback() -> tuple[str, ...]:
    return next(((address,) for address in LOOPBACK if source_toward(address)), LOOPBACK[:1])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def endpoint(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def _interfaces() -> dict[str, tuple[str, ...]]:
    import psutil

    def usable(entry: Any) -> bool:
        return entry.family == socket.AF_INET or (
            entry.family == socket.AF_INET6 and not ipaddress.ip_address(entry.address).is_link_local
        )

    return {
        name: tuple(entry.address for entry in entries if usable(entry))
        for name, entries in psutil.net_if_addrs().items()
    }
