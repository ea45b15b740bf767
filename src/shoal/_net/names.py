"""Host names, with no wait that outlasts its timeout or ignores Ctrl-C."""

import queue
import socket
import threading
from collections.abc import Callable, Sequence

from shoal._net import addresses

Answer = list[str] | OSError


def look_up(host: str, deliver: Callable[[Answer], None]) -> None:
    """Delivers the host's numeric addresses, perhaps on a daemon thread: a dead name server delays no exit."""
    if address := addresses.numeric(host):
        return deliver([address])

    def ask() -> Answer:
        try:
            found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            return list(dict.fromkeys(socket.getnameinfo(entry[4], socket.NI_NUMERICHOST)[0] for entry in found))
        except (OSError, UnicodeError) as error:
            return OSError(f"the name {host!r} does not resolve ({error})")

    try:
        threading.Thread(target=lambda: deliver(ask()), name="shoal-lookup", daemon=True).start()
    except RuntimeError:  # Python 3.12.1 starts no thread at exit, where a background save may still need the store
        deliver(ask())


def resolve(host: str, timeout_s: float) -> Sequence[str]:
    """Where to connect to the host. Raises OSError if it has no address."""
    if host.lower() in ("localhost", "", "0.0.0.0", "::"):
        return addresses.LOOPBACK
    answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()
    look_up(host, answers.put)
    try:
        answer = answers.get(timeout=min(timeout_s, 1e9))
    except queue.Empty:
        raise OSError(f"the lookup of {host!r} got no answer") from None
    if isinstance(answer, OSError):
        raise answer
    return answer


def is_this_host(host: str) -> bool:
    """Whether it is the name that this host calls itself, which needs no lookup."""
    return host.lower() == socket.gethostname().lower()
