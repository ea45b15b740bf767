"""Operations on one socket: listening, tuning, polling, and asking the kernel who is at the other end."""

import contextlib
import errno
import os
import select
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple, Protocol, TypeVar

from shoal._net import addresses

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_NOBODY = -1


class _Closable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=_Closable)


class Credentials(NamedTuple):
    pid: int
    user: int
    group: int


def listen(address: str | None, port: int) -> socket.socket:
    """A listening socket; with no address, on every address of both families."""
    if address is None and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    return socket.create_server((address or "", port), family=addresses.family(address or ""), backlog=4096)


@contextlib.contextmanager
def closed_on_error(connection: C) -> Iterator[C]:
    """For setting a connection up: it stays open only if the block succeeds."""
    try:
        yield connection
    except BaseException:
        connection.close()
        raise


def is_readable(connection: socket.socket, timeout_s: float) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(max(timeout_s, 0) * 1000))


def credentials(connection: socket.socket) -> Credentials:
    """Of the process at the other end of a unix socket."""
    return Credentials(*struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)))


def tcp_peer_user(ours: tuple[str, int], theirs: tuple[str, int]) -> int | None:
    """Who owns the other end of a connection that was accepted from this host, or None if the kernel cannot say."""
    user = _owner(theirs, ours)
    # An end that was reset is gone, though what it sent can still be read. A kernel that can say knows our end,
    # or at least its listener.
    return _NOBODY if user is None and _owner(ours, theirs) is not None else user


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


def _owner(local: tuple[str, int], remote: tuple[str, int]) -> int | None:
    """Of the TCP socket with these two ends, if the kernel reports one."""
    family = addresses.family(local[0])
    ends = [socket.inet_pton(family, address).ljust(16, b"\0") for address, _ in (local, remote)]
    query = struct.pack("=BBxxi", family, socket.IPPROTO_TCP, -1)  # struct inet_diag_req_v2, in any state
    query += struct.pack("!HH16s16sIq", local[1], remote[1], *ends, 0, -1)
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
    return user if inode else _NOBODY  # its process has closed it
