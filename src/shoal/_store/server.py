"""Hosts a store for `shoal://` clients. The serving itself is native: see csrc/store."""

import contextlib
import errno
import functools
import os
import socket
from collections.abc import Sequence

from shoal import _settings
from shoal._core import store as native
from shoal._lifecycle import exits, forks
from shoal._net import addresses, sockets
from shoal._store import wire
from shoal._store.errors import StoreUnreachable

_running: dict[bytes, "Server"] = {}  # by instance
forks.in_child(_running.clear)
_warned = False


class Server(contextlib.AbstractContextManager["Server"]):
    """Serves until it is closed, or its process ends.

    For a loopback `host` it listens there alone. For any other it listens on every interface, so the name
    need not resolve here. `secret` is SHOAL_SECRET by default; with none (or b""), a server on loopback
    admits its own user, and any other admits everybody. It takes over `listen_fd`, a bound socket, if given.
    """

    port: int

    def __init__(
        self, host: str = "127.0.0.1", port: int = 0, secret: bytes | None = None, *, listen_fd: int | None = None
    ) -> None:
        port = addresses.checked_port(port)
        key = (_settings.secret() if secret is None else secret) or b""
        self.host = host
        self.instance = os.urandom(16)
        self.yields_port = False  # to a new server of this process
        self._patience_s: float | None = None
        self._expected = 0
        for other in list(_running.values()):
            if other.wait(0):
                _running.pop(other.instance, None)
            elif other.yields_port and other.port == port:
                other.close_port()
        tcp = _listen(host, port) if listen_fd is None else socket.socket(fileno=listen_fd)
        with contextlib.ExitStack() as ours:  # the native side makes copies of its own
            ours.callback(forks.close, tcp)
            ours.callback(forks.close, unix := forks.new_socket(socket.AF_UNIX))
            self.address, self.port = tcp.getsockname()[:2]
            if port not in (0, self.port):
                raise ValueError(f"The listening socket is bound to port {self.port}, and the store's is {port}.")
            if key:
                admits = wire.ADMITS_SECRET
            elif addresses.is_loopback(self.address):
                admits, key = wire.ADMITS_OWN_USER, os.urandom(32)
            else:
                admits = wire.ADMITS_ANYONE
                _warn_once(self.port)
            sockets.tune_tcp(tcp, _settings.peer_timeout_s())  # accepted connections inherit it
            unix.bind(wire.unix_address(self.instance))
            for listener in (tcp, unix):
                listener.setblocking(False)
                listener.listen(1 << 16)
            self._native = native.Server(tcp.fileno(), unix.fileno(), self.instance, admits, key)
        _running[self.instance] = self
        exits.at_exit(exits.Stage.SERVERS, _wait_for_clients)

    def close(self) -> None:
        """Stops at once, whoever is connected."""
        self._native.stop()
        _running.pop(self.instance, None)

    def close_port(self) -> None:
        self._native.close_port()

    def linger_at_exit(self, patience_s: float, expected: int = 0) -> None:
        """Makes a successful exit wait until `expected` clients have come and all have left.

        It gives up when none has called for `patience_s`.
        """
        self._patience_s, self._expected = patience_s, expected
        self._native.retire_at_exit(patience_s, expected)

    def retire(self) -> None:
        """Has the server stop in the background, under the conditions given to `linger_at_exit`."""
        self.yields_port = True
        self._native.retire(self._patience_s or 0, self._expected)

    def wait(self, timeout_s: float) -> bool:
        """Whether the server has stopped, or does within the timeout."""
        return self._native.wait(timeout_s)

    def __exit__(self, *_: object) -> None:
        self.close()


def _listen(host: str, port: int) -> socket.socket:
    candidates: Sequence[str | None] = [None]  # every interface
    if addresses.is_loopback(host):
        candidates = [numeric] if (numeric := addresses.numeric(host)) else addresses.LOOPBACK
    for address in candidates:
        try:
            return forks.close_at_fork(functools.partial(sockets.listen, address, port))
        except OSError as error:
            failure = error
            if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                break
    raise StoreUnreachable(
        f"Cannot host a store at {addresses.endpoint(host, port)}: {os.strerror(failure.errno or 0).lower()}. "
        f"Choose another port, or see who has this one with `ss -ltnp 'sport = {port}'`."
    ) from failure


def _warn_once(port: int) -> None:
    global _warned
    if not _warned:
        import logging  # here, as few servers need it

        _warned = True
        logging.getLogger("shoal").warning(
            "The store on port %d admits anybody who can reach this host. "
            "Set SHOAL_SECRET to the same value on every host to admit only your job.",
            port,
        )


def will_linger() -> bool:
    return any(server._patience_s is not None and not server.wait(0) for server in _running.values())


def _wait_for_clients() -> None:
    servers = [server for server in _running.values() if server._patience_s is not None]
    for server in servers:
        server.retire()
    for server in servers:
        while not server.wait(0.1):
            pass
