"""The parsed command line, and this host's place in the job."""

from pathlib import Path

import msgspec

from shoal._net.records import Message


class Binding(msgspec.Struct, frozen=True):
    cpus: list[list[int]]  # by local rank
    threads: int  # how many every rank can run without sharing a core


class Spec(msgspec.Struct, frozen=True):
    command: list[str]  # a script, "-m" and a module, or a program; then its arguments
    python: str | None  # the interpreter, or None to run the command as it is
    ranks: int  # on this host
    min_hosts: int
    max_hosts: int
    host_index: int | None  # None lets the hub number this host
    address: str  # of the hub
    port: int  # 0 for any
    port_may_change: bool  # on one host, another port will do if this one is taken
    run_id: str | None
    role: str
    max_restarts: int
    min_ranks: int  # of the whole job; 0 if the first failure stops it
    join_timeout_s: float
    last_call_s: float  # how long `min_hosts` hosts wait for more
    shutdown_timeout_s: float
    log_dir: Path | None
    shown_ranks: frozenset[int] | None  # the local ranks whose output is shown; None for all
    summary: bool
    binding: Binding | None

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
