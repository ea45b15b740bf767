"""Host names, with no wait that outlasts its timeout or ignores Ctrl-C."""

import contextlib
import operator
import socket
import threading

LOOPBACK = ["127.0.0.1", "::1"]


def family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def checked_port(port: int) -> int:
    if not 0 <= operator.index(port) < 1 << 16:
        raise ValueError(f"The port is {port}. It must be from 0 to 65535.")
    return int(port)


def is_literal(host: str) -> bool:
    try:
        socket.inet_pton(family(host), host)
    except OSError:
        return False
    return True


def is_loopback(host: str) -> bool:
    """By spelling alone: a name that means loopback here may mean this host's real address to others."""
    return (
        host.lower() == "localhost" or (is_literal(host) and host.startswith(("127.", "::ffff:127."))) or host == "::1"
    )


def resolve(host: str, timeout_s: float) -> list[str]:
    """The host's addresses. Raises OSError if it has none."""
    if host.lower() in ("localhost", "", "0.0.0.0", "::"):
        return LOOPBACK
    if is_literal(host):
        return [host]
    outcome: list[list[str] | OSError] = []

    def look_up() -> None:
        try:
            found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            outcome.append([socket.getnameinfo(entry[4], socket.NI_NUMERICHOST)[0] for entry in found])
        except (OSError, UnicodeError) as error:
            outcome.append(OSError(f"the name {host!r} does not resolve ({error})"))

    thread = threading.Thread(target=look_up, name="shoal-store-lookup", daemon=True)
    thread.start()
    thread.join(min(timeout_s, threading.TIMEOUT_MAX))
    if not outcome:
        raise OSError(f"the lookup of {host!r} got no answer")
    if isinstance(outcome[0], OSError):
        raise outcome[0]
    return outcome[0]


def is_this_host(host: str) -> bool:
    """Whether it is the name that this host calls itself, which needs no lookup."""
    return host.lower() == socket.gethostname().lower()


def is_elsewhere(host: str) -> bool:
    """Whether the name has addresses, and none is one of this host's."""
    try:
        found = [] if is_this_host(host) else resolve(host, 5)
    except OSError:
        return False
    for address in found:
        with contextlib.suppress(OSError), socket.socket(family(address), socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
            return False
    return bool(found)


def hang_up(connection: socket.socket) -> None:
    """Wakes a thread that waits on the socket, and leaves the closing to it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
