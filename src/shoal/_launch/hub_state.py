"""The hub's record of one attempt: which hosts have joined, what failed, and who is done."""

import itertools
import os

import msgspec

from shoal import _wording
from shoal._diagnosis import summary
from shoal._launch.control import ControlConnection
from shoal._launch.failures import Failure, first_cause, summarize
from shoal._launch.messages import (
    LAUNCHER,
    Admitted,
    Failed,
    HostLost,
    HostStatus,
    Join,
    Rejected,
    Waiting,
    newest_view,
)
from shoal._launch.spec import Assignment, Spec
from shoal._net.addresses import is_loopback, outward, source_toward
from shoal._version import __version__


class Host:
    """A launcher that has asked to join."""

    def __init__(self, control: ControlConnection, request: Join) -> None:
        self.control = control
        self.request = request
        self.index = request.index
        self.done = False
        self.status: HostStatus | None = None  # under --min-ranks

    def __str__(self) -> str:
        address = self.control.peer_address
        return self.request.name if is_loopback(address) else f"{self.request.name} at {address}"


def terms(spec: Spec) -> dict[str, str]:
    """What all the launchers of a job must agree on."""
    hosts = str(spec.min_hosts) if spec.min_hosts == spec.max_hosts else f"{spec.min_hosts}:{spec.max_hosts}"
    return {
        "shoal version": __version__,
        "--rdzv-id": "unset" if spec.run_id in (None, "none") else str(spec.run_id),  # "none" is what ranks get then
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
        self._attempt = os.urandom(8).hex()
        self._size = 0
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
        if host.request.status:
            return self._take_back(host, host.request.status)
        if self.started and self._spec.min_ranks:
            return self._admit_late(host)
        has_room = len(self.hosts) - self._has(0) < self._spec.max_hosts - 1 or host.index == 0
        if self.started or not has_room:
            if has_room and not self._failures and not any(other.done for other in self.hosts):
                self.fail(Failure(f"{host} joins the job", code=0))
            return _send_away(host, "the job there already has its hosts")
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
        self._size = size = sum(host.request.ranks for host in self.hosts)
        restarts = max(host.request.restarts for host in self.hosts)
        first_rank = 0
        for index, host in enumerate(self.hosts):
            host.index = index
            place = Assignment(index, len(self.hosts), first_rank, size, restarts, public, self._port, public)
            place.attempt, place.hub = self._attempt, LAUNCHER
            if self._spec.min_ranks and len(self.hosts) == 1 and not is_loopback(self._spec.address):
                own = (source_toward(public) or public, *outward())  # its ranks must be ready for hosts that come later
                place.own_address = next((address for address in own if not is_loopback(address)), public)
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
        self._end_if_done()

    def _end_if_done(self) -> None:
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
                outcome.summary = summary.render(self.summaries, self._size) + outcome.summary
            self.broadcast(outcome)

    def lose(self, host: Host, reason: str) -> None:
        if host not in self.hosts:  # it has been sent away, or has come back on another connection
            return
        if not self.started:
            self.hosts.remove(host)
            self.broadcast(Waiting(self._missing()))
        elif not host.done:
            what = f"lost the launcher of host {host.index} ({host}): {reason}"
            if self._spec.min_ranks:
                self.hosts.remove(host)
                self.broadcast(HostLost(host.request.launcher, what))
                self._end_if_done()
            else:
                self.fail(Failure(what), origin=host)
                self.finish(host, stopped=True)

    def report(self, host: Host, status: HostStatus) -> None:
        host.status = status
        self.broadcast(status, origin=host)

    def broadcast(self, message: object, origin: Host | None = None) -> None:
        for host in self.hosts:
            if host is not origin:
                host.control.send(message)

    def _take_back(self, host: Host, status: HostStatus) -> bool:
        """A hub that has not started goes on with this host's attempt. Those who wait here try again."""
        if self.started and (status.place.attempt != self._attempt or self._failures):
            return _send_away(host, "another attempt runs there")
        if not self.started:
            for other in self.hosts:
                _send_away(other, "a running job has come to it")
            self.hosts, self.started, self._attempt = [], True, status.place.attempt
        self.hosts = [other for other in self.hosts if other.request.launcher != status.launcher]
        return self._admit(host, msgspec.structs.replace(status.place, hub=LAUNCHER), status)

    def _admit_late(self, host: Host) -> bool:
        statuses = [other.status for other in self.hosts if other.status]
        if obstacle := self._obstacle(host, statuses):
            return _send_away(host, obstacle)
        if host.index is None or self._has(host.index):
            host.index = next(index for index in itertools.count() if not self._has(index))
        # The ranks' numbers serve only the launcher's messages: in the job they come last.
        ranks, usual = host.request.ranks, host.index * host.request.ranks
        taken = [range(status.place.first_rank, status.place.first_rank + status.ranks) for status in statuses]
        is_free = not any(usual < each.stop and each.start < usual + ranks for each in taken)
        first, known = usual if is_free else max(each.stop for each in taken), statuses[0].place
        seen = (other.control.own_address for other in self.hosts)
        public = next((address for address in (host.control.own_address, *seen) if not is_loopback(address)), None)
        size, restarts = max(self._size, first + ranks), max(known.restarts, host.request.restarts)
        address = public or self._address
        place = Assignment(host.index, len(self.hosts) + 1, first, size, restarts, address, self._port, address)
        place.attempt, place.hub = self._attempt, LAUNCHER
        return self._admit(host, place, HostStatus(host.request.launcher, place, ranks))

    def _obstacle(self, host: Host, statuses: list[HostStatus]) -> str | None:
        """What a late host has to wait for."""
        if len(self.hosts) >= self._spec.max_hosts:
            return "the job there already has its hosts"
        if self._failures or any(other.done for other in self.hosts):
            return "the job there is ending"
        is_numbered = self._spec.host_index is not None or host.request.launcher != LAUNCHER
        if host.index is not None and is_numbered and self._has(host.index):
            return f"the job there still has a host with --node-rank {host.index}"
        if len(statuses) < len(self.hosts) or not (view := newest_view(statuses)):
            return "the ranks there have yet to finish init_process_group"
        reported = {member for status in statuses for member in (*status.running, *status.failed, *status.finished)}
        if any(member.id not in reported for member in view.members):  # their host may be about to come back
            return "the ranks there have yet to regroup without those of a lost host"
        return None

    def _admit(self, host: Host, place: Assignment, status: HostStatus) -> bool:
        host.control.send(Admitted(place, [other.status for other in self.hosts if other.status]))
        self.hosts.append(host)
        self._size = max(self._size, place.world_size)
        self.report(host, status)
        return True

    def _has(self, index: int) -> bool:
        return any(host.index == index for host in self.hosts)

    def _refusal(self, host: Host) -> str | None:
        for name, value in terms(self._spec).items():
            if host.request.terms.get(name) != value:
                cure = "Give each job a port of its own." if name == "--rdzv-id" else "Make them the same."
                return f"{name} is {host.request.terms.get(name)} on {host}, but {value} on host 0. {cure}"
        if not self.started and not host.request.status and host.index is not None and self._has(host.index):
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


def _send_away(host: Host, why: str) -> bool:
    """It tries again, until its --join-timeout."""
    host.control.send(Rejected(why, retry=True))
    return False
