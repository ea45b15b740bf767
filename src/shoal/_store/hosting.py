"""A client whose own process hosts the server."""

import threading

from shoal._lifecycle import forks
from shoal._store.base import Duration, seconds
from shoal._store.client import Client
from shoal._store.server import Server


class _SharedServer(Server):
    tenants = 0  # the hosts that use it


_lock = threading.RLock()
_multi_tenant: dict[int, _SharedServer] = {}  # by port


class Host(Client):
    """After `close` or a successful exit, the server keeps running until its other clients have left."""

    _server: _SharedServer
    _expected: int

    @classmethod
    def start(
        cls,
        host: str,
        port: int,
        timeout_s: Duration,
        *,
        expected: int = 0,
        multi_tenant: bool = False,
        listen_fd: int | None = None,
    ) -> "Host":
        """`expected` counts this client too. Multi-tenant hosts of one process and port share a server."""
        timeout_s = seconds(timeout_s)
        with _lock:
            server = _multi_tenant.get(port) if multi_tenant else None
            if server is None or server.yields_port:
                server = _SharedServer(host, port, listen_fd=listen_fd)
            try:
                self = cls.of(server, timeout_s)
            except BaseException:
                if not server.tenants:
                    server.close()
                raise
            if multi_tenant:
                _multi_tenant[self.port] = server
            server.tenants += 1
        self._server, self._expected = server, expected
        self.set_timeout(timeout_s)
        return self

    def set_timeout(self, timeout: Duration) -> None:
        super().set_timeout(timeout)
        self._server.linger_at_exit(self.timeout_s, self._expected)

    def give_up(self) -> None:
        """Closes without waiting for clients that never came."""
        self._server.linger_at_exit(self.timeout_s)
        if self._server.tenants == 1:
            self._server.close_port()  # now: the server itself stops a moment later
        self.close()

    def yield_port(self) -> None:
        """Lets a new server of this process have the port, if it asks. Present clients are still served."""
        if self._server.tenants == 1 and len(self._clones) == 1:
            self._server.yields_port = True

    def _release(self) -> None:
        super()._release()
        with _lock:
            self._server.tenants -= 1
            if not self._server.tenants:
                self._server.retire()


@forks.in_child
def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _multi_tenant.clear()
