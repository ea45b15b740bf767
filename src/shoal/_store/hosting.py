"""A client whose own process hosts the server."""

import threading

from shoal._lifecycle import forks
from shoal._store.base import Duration, seconds
from shoal._store.client import Client
from shoal._store.server import Server


class _Tenancy:
    def __init__(self, server: Server) -> None:
        self.server = server
        self.tenants = 0


_lock = threading.RLock()
_shared: dict[int, _Tenancy] = {}  # the multi-tenant ones, by port


class Host(Client):
    """When it closes, or its process ends well, the server stays until its other clients have left."""

    _tenancy: _Tenancy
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
            tenancy = _shared.get(port) if multi_tenant else None
            if tenancy is None or tenancy.server.yields_port:
                tenancy = _Tenancy(Server(host, port, listen_fd=listen_fd))
            try:
                self = cls.of(tenancy.server, timeout_s)
            except BaseException:
                if not tenancy.tenants:
                    tenancy.server.close()
                raise
            if multi_tenant:
                _shared[self.port] = tenancy
            tenancy.tenants += 1
        self._tenancy, self._expected = tenancy, expected
        self.set_timeout(timeout_s)
        return self

    def set_timeout(self, timeout: Duration) -> None:
        super().set_timeout(timeout)
        self._tenancy.server.outstay_clients(self.timeout_s, self._expected)

    def give_up(self) -> None:
        """Closes without waiting for clients that never came."""
        self._tenancy.server.outstay_clients(self.timeout_s)
        if self._tenancy.tenants == 1:
            self._tenancy.server.close_port()  # now: the server itself stops a moment later
        self.close()

    def yield_port(self) -> None:
        """Lets a new server of this process have the port, if it asks. Present clients are still served."""
        if self._tenancy.tenants == 1 and len(self._family) == 1:
            self._tenancy.server.yields_port = True

    def _release(self) -> None:
        super()._release()
        with _lock:
            self._tenancy.tenants -= 1
            if not self._tenancy.tenants:
                self._tenancy.server.retire()


@forks.in_child
def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _shared.clear()
