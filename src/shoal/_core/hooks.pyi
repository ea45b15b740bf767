"""Hooks on torch's ProcessGroup and Work, which record each call that Python makes on a watched group."""

import enum
from collections.abc import Callable
from typing import Any

class Type(enum.Enum):
    COLLECTIVE = ...
    ROOTED = ...
    TRANSFER = ...
    MONITORED_BARRIER = ...

class Call:
    backend: Backend
    kind: str
    even: bool  # all ranks must give the same size
    site: str
    thread: int  # as `threading.get_ident` gives it
    thread_name: str
    dtype: Any
    shape: tuple[int, ...] | None  # only with `checks_shapes`
    count: int  # elements
    is_readable: bool  # a collective's arguments were given as torch.distributed gives them
    number: int  # 0 for a send or recv, and for a call that has not returned
    ordinal: int  # a transfer's place among those with its peer and tag, from 1; or 0
    start_ns: int
    end_ns: int  # when `wait` returned, or 0
    peer: int  # or root: a rank in the group, or -1
    tag: int
    failed: bool

class Backend:
    """One backend of one group. A collective has the number that the flight recorder gives it."""

    transfers: int  # by how much the backend's sequence is ahead of the collectives' numbers
    hooked: int  # how many collectives have passed a hook
    entered: int  # hooked calls of any type
    in_flight: int
    def __init__(self, read_sequence: Callable[[], int] | None, counts_transfers: bool) -> None: ...
    def sequence(self) -> int: ...
    def started(self) -> int:
        """How many collectives, those of C++ too."""
    def close(self) -> None:
        """Lets go of torch's backend."""
    def compare(self, digest: bytes, /) -> tuple[int, int]:
        """The first collective of another rank's digest whose call differs, and the first whose line does, or 0."""
    def recent(self, limit: int, /) -> list[Call]:
        """Its calls among the last `limit` of this process."""
    def find(self, number: int, /) -> Call | None: ...
    def unwaited_transfers(self) -> list[Call]: ...
    def waits(self) -> list[tuple[Call, int, bool]]:
        """Each call that a thread is in or waits for, the thread, and whether that wait has its own timeout."""

def set_site_rules(is_users: Callable[[str], bool], of_caller: Callable[[], tuple[str, str, int]], /) -> None: ...
def hook_method(original: Any, kind: str, type: Type, tensor: int, peer: int, even: bool, /) -> Any:
    """What to put in the method's place in its class. `tensor` and `peer` are positions of arguments, or -1."""

def hook_wait(original: Any, /) -> Any: ...
def replace_method(original: Any, function: Callable[..., object], /) -> Any: ...
def watch(group: int, for_cpu: Backend | None, for_others: Backend | None, checks_shapes: bool) -> None:
    """`group` is the `id` of a ProcessGroup."""

def unwatch(group: int, /) -> None: ...
def take_new() -> tuple[list[tuple[Backend, bytes]], list[tuple[Call, int, int]]]:
    """Of the calls since the last time: each backend's digest, and for each line a call, their number and elements."""

def take_blocked() -> list[tuple[Call, float]]:
    """For each line of a gloo group a call, and the seconds that threads have waited for its calls since last time."""

def forget_freed_works() -> None: ...
def last_failed() -> Call | None: ...
def listen_for_abort() -> int:
    """An eventfd that rings when a C++ exception is about to abort the process. That then waits for `allow_abort`."""

def abort_message() -> bytes: ...
def allow_abort() -> None: ...
