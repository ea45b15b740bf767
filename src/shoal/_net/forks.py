"""Sockets that a forked child closes, or it would hide its parent's death."""

import os
import socket
import threading
import weakref
from collections.abc import Callable

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
no_fork = threading.RLock()  # held while a descriptor is open, and a child would not know to close it


def new_socket(family: int) -> socket.socket:
    return close_at_fork(lambda: socket.socket(family, socket.SOCK_STREAM))


def close_at_fork(make: Callable[[], socket.socket]) -> socket.socket:
    """`make` must not block, as no thread can fork meanwhile."""
    with no_fork:
        _sockets.add(made := make())
    return made


def close(sock: socket.socket) -> None:
    """A socket forgets its descriptor before it closes it, and lets other threads run in between."""
    with no_fork:
        sock.close()


def _in_child() -> None:
    global no_fork
    no_fork = threading.RLock()
    for inherited in list(_sockets):
        if (descriptor := inherited.detach()) >= 0:  # `close` would wait for the socket's file objects
            os.close(descriptor)


os.register_at_fork(
    before=lambda: no_fork.acquire(), after_in_parent=lambda: no_fork.release(), after_in_child=_in_child
)
