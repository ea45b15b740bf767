"""The hub's record of one attempt: which hosts have joined, what failed, and who is done. No I/O."""

import time
from dataclasses import asdict, dataclass
from typing import Any, Protocol

from shoal import _wording
from shoal._launch.failures import Failure, first_cause, judge
from shoal._launch.spec import Placement, Spec
from shoal._net.addresses import is_loopback
from shoal._version import __version__


class Line(Protocol):
    """The hub's end of a launcher's connection."""

    own_address: str
    peer_address: str

    def send(self, kind: str, **fields: Any) -> None: ...


@dataclass(eq=False)
class Host:
    line: Line
    name: str
    index: int | None
    ranks: int
    restarts: int
    terms: dict[str, str]
    done: bool = False

    def __str__(self) -> str:
        address = self.line.peer_address
        return self.name if is_loopback(address) else f"{self.name} at {address}"


def terms(spec: Spec) -> dict[str, str]:
    """What all the launchers of a job must agree on."""
    hosts = str(spec.min_hosts) if spec.min_hosts == spec.max_hosts else f"{spec.min_hosts}:{spec.max_hosts}"
    return {
        "shoal version": __version__,
        "--rdzv-id": spec.run_id or "unset",
        "--nnodes": hosts,
        "--max-restarts": str(spec.max_restarts),
        "--min-ranks": str(spec.min_ranks or "unset"),
    }


def pack_failure(failure: Failure) -> dict[str, Any]:
    """Hosts share no clock, so a failure travels with its age."""
    return {**asdict(failure), "at": failure.at - time.monotonic()}


def unpack_failure(fields: dict[str, Any]) -> Failure:
    return Failure(**{**fields, "at": fields["at"] + time.monotonic()})


class Roster:
    def __init__(self, spec: Spec, address: str, port: int) -> None:
        self._spec = spec
        self._address = address
        self._port = port
        self._failures: list[Failure] = []
        self._stopped = False
        self.hosts: list[Host] = []
        self.started = False
        self.ended = False

    @property
    def has_quorum(self) -> bool:
        return len(self.hosts) >= self._spec.min_hosts and any(host.index == 0 for host in self.hosts)

    def join(self, host: Host) -> bool:
        """Whether the host was let in. If not, it has been told why."""
        if refusal := self._refusal(host):
            host.line.send("refused", text=refusal)
            return False
        has_place_for_it = len(self.hosts) - self._has(0) < self._spec.max_hosts - 1 or host.index == 0
        if self.started or not has_place_for_it:
            if has_place_for_it and not self._failures and not any(other.done for other in self.hosts):
                self.fail(Failure(None, f"{host} joins the job", 0, time.monotonic()))
            host.line.send("busy", text="the job there already has its hosts")
            return False
        self.hosts.append(host)
        if len(self.hosts) == self._spec.max_hosts:
            self.start()
        else:
            self._tell_all("waiting", text=self._missing())
        return True

    def start(self) -> None:
        self.started = True
        free = (index for index in range(self._spec.max_hosts) if not self._has(index))
        for host in sorted(self.hosts, key=str):
            host.index = next(free) if host.index is None else host.index
        self.hosts.sort(key=lambda host: host.index or 0)
        # Where the hub's own name means loopback, the others' connections show its real address.
        seen = (host.line.own_address for host in self.hosts)
        public = next((address for address in seen if not is_loopback(address)), self._address)
        size, restarts = sum(host.ranks for host in self.hosts), max(host.restarts for host in self.hosts)
        first_rank = 0
        for index, host in enumerate(self.hosts):
            host.index = index
            place = Placement(index, len(self.hosts), first_rank, size, restarts, public, self._port, public)
            host.line.send("start", **asdict(place))
            first_rank += host.ranks

    def fail(self, failure: Failure, origin: Host | None = None) -> None:
        """The other hosts hear only of a failure that changes the first cause, or that brings a signal."""
        self._failures.append(failure)
        if failure.signal or first_cause(self._failures) is failure:
            self.relay(origin, "failed", **pack_failure(failure))

    def finish(self, host: Host, *, stopped: bool) -> None:
        """The host's ranks have ended: by themselves, or because they were `stopped`."""
        host.done = True
        self._stopped |= stopped
        if running := [other.index or 0 for other in self.hosts if not other.done]:
            for other in self.hosts:
                if other.done:
                    other.line.send("waiting", text=f"{_wording.numbered('host', running)} to finish")
        elif not self.ended:
            self.ended = True
            # A host that came too late to interrupt anything is no reason to run the job again.
            failures = [failure for failure in self._failures if failure.code or self._stopped]
            self._tell_all("end", **asdict(judge(failures)))

    def lose(self, host: Host, reason: str) -> None:
        if not self.started:
            self.hosts.remove(host)
            self._tell_all("waiting", text=self._missing())
        elif not host.done:
            what = f"lost the launcher of host {host.index} ({host}): {reason}"
            if self._spec.min_ranks:
                self.relay(host, "lost", host=host.index, what=what)
            else:
                self.fail(Failure(None, what, 1, time.monotonic()), origin=host)
            self.finish(host, stopped=True)

    def relay(self, origin: Host | None, kind: str, **fields: Any) -> None:
        for host in self.hosts:
            if host is not origin:
                host.line.send(kind, **fields)

    def _has(self, index: int) -> bool:
        return any(host.index == index for host in self.hosts)

    def _refusal(self, host: Host) -> str | None:
        for name, value in terms(self._spec).items():
            if host.terms.get(name) != value:
                cure = "Give each job a port of its own." if name == "--rdzv-id" else "Make them the same."
                return f"{name} is {host.terms.get(name)} on {host}, but {value} on host 0. {cure}"
        if not self.started and host.index is not None and self._has(host.index):
            holder = next(other for other in self.hosts if other.index == host.index)
            return f"both {holder} and {host} have --node-rank {host.index}. Give each host its own."
        return None

    def _missing(self) -> str:
        here, wanted = len(self.hosts), self._spec.min_hosts
        if here >= wanted:
            return f"more hosts, for {self._spec.last_call_s:g} s at most ({here} are here)"
        if any(host.index is None for host in self.hosts) or wanted < self._spec.max_hosts:
            names = ", ".join(str(host) for host in self.hosts)
            return f"{wanted - here} more of {wanted} hosts (here: {names})"
        missing = [index for index in range(wanted) if not self._has(index)]
        return f"{_wording.numbered('host', missing)} ({here} of {wanted} are here)"

    def _tell_all(self, kind: str, **fields: Any) -> None:
        self.relay(None, kind, **fields)
