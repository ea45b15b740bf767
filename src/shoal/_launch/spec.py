"""The parsed command line, and this host's place in the job."""

import signal
from pathlib import Path

import msgspec

from shoal._net.records import Message

STDOUT, STDERR = 1, 2


class Binding(msgspec.Struct, frozen=True):
    cpus: list[list[int]]  # by local rank
    threads: int  # how many every rank can run without sharing a core


class Output(msgspec.Struct, frozen=True):
    shown: list[set[int]]  # by local rank: the streams that reach the console
    filters: dict[int, list[str]]  # by stream: a shown line that has one of these texts is also copied to a file
    prefix: str | None  # a template for the start of each line


class Spec(msgspec.Struct, frozen=True):
    command: list[str]  # a script, "-m" and a module, or a program; then its arguments
    python: str | None  # the interpreter, or None to run the command as it is
    ranks: int  # on this host
    min_hosts: int
    max_hosts: int
    host_index: int | None  # None lets the hub number this host
    may_be_host_0: bool  # whether a host with no number opens the hub if the address is its own
    address: str  # of the hub
    port: int  # 0 for any
    port_may_change: bool  # on one host, another port will do if this one is taken
    interface: str | None  # the ranks' SHOAL_INTERFACE, from --local-addr
    run_id: str | None
    role: str
    max_restarts: int
    min_ranks: int  # of the whole job; 0 if the first failure stops it
    join_timeout_s: float
    last_call_s: float  # how long `min_hosts` hosts wait for more
    shutdown_timeout_s: float
    stop_signals: list[signal.Signals]
    log_dir: Path | None
    output: Output
    summary: bool
    binding: Binding | None
    gpus: list[str] | None  # by local rank, under --virtual-local-rank

    @property
    def one_host(self) -> bool:
        return self.max_hosts == 1


class Assignment(Message):
    """This host's place in one attempt, as the hub decided it."""

    host_index: int
    hosts: int
    first_rank: int
    world_size: int
    restarts: int
    address: str  # the hub's numeric address, as this host reaches it
    port: int
    own_address: str  # this host's end of the route to the other hosts
    # The ranks whose --role differs from this host's: on the hosts before it, and in all.
    other_roles: tuple[int, int] = (0, 0)
    attempt: str = ""  # random, and the same on all its hosts
    hub: str = ""  # the id of the launcher that runs the hub
