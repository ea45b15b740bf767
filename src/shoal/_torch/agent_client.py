"""Patches `torch.distributed.rendezvous.TCPStore` to skip a reverse DNS lookup of the launcher's store.

The client looks up the name of the address that it connects to, only for its messages. It writes 127.0.0.1 as
::ffff:127.0.0.1, which /etc/hosts does not list, so a slow name server costs each rank seconds. The address
"::" leads to loopback as well, and glibc never looks it up.
"""

import socket
import sys
from typing import Any


def skip_name_lookup(launcher_port: int) -> None:
    """For the ranks of `shoal run` on one host, once torch is imported."""
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    store = rendezvous.TCPStore

    # The name is changed only here, after torch has used it to decide that the launcher is the host.
    def connect_without_lookup(*args: Any, **named: Any) -> Any:
        is_launcher = named.get("host_name") in ("127.0.0.1", "localhost") and named.get("port") == launcher_port
        if is_launcher and not named.get("is_master") and _reaches("::", launcher_port):
            named["host_name"] = "::"
        return store(*args, **named)

    rendezvous.TCPStore = connect_without_lookup


def _reaches(address: str, port: int) -> bool:
    """Not where IPv6 is turned off."""
    try:
        socket.create_connection((address, port), timeout=1).close()
    except OSError:
        return False
    return True
