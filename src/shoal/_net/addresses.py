"""How addresses are written, which are this host's, and which of those to advertise.

The host's own name is never looked up.
"""

import ipaddress
import operator
import socket

from shoal import _settings

LOOPBACK_V4, LOOPBACK_V6 = LOOPBACK = ("127.0.0.1", "::1")


def family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_endpoint(text: str, default_port: int) -> tuple[str, int]:
    """The parts of "host", "host:port", "[v6]:port" or a bare IPv6 address."""
    host, port = text, str(default_port)
    if text.startswith("[") and "]" in text:
        host, _, rest = text[1:].partition("]")
        port = rest.removeprefix(":") if rest else port
    elif text.count(":") == 1:
        host, port = text.split(":")
    if not host or "/" in text or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"{text!r} is not HOST or HOST:PORT, such as node1:29400 or [fd00::1]:29400")
    return host, int(port)


def checked_port(port: int) -> int:
    if not 0 <= operator.index(port) < 1 << 16:
        raise ValueError(f"The port is {port}. It must be from 0 to 65535.")
    return int(port)


def plain(address: str) -> str:
    """An address as its owner knows it: a socket for both families shows IPv4 as ::ffff:a.b.c.d."""
    return address.removeprefix("::ffff:") if "." in address else address


def numeric(host: str) -> str | None:
    """The address in its usual spelling, or None for a name."""
    try:
        return str(ipaddress.ip_address(plain(host)))
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    """By spelling alone: a name that means loopback here may mean this host's real address to others."""
    address = numeric(host)
    return ipaddress.ip_address(address).is_loopback if address else host.lower() == "localhost"


def is_own(address: str) -> bool:
    """Whether a numeric address belongs to this host."""
    return is_loopback(address) or interface_name(address.partition("%")[0]) is not None


def interfaces() -> dict[str, list[str]]:
    """The addresses of each interface that has one."""
    import psutil

    families = (socket.AF_INET, socket.AF_INET6)
    found = {
        name: [entry.address.partition("%")[0] for entry in entries if entry.family in families]
        for name, entries in psutil.net_if_addrs().items()
    }
    return {name: own for name, own in found.items() if own}


def interface_name(name_or_address: str) -> str | None:
    return next((name for name, own in interfaces().items() if name_or_address in (name, *own)), None)


def source_toward(host: str | None) -> str | None:
    """This host's address on its route to another. No packet is sent."""
    try:
        targets = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM) if host else []
    except OSError:
        return None
    for target_family, kind, _, _, target in targets:
        try:
            with socket.socket(target_family, kind) as probe:
                probe.connect(target)
                return probe.getsockname()[0]
        except OSError:
            continue
    return None


def advertised(store_host: str | None) -> tuple[str, ...]:
    """Where other hosts should look for this one, best first."""
    if wanted := _settings.interface():
        return _named_by_setting(wanted)
    source = source_toward(store_host)
    if source and not is_loopback(source):
        return (source,)
    # The store is a file, or is on this host, so its route says nothing. Peers try each address.
    return outward() or loopback()


def outward() -> tuple[str, ...]:
    """This host's addresses at which another host might reach it."""
    return tuple(address for own in _dialable().values() for address in own if not is_loopback(address))


def loopback() -> tuple[str, ...]:
    """One loopback address that works here."""
    return (next(filter(source_toward, LOOPBACK), LOOPBACK_V4),)


def _named_by_setting(wanted: str) -> tuple[str, ...]:
    found = _dialable()
    if found.get(wanted):
        return found[wanted]
    if any(wanted in own for own in found.values()):
        return (wanted,)
    known = ", ".join(f"{name} ({' '.join(own)})" for name, own in found.items() if own)
    raise ValueError(f"SHOAL_INTERFACE is {wanted!r}, but this host has {known}. Set it to one of these.")


def _dialable() -> dict[str, tuple[str, ...]]:
    """Without IPv6's link-local addresses, to which a caller would have to add an interface of its own."""

    def needs_scope(address: str) -> bool:
        return family(address) == socket.AF_INET6 and ipaddress.ip_address(address).is_link_local

    return {name: tuple(one for one in own if not needs_scope(one)) for name, own in interfaces().items()}
