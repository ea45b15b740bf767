"""Listening and connecting, for launchers and for `shoal doctor`."""

import errno
import os
import socket

from shoal._net import addresses, dialing, sockets
from shoal._net.addresses import endpoint


def listen(address: str | None, port: int) -> list[socket.socket]:
    """As `sockets.listen`, but the usual loopback address also gets the same port on IPv6's, if there is one."""
    if address not in (addresses.LOOPBACK_V4, "localhost"):
        return [sockets.listen(address, port)]
    while True:
        first = sockets.listen(addresses.LOOPBACK_V4, port)
        try:
            return [first, sockets.listen(addresses.LOOPBACK_V6, first.getsockname()[1])]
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
    with sockets.closed_on_error(socket.socket(addresses.family(address))) as connection:
        connection.setblocking(False)
        try:
            await dialing.connect(connection, address, port, timeout_s)
        except OSError as error:
            reason = os.strerror(error.errno).lower() if error.errno else error
            raise OSError(f"{endpoint(address, port)} from {source}: {reason}") from None
        return connection
