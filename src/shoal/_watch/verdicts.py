"""Says what went wrong in a watched job, once, and with SHOAL_WATCH=stop ends the job."""

import asyncio
import contextlib
import functools
import logging
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from shoal._diagnosis import losses
from shoal._diagnosis.monitor import Monitor
from shoal._errors import Fault
from shoal._mesh.node import Node
from shoal._mesh.peer import Peer
from shoal._mesh.recent import Recent
from shoal._signature import fingerprint
from shoal._watch.log import WatchedLog

_REMEMBERED_JOBS = 64
_CULPRIT_STOPS_S = 0.1  # ahead of the others, so that a launcher names it first
_OTHERS_STOP_S = 0.4
_FAILING_RANK_STOPS_S = 5.0  # it is on its way out, and has its own error to show
_FLUSH_S = 1.0
_BYSTANDER_WAITS_S = 0.5

_log = logging.getLogger("shoal")


class Verdict(msgspec.Struct):
    job: int
    event: str  # the same wherever this event is noticed
    fault: Fault


class Verdicts:
    """Runs on the mesh's thread."""

    def __init__(self, node: Node, monitor: Monitor, stops: bool, give_up: Callable[[str], None]) -> None:
        self.latest: Recent[int, tuple[Fault, float]] = Recent(_REMEMBERED_JOBS)  # by job, with its time
        self.is_failing = False  # this rank is leaving with an exception
        self._node = node
        self._monitor = monitor
        self._stops = stops
        self._give_up = give_up
        self._stopping = False
        node.control.on(Verdict, self._on_verdict)

    def announce(self, log: WatchedLog, fault: Fault) -> None:
        """A lost rank fails many groups, and a cycle runs through several. Each is one event."""
        liveness = self._node.liveness
        for departure in (liveness.expelled, *(peer.departure for peer in liveness.departed)):
            if departure and departure.never_linked:  # which says nothing about the backend's connections
                return self._give_up(f"a rank {departure.describe()}")
        about = {"Mismatch": log.id, "Deadlock": fault.ranks}.get(fault.kind)
        event = f"{fingerprint((log.job, fault.kind, about)):016x}"
        flood = functools.partial(self._node.control.flood, f"verdict {event}", Verdict(log.job, event, fault))
        if self._is_bystander(log, fault):
            asyncio.get_running_loop().call_later(_BYSTANDER_WAITS_S, flood)
        else:
            flood()

    def _is_bystander(self, log: WatchedLog, fault: Fault) -> bool:
        """A rank has finished early, and another one needs it. That one's verdict also has its call and line."""
        group = self._monitor.groups.find(log.id)
        return group is not None and losses.blames_only_finishers(group, fault) and not log.pending()

    def _on_verdict(self, _: Peer, verdict: Verdict) -> None:
        fault, earlier = verdict.fault, self.latest.get(verdict.job)
        if self._stopping or (earlier and fault.kind == "PeerLost" and fault.ranks == earlier[0].ranks):
            return  # the ranks are leaving because of what has been said
        self.latest[verdict.job] = fault, time.monotonic()
        self._stopping = self._stops and fault.kind != "Timeout"
        on_every_host = self._stopping or fault.kind in ("PeerLost", "Timeout")
        # Programs mute all ranks but one, and `logging.config` disables existing loggers unless it is told not to.
        is_logged = _log.isEnabledFor(logging.ERROR)
        can_speak = is_logged or _log.disabled or self._stopping
        if can_speak and (on_every_host or self._is_at_home(fault)) and self._is_first(verdict.event):
            text = f"shoal: {fault.kind}: {fault.text}" + "\nSHOAL_WATCH is stop, so the job ends now." * self._stopping
            _log.error("%s", text) if is_logged else print(text, file=sys.stderr, flush=True)
        if self._stopping:
            delay_s = _CULPRIT_STOPS_S if self._node.me.rank in fault.ranks else _OTHERS_STOP_S
            threading.Thread(target=self._stop, args=[delay_s], name="shoal-stop", daemon=True).start()
        if fault.kind == "Mismatch":
            self._monitor.reporter.mismatches[verdict.job] = fault
        self._monitor.write_trace(verdict.job, fault)

    def _is_at_home(self, fault: Fault) -> bool:
        """Whether this host is the first culprit's. If that rank has gone, every host speaks."""
        first = min(fault.ranks, default=None)
        hosts = {peer.info.host for peer in self._node.peers if peer.rank == first and not peer.departure}
        return not hosts or self._node.me.info.host in hosts

    def _is_first(self, event: str) -> bool:
        """On this host. The ranks are dying meanwhile, so they race for a file, and do not elect a speaker."""
        name = f"shoal-said-{fingerprint((event, self._node.me.info.host)):016x}"
        try:
            Path(tempfile.gettempdir(), name).touch(0o600, exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def _stop(self, delay_s: float) -> None:
        """Raising in the program would need the backend's call to be aborted, which leaves garbage in its tensors."""
        time.sleep(delay_s)
        if self.is_failing:
            time.sleep(_FAILING_RANK_STOPS_S)
        flusher = threading.Thread(target=_flush, name="shoal-flush", daemon=True)  # a blocked thread may hold a stream
        flusher.start()
        flusher.join(_FLUSH_S)
        os._exit(1)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
