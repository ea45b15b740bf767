"""Keeps torch's store client from asking a name server about the launcher's store on this host.

The client looks up the name of the address that it connects to, only for its messages. It writes 127.0.0.1 as
::ffff:127.0.0.1, which /etc/hosts does not list, so a slow name server costs each rank seconds. The address
"::" leads to loopback as well, and glibc never looks it up.
"""

import functools
import socket
import sys
from typing import Any


def skip_name_lookup(launcher_port: int) -> None:
    """For the ranks of `shoal run` on one host, once torch is imported."""
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    create = rendezvous._create_c10d_store

    @functools.wraps(create)
    def create_without_lookup(hostname: str, port: int, *args: Any, **kwargs: Any) -> Any:
        if hostname in ("127.0.0.1", "localhost") and port == launcher_port and _reaches("::", port):
            hostname = "::"
        return create(hostname, port, *args, **kwargs)

    rendezvous._create_c10d_store = create_without_lookup


def _reaches(address: str, port: int) -> bool:
    """Not where IPv6 is turned off."""
    try:
        socket.create_connection((address, port), timeout=1).close()
    except OSError:
        return False
    return True
