"""A client whose own process hosts the server."""

import threading

from shoal._lifecycle import forks
from shoal._store.base import Duration, seconds
from shoal._store.client import Client
from shoal._store.server import Server


class _SharedServer:
    def __init__(self, server: Server) -> None:
        self.server = server
        self.tenants = 0


_lock = threading.RLock()
_multi_tenant: dict[int, _SharedServer] = {}  # by port


class Host(Client):
    """After `close` or a successful exit, the server keeps running until its other clients have left."""

    _shared: _SharedServer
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
            shared = _multi_tenant.get(port) if multi_tenant else None
            if shared is None or shared.server.yields_port:
                shared = _SharedServer(Server(host, port, listen_fd=listen_fd))
            try:
                self = cls.of(shared.server, timeout_s)
            except BaseException:
                if not shared.tenants:
                    shared.server.close()
                raise
            if multi_tenant:
                _multi_tenant[self.port] = shared
            shared.tenants += 1
        self._shared, self._expected = shared, expected
        self.set_timeout(timeout_s)
        return self

    def set_timeout(self, timeout: Duration) -> None:
        super().set_timeout(timeout)
        self._shared.server.linger_at_exit(self.timeout_s, self._expected)

    def give_up(self) -> None:
        """Closes without waiting for clients that never came."""
        self._shared.server.linger_at_exit(self.timeout_s)
        if self._shared.tenants == 1:
            self._shared.server.close_port()  # now: the server itself stops a moment later
        self.close()

    def yield_port(self) -> None:
        """Lets a new server of this process have the port, if it asks. Present clients are still served."""
        if self._shared.tenants == 1 and len(self._clones) == 1:
            self._shared.server.yields_port = True

    def _release(self) -> None:
        super()._release()
        with _lock:
            self._shared.tenants -= 1
            if not self._shared.tenants:
                self._shared.server.retire()


@forks.in_child
def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _multi_tenant.clear()
