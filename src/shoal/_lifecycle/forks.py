"""What a forked child does first: it closes its copies of shoal's sockets, then runs the `in_child` callbacks.

A socket that stayed open in a child, such as a DataLoader's worker, would hide the parent's death from its peers.
The native modules close their own descriptors before this runs (csrc/common/descriptors.h).
"""

import contextlib
import os
import socket
import threading
import weakref
from collections.abc import Callable

no_fork = threading.RLock()  # hold it while a descriptor is open that a child would not yet know to close

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_callbacks: list[Callable[[], None]] = []


def in_child(callback: Callable[[], None]) -> Callable[[], None]:
    """Has every forked child call this, to drop its parent's state. It may be used as a decorator."""
    _callbacks.append(callback)
    return callback


def new_socket(family: int) -> socket.socket:
    return close_at_fork(lambda: socket.socket(family, socket.SOCK_STREAM))


def close_at_fork(make: Callable[[], socket.socket]) -> socket.socket:
    """`make` must not block, as no thread can fork meanwhile."""
    with no_fork:
        _sockets.add(made := make())
    return made


def close(sock: socket.socket) -> None:
    """Python forgets a socket's descriptor before it closes it, and a fork in between would keep it open."""
    with no_fork:
        sock.close()


def _after_fork_in_child() -> None:
    global no_fork
    no_fork = threading.RLock()
    for inherited in list(_sockets):
        if (descriptor := inherited.detach()) >= 0:  # `close` would wait for the socket's file objects
            os.close(descriptor)
    with contextlib.ExitStack() as stack:  # one that raises does not keep the others from running
        for callback in reversed(_callbacks):
            stack.callback(callback)


os.register_at_fork(
    before=lambda: no_fork.acquire(), after_in_parent=lambda: no_fork.release(), after_in_child=_after_fork_in_child
)
