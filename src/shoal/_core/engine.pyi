"""Links, plans, messages and heartbeats. See csrc/engine/engine.h."""

from collections.abc import Callable, Sequence, Sized
from typing import Any, Literal, TypeVar

_T = TypeVar("_T")

MAX_MESSAGE_BYTES: int
SHARED_CHUNK_BYTES: int  # the longest chunk that shared memory carries
BOARD_BYTES: int  # where a process writes, once, the chunks that several peers on its host read
ANY_RANK: int
# An op's outcome is PENDING, 0 for success, one of the three errors below, or a number above CLOSED that was given
# to `fail_channel` or `fail_op`.
PENDING: int
INTERRUPTED: int
OUT_OF_MEMORY: int  # an allocation failed here, which failed the op's channel; the caller must tell the peers
CLOSED: int

class Block:
    """Writable memory, aligned to 64 bytes, that holds one part of a message."""

    def __len__(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Plan:
    """A plan of shoal._collectives.plan, ready to run. `kernel` is (dtype, operator, vector path).

    The engine never reads `description`, and only hands it back in a Record. Ranks compare `signature`. The totals
    count each run as a call of this `kind` with `nbytes`.
    """

    def __init__(
        self,
        description: str,
        signature: int,
        opening: Sequence[Sequence[Any]],
        body: Sequence[Sequence[Any]],
        stride: int,
        lanes: int,
        paced: bool,
        held_bytes: int,
        kernel: tuple[str, str, str] | None,
        kind: str = "",
        nbytes: int = 0,
    ) -> None: ...

class Dtype:
    """The element type of a send or recv. The two must have the same 32-bit code. `name` is only handed back."""

    def __init__(self, name: str, code: int) -> None: ...

class Caller:
    """The site and the thread at which it is made."""

class Op:
    id: int
    type: Literal["collective", "send", "recv"]
    outcome: int
    rank: int  # of a finished recv: its sender

class Event:
    type: Literal["control", "ended", "mismatch", "attention"]
    peer: int
    op: int
    number: int
    text: bytes

class Record:
    type: Literal["collective", "send", "recv"]
    id: int
    channel: int
    number: int
    description: str  # of a collective's Plan, or the name of a send's or recv's Dtype
    site: str
    thread: str  # the name of the one that made the call
    rank: int
    tag: int
    bytes: int
    start_ns: int
    end_ns: int
    outcome: int
    idle_s: float  # since it last moved, not counting time in which this process was suspended
    waiters: list[int]  # native thread ids
    may_finish: bool  # a running collective that, so far, needs nothing more from a peer that is gone

class LineTotals:
    """See csrc/engine/totals.h."""

    site: str
    kind: str
    calls: int
    bytes: int
    waiting_ns: int
    transfer_ns: int

class Engine:
    presence_fd: int  # a memfd with this process's heartbeat counter and sleep flag, for peers on this host
    doorbell_fd: int  # an eventfd through which those peers wake this process
    events_fd: int  # readable while `take_events` has something

    def close(self) -> None: ...
    def set_crowded(self, crowded: bool) -> None:
        """Says whether this machine runs more ranks than it has cores, so that waiting threads should yield."""

    # Peers and links. Peer 0 is this process. The engine keeps copies of the descriptors.
    def add_peer(self) -> int: ...
    def attach_tcp(self, peer: int, socket: int) -> None: ...
    def attach_shared(
        self, peer: int, socket: int, memory: int, dialed: bool, presence: int, doorbell: int
    ) -> None: ...
    def disconnect(self, peer: int) -> None: ...
    def delivered(self, peer: int) -> bool:
        """Whether the peer's host has all that was sent to it."""
    def take_events(self) -> list[Event]: ...

    # Channels and ops. The caller keeps the buffers alive until the op has an outcome.
    def open_channel(self, channel: int, peers: Sequence[int], checks_lines: bool = False) -> None:
        """With `checks_lines`, a collective that the ranks call from different lines is a mismatch."""
    def close_channel(self, channel: int) -> None: ...
    def fail_channel(self, channel: int, error: int, keep_sends: bool = False) -> None:
        """With `keep_sends`, a later recv still succeeds if its send has arrived whole by now."""
    def fail_op(self, op: int, error: int) -> None: ...
    def run(self, channel: int, plan: Plan, addresses: tuple[int, ...]) -> int:
        """Runs a collective to its outcome. An exception from a signal handler fails the channel."""
    def start(self, channel: int, plan: Plan, addresses: tuple[int, ...], caller: Caller | None = None) -> Op:
        """Starts a collective. Give `caller` for one that the program asked for earlier."""
    def send(self, channel: int, rank: int, tag: int, dtype: Dtype, address: int, nbytes: int) -> Op: ...
    def recv(self, channel: int, rank: int, tag: int, dtype: Dtype, address: int, nbytes: int) -> Op: ...
    def wait(self, op: Op, timeout_s: float) -> int: ...
    def announce(self, op: Op) -> None:
        """Has `take_finished` report the end of a pending op of the native entry at once, as it does for any other."""
    def poll(self) -> None: ...
    def take_finished(self) -> list[int]:
        """Blocks for the ids of ops that ended after their start had returned, and while no thread waited."""
    def interrupt_take_finished(self) -> None: ...

    # Messages. A port is a mailbox with a 64-bit name; 0 is the mesh's own. Messages wait in it until a thread
    # takes them. Those under 32 KiB keep their order; a larger one may be overtaken.
    def send_message(self, peer: int, port: int, head: bytes, parts: Sequence[Any] = ()) -> int:
        """Returns once the bytes are sent or copied, with the bytes still queued for that peer.

        A part is a contiguous buffer or (address, bytes). A message waits for its link to come up, and is
        dropped if the peer is gone. If a queued message cannot be sent or received for lack of memory, the link
        ends at both sides with that reason, and the channels that include the peer fail with OUT_OF_MEMORY.
        """
    def receive_message(self, port: int, timeout_s: float) -> tuple[int, bytes, list[Block]] | None:
        """(peer, head, parts), or None after the timeout (which may be infinite) or once the port is closed.

        The caller polls the links itself while it waits. Many threads may wait on one port. Ctrl-C ends the wait.
        """
    def close_port(self, port: int) -> None:
        """Wakes the port's waiters, and drops its messages from now on."""
    def queued_bytes(self, peer: int) -> int: ...

    # What diagnosis reads.
    def pending(self, channel: int | None = None) -> list[Record]:
        """The ops that have no outcome yet, oldest first: all of them, or those of one channel."""
    def history(self, limit: int, channel: int | None = None) -> list[Record]:
        """The last `limit` ops of the process (2,048 at most), oldest first, or those among them of one channel."""
    def parted(self, channel: int) -> list[Record]:
        """The first collective that the ranks called from different lines, and the few after it."""
    def counts(self, channel: int) -> tuple[int, int]:
        """The collectives that have started, and those that have succeeded."""
    def silences(self) -> dict[int, float]:
        """Seconds since the last heartbeat, for each peer that has missed several."""
    def threads(self) -> list[int]:
        """The native ids of the live threads that have started or awaited an op."""
    def ops_started(self) -> int: ...
    def totals(self) -> list[LineTotals]:
        """An entry for each line, and another for each wait that has stalled."""

# The native entry: see csrc/engine/entry.h, and shoal/_torch/layout.py for the layouts.
class TensorLayout:
    def __init__(self, api: Any, types: Sequence[type], plain_keys: Sequence[int], **offsets: int) -> None: ...

class OptionsLayout:
    def __init__(self, type: type, value: int, **offsets: int) -> None: ...

class Obstacles:
    """A call takes the general path if a container has items, or a module's variable or a test's result is true."""

    def __init__(
        self,
        containers: Sequence[Sized],
        switches: Sequence[tuple[dict[str, Any], str]],
        tests: Sequence[Callable[[], object]],
    ) -> None: ...

class Recipe:
    """A buffer is a tensor's number and an offset in bytes. `outputs` are tensors' numbers, in ascending order."""

    def __init__(self, runs: Sequence[tuple[Plan, Sequence[tuple[int, int]]]], outputs: Sequence[int]) -> None: ...
    @staticmethod
    def of_transfer(is_send: bool, rank: int, dtype: Dtype) -> Recipe: ...

class Entry:
    """It keeps its pending works in `unsettled`, and calls the owner's `learn`, `error` and `on_interruption`."""

    def __init__(
        self,
        engine: Engine,
        channel: int,
        unsettled: dict[int, Any],
        owner: object,
        tensors: TensorLayout,
        for_all: Obstacles,
        for_async: Obstacles,
    ) -> None: ...

def call_method(
    form: object, data_count: int, options: OptionsLayout | None, general: Callable[..., _T]
) -> Callable[..., _T]:
    """A method that gives its call to `self.entry` if it can. Without `options`, the last argument is a tag."""

def make_work_type(base: type[_T], torchs: type) -> type[_T]:
    """The type of the entry's works. `base` derives from torch's Work, and adds only methods."""

def describe_work(work: object) -> tuple[Any, Op | None, list[Any], list[Any]]:
    """Its entry's owner, its op unless the call was blocking, the tensors that it keeps alive, and its outputs."""

def hand_work_to(work: object, general: _T) -> _T:
    """Returns the first work that it was given, which takes over."""

def general_work(work: object) -> object | None: ...
def link_bytes(ranks_on_host: int) -> int:
    """The shared memory of one link, which its two ends use in equal parts."""

def make_link_memory(ranks_on_host: int = 2) -> int:
    """A new memfd for `attach_shared`."""

def last_words(message: bytes) -> bytes:
    """A short message for port 0, to write on the socket of a link that only the peer could attach."""

def set_site_rules(is_users: Callable[[str], bool], of_caller: Callable[[], tuple[str, str, int]]) -> None:
    """Takes the functions of shoal._site. Until then, sites are empty."""

def call_site() -> str: ...
def vector_paths() -> list[str]: ...
def vector_path() -> str: ...
