"""Listening and connecting, for launchers and for `shoal doctor`."""

import contextlib
import errno
import os
import socket

from shoal._net import addresses, dialing
from shoal._net.addresses import endpoint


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
