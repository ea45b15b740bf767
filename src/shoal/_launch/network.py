"""Listening and connecting, for launchers and for `shoal doctor`."""

import contextlib
import errno
import os
import socket
import struct

from shoal._net import addresses, dialing
from shoal._net.addresses import endpoint

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1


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


def listen(address: str | None, port: int) -> socket.socket:
    """A listening socket; with no address, on every address of both families."""
    if address is None and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    return socket.create_server((address or "", port), family=addresses.family(address or ""), backlog=4096)


def listen_on_loopback(port: int) -> list[socket.socket]:
    """Sockets on one port of both loopback addresses, or of IPv4's alone where there is no IPv6."""
    while True:
        first = listen(addresses.LOOPBACK_V4, port)
        try:
            return [first, listen(addresses.LOOPBACK_V6, first.getsockname()[1])]
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                return [first]
            first.close()
            if port:
                raise


async def connect(candidates: list[str], port: int, timeout_s: float) -> socket.socket:
    """To any of these addresses. The error gives both ends of each try."""
    tries = [_connect_one(address, port, timeout_s) for address in candidates]
    return await dialing.first_to_connect(tries, lambda errors: OSError("; ".join(sorted(map(str, errors)))))


def peer_user(ours: tuple[str, int], theirs: tuple[str, int]) -> int | None:
    """Who owns the other end of a TCP connection within this host, or None if the kernel cannot say."""
    family = addresses.family(ours[0])
    ends = [socket.inet_pton(family, address).ljust(16, b"\0") for address, _ in (theirs, ours)]
    query = struct.pack("=BBxxi", family, socket.IPPROTO_TCP, -1)  # struct inet_diag_req_v2, in any state
    query += struct.pack("!HH16s16sIq", theirs[1], ours[1], *ends, 0, -1)
    header = struct.pack("=IHHII", 16 + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(header + query)
            reply = kernel.recv(4096)
    except OSError:
        return None
    if struct.unpack_from("=H", reply, 4)[0] != _SOCK_DIAG_BY_FAMILY:
        return None
    user, inode = struct.unpack_from("=II", reply, 16 + 64)
    return user if inode else -1  # a socket that its process has closed belongs to nobody


async def _connect_one(address: str, port: int, timeout_s: float) -> socket.socket:
    source = addresses.source_toward(address)
    if source is None:
        raise OSError(f"no route to {endpoint(address, port)} from {', '.join(addresses.outward()) or 'loopback'}")
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.socket(addresses.family(address)))
        connection.setblocking(False)
        try:
            await dialing.connect(connection, address, port, timeout_s)
        except OSError as error:
            reason = os.strerror(error.errno).lower() if error.errno else error
            raise OSError(f"{endpoint(address, port)} from {source}: {reason}") from None
        on_failure.pop_all()
        return connection
