"""What to ask of the kernel about one connection."""

import contextlib
import errno
import os
import socket
import struct
from typing import NamedTuple


class Credentials(NamedTuple):
    pid: int
    user: int
    group: int


def credentials(connection: socket.socket) -> Credentials:
    """Of the process at the other end of a unix socket."""
    return Credentials(*struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)))


def tune_tcp(connection: socket.socket, silence_s: float) -> None:
    """Sends without delay, and ends the connection if the other host is silent that long.

    That host's kernel answers the probes, so a busy or suspended process is not silent.
    """
    probe_s = int(max(1, min(10, silence_s / 4)))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, probe_s)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, probe_s)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(min(silence_s * 1000, 2**31 - 1)))


def refuse_self(connection: socket.socket) -> None:
    """A try at a free local port can be given that very port, and would keep its server off it."""
    if connection.getsockname() == connection.getpeername():
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        raise ConnectionRefusedError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))


def hang_up(connection: socket.socket) -> None:
    """Wakes a thread that waits on the socket, and leaves the closing to it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
