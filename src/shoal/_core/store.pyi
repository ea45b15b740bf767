"""The store's server, and its client's round trip. See csrc/store/wire.h."""

class Server:
    """Serves from a native thread, on its own copies of two listening sockets that do not block."""

    def __init__(self, tcp_listener: int, unix_listener: int, instance: bytes, admits: int, key: bytes, /) -> None: ...
    def stop(self) -> None: ...
    def close_port(self) -> None:
        """Frees the TCP port. Connections stay, and so does the unix socket."""
    def retire(self, patience_s: float, expected: int, /) -> None:
        """Stops later: when `expected` clients have come and all have gone, or none calls for that long."""
    def retire_at_exit(self, patience_s: float, expected: int, /) -> None:
        """Has a process that exits with status 0 retire the server, and wait until it has stopped."""
    def wait(self, timeout_s: float, /) -> bool:
        """Whether the server stopped within the timeout."""

def exchange(
    socket: int,
    op: int,
    sequence: int,
    number: int,
    parts: list[bytes],
    timeout_s: float,
    patience_s: float,
    /,
) -> tuple[int, int, list[bytes]]:
    """Sends a request and returns its reply: (status, number, parts).

    The server answers a blocked request after `timeout_s`. Raises OSError if the connection fails, with ETIME
    if no byte moves for `patience_s`. The socket must block, with a short SO_RCVTIMEO and SO_SNDTIMEO.
    """
