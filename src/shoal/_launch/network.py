"""Addresses, listening and connecting, for launchers and for `shoal doctor`."""

import asyncio
import contextlib
import errno
import ipaddress
import os
import socket
import struct
import threading

from shoal._mesh.addresses import endpoint, is_loopback, source_toward

LOOPBACK = "127.0.0.1"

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


def plain(address: str) -> str:
    """An address as its owner knows it: a socket for both families shows IPv4 as ::ffff:a.b.c.d."""
    return address.removeprefix("::ffff:") if "." in address else address


def is_own(address: str) -> bool:
    """Whether a numeric address belongs to this host."""
    return is_loopback(address) or interface_name(address) is not None


def interfaces() -> dict[str, list[str]]:
    """The addresses of each interface that has one."""
    import psutil

    families = (socket.AF_INET, socket.AF_INET6)
    found = {
        name: [entry.address.partition("%")[0] for entry in entries if entry.family in families]
        for name, entries in psutil.net_if_addrs().items()
    }
    return {name: addresses for name, addresses in found.items() if addresses}


def interface_name(name_or_address: str) -> str | None:
    return next((name for name, own in interfaces().items() if name_or_address in (name, *own)), None)


def listen(address: str | None, port: int) -> socket.socket:
    """A listening socket; with no address, on every address of both families."""
    if address is None and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    return socket.create_server((address or "", port), family=_family(address or ""), backlog=4096)


def listen_on_loopback(port: int) -> list[socket.socket]:
    """Sockets on one port of both loopback addresses, or of IPv4's alone where there is no IPv6."""
    while True:
        first = listen(LOOPBACK, port)
        try:
            return [first, listen("::1", first.getsockname()[1])]
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                return [first]
            first.close()
            if port:
                raise


async def resolve(host: str) -> list[str]:
    """A name's numeric addresses. The lookup runs on a daemon thread: a dead name server delays no exit."""
    with contextlib.suppress(ValueError):
        return [str(ipaddress.ip_address(host))]
    loop = asyncio.get_running_loop()
    answers: asyncio.Queue[list[str] | OSError] = asyncio.Queue()

    def look_up() -> None:
        answer: list[str] | OSError
        try:
            answer = [str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
        except (OSError, UnicodeError):
            answer = OSError(f"the name {host} does not resolve")
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(answers.put_nowait, answer)

    threading.Thread(target=look_up, daemon=True).start()
    answer = await answers.get()
    if isinstance(answer, OSError):
        raise answer
    return list(dict.fromkeys(answer))


async def connect(addresses: list[str], port: int, timeout_s: float) -> socket.socket:
    """Tries all the addresses at once, since any may be a dead end. The error gives both ends of each try."""
    tries = [asyncio.ensure_future(_connect_one(address, port, timeout_s)) for address in addresses]
    winner, errors = None, []
    try:
        for finished in asyncio.as_completed(tries):
            try:
                winner = await finished
                return winner
            except OSError as error:
                errors.append(str(error))
        raise OSError("; ".join(sorted(errors)))
    finally:
        for attempt in tries:
            connected = not (attempt.cancel() or attempt.cancelled() or attempt.exception())
            if connected and attempt.result() is not winner:
                attempt.result().close()


def end_when_silent(connection: socket.socket, timeout_s: float) -> None:
    """The peer's kernel answers these probes, so a busy or suspended launcher does not count as lost."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    probe_s = int(max(1, min(10, timeout_s / 4)))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, probe_s)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, probe_s)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(min(timeout_s * 1000, 2**31 - 1)))


def peer_user(ours: tuple[str, int], theirs: tuple[str, int]) -> int | None:
    """Who owns the other end of a TCP connection within this host, or None if the kernel cannot say."""
    family = _family(ours[0])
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
    source = source_toward(address)
    if source is None:
        own = [one for listed in interfaces().values() for one in listed if not is_loopback(one)]
        raise OSError(f"no route to {endpoint(address, port)} from {', '.join(own) or 'loopback'}")
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.socket(_family(address)))
        connection.setblocking(False)
        try:
            async with asyncio.timeout(timeout_s):
                await asyncio.get_running_loop().sock_connect(connection, (address, port))
            if connection.getsockname() == connection.getpeername():  # TCP allows it where nothing listens
                raise ConnectionRefusedError(errno.ECONNREFUSED, "")
        except OSError as error:
            reason = os.strerror(error.errno).lower() if error.errno else "no answer"
            raise OSError(f"{endpoint(address, port)} from {source}: {reason}") from None
        on_failure.pop_all()
        return connection


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
