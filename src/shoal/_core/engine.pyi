"""Links, plans, messages and heartbeats. See csrc/engine/engine.h."""

from collections.abc import Sequence
from typing import Any

class Block:
    """Writable memory, aligned to 64 bytes, that holds one part of a message. It has the buffer protocol."""

    def __len__(self) -> int: ...

class Engine:
    # Messages. A port is a mailbox with a 64-bit name; 0 is the mesh's own. Messages wait in it until a thread
    # takes them. Those under 64 KiB keep their order; a larger one may be overtaken.
    def send_message(self, peer: int, port: int, head: bytes, parts: Sequence[Any] = ()) -> int:
        """Returns once the bytes are sent or copied, with the bytes still queued for that peer.

        A part is a contiguous buffer or (address, bytes). Peer 0 is this process. A message waits for its link
        to come up, and is dropped if the peer is gone.
        """
    def receive_message(self, port: int, timeout_s: float) -> tuple[int, bytes, list[Block]] | None:
        """(peer, head, parts), or None after the timeout (which may be infinite) or once the port is closed.

        The caller polls the links itself while it waits. Many threads may wait on one port. Ctrl-C ends the wait.
        """
    def close_port(self, port: int) -> None:
        """Wakes the port's waiters, and drops its messages from now on."""
    def queued_bytes(self, peer: int) -> int: ...

def call_site() -> str:
    """`file:line` of the innermost caller that is neither torch nor shoal. It takes about 0.2 µs."""

MAX_MESSAGE_BYTES: int
