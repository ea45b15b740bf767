"""The hub's record of one attempt: which hosts have joined, what failed, and who is done."""

from shoal import _wording
from shoal._diagnosis import summary
from shoal._launch.control import ControlConnection
from shoal._launch.failures import Failure, first_cause, summarize
from shoal._launch.messages import Failed, HostLost, Join, Rejected, Waiting
from shoal._launch.spec import Assignment, Spec
from shoal._net.addresses import is_loopback
from shoal._version import __version__


class Host:
    """A launcher that has asked to join."""

    def __init__(self, control: ControlConnection, request: Join) -> None:
        self.control = control
        self.request = request
        self.index = request.index
        self.done = False

    def __str__(self) -> str:
        address = self.control.peer_address
        return self.request.name if is_loopback(address) else f"{self.request.name} at {address}"


def terms(spec: Spec) -> dict[str, str]:
    """What all the launchers of a job must agree on."""
    hosts = str(spec.min_hosts) if spec.min_hosts == spec.max_hosts else f"{spec.min_hosts}:{spec.max_hosts}"
    return {
        "shoal version": __version__,
        "--rdzv-id": spec.run_id or "unset",
        "--nnodes": hosts,
        "--max-restarts": str(spec.max_restarts),
        "--min-ranks": str(spec.min_ranks or "unset"),
        "--summary": "set" if spec.summary else "unset",
    }


class HubState:
    def __init__(self, spec: Spec, address: str, port: int) -> None:
        self._spec = spec
        self._address = address
        self._port = port
        self._failures: list[Failure] = []
        self._stopped = False
        self.hosts: list[Host] = []
        self.summaries: list[summary.RankSummary] = []
        self.started = False
        self.ended = False

    @property
    def has_quorum(self) -> bool:
        return len(self.hosts) >= self._spec.min_hosts and self._has(0)

    def join(self, host: Host) -> bool:
        """Whether the host was let in. If not, it has been told why."""
        if refusal := self._refusal(host):
            host.control.send(Rejected(refusal))
            return False
        has_room = len(self.hosts) - self._has(0) < self._spec.max_hosts - 1 or host.index == 0
        if self.started or not has_room:
            if has_room and not self._failures and not any(other.done for other in self.hosts):
                self.fail(Failure(f"{host} joins the job", code=0))
            host.control.send(Rejected("the job there already has its hosts", retry=True))
            return False
        self.hosts.append(host)
        if len(self.hosts) == self._spec.max_hosts:
            self.start()
        else:
            self.broadcast(Waiting(self._missing()))
        return True

    def start(self) -> None:
        self.started = True
        free = (index for index in range(self._spec.max_hosts) if not self._has(index))
        for host in sorted(self.hosts, key=str):
            host.index = next(free) if host.index is None else host.index
        self.hosts.sort(key=lambda host: host.index or 0)
        # The hub's name may resolve to loopback here. The other hosts' connections show its real address.
        seen = (host.control.own_address for host in self.hosts)
        public = next((address for address in seen if not is_loopback(address)), self._address)
        size = sum(host.request.ranks for host in self.hosts)
        restarts = max(host.request.restarts for host in self.hosts)
        first_rank = 0
        for index, host in enumerate(self.hosts):
            host.index = index
            place = Assignment(index, len(self.hosts), first_rank, size, restarts, public, self._port, public)
            others = [other.request.ranks * (other.request.role != host.request.role) for other in self.hosts]
            place.other_roles = sum(others[:index]), sum(others)
            host.control.send(place)
            first_rank += host.request.ranks

    def fail(self, failure: Failure, origin: Host | None = None) -> None:
        """The other hosts hear only of a failure that changes the first cause, or that brings a signal."""
        self._failures.append(failure)
        if failure.signal or first_cause(self._failures) is failure:
            self.broadcast(Failed(failure), origin)

    def finish(self, host: Host, *, stopped: bool) -> None:
        """The host's ranks have ended: by themselves, or because they were `stopped`."""
        host.done = True
        self._stopped |= stopped
        if running := [other.index or 0 for other in self.hosts if not other.done]:
            for other in self.hosts:
                if other.done:
                    other.control.send(Waiting(f"{_wording.numbered('host', running)} to finish"))
        elif not self.ended:
            self.ended = True
            # A late host (code 0) restarts the job only if a rank was actually stopped for it.
            failures = [failure for failure in self._failures if failure.code or self._stopped]
            outcome = summarize(failures)
            if self._spec.summary:  # a failure's cause stays last
                size = sum(other.request.ranks for other in self.hosts)
                outcome.summary = summary.render(self.summaries, size) + outcome.summary
            self.broadcast(outcome)

    def lose(self, host: Host, reason: str) -> None:
        if not self.started:
            self.hosts.remove(host)
            self.broadcast(Waiting(self._missing()))
        elif not host.done:
            what = f"lost the launcher of host {host.index} ({host}): {reason}"
            if self._spec.min_ranks:
                self.broadcast(HostLost(host.index or 0, what), origin=host)
            else:
                self.fail(Failure(what), origin=host)
            self.finish(host, stopped=True)

    def broadcast(self, message: object, origin: Host | None = None) -> None:
        for host in self.hosts:
            if host is not origin:
                host.control.send(message)

    def _has(self, index: int) -> bool:
        return any(host.index == index for host in self.hosts)

    def _refusal(self, host: Host) -> str | None:
        for name, value in terms(self._spec).items():
            if host.request.terms.get(name) != value:
                cure = "Give each job a port of its own." if name == "--rdzv-id" else "Make them the same."
                return f"{name} is {host.request.terms.get(name)} on {host}, but {value} on host 0. {cure}"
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
