"""Graceful shutdown: waits until no call is left whose result anyone could still see."""

import itertools
import logging
import math
import time
from collections.abc import Callable

from shoal._errors import Timeout
from shoal.rpc._client import Client
from shoal.rpc._control import Control
from shoal.rpc._messages import Leaving, LeavingAck, ShutdownRound
from shoal.rpc._pool import Pool
from shoal.rpc._workers import Directory, Worker

_log = logging.getLogger("shoal")

_POLL_S = 0.02
_WARN_S = 60.0


class GracefulShutdown:
    def __init__(
        self, me: Worker, directory: Directory, control: Control, client: Client, handlers: Pool, callbacks: Pool
    ) -> None:
        self._me, self._present, self._control = me, directory.present, control
        self._client, self._handlers, self._callbacks = client, handlers, callbacks
        self._rounds: dict[int, dict[Worker, int]] = {}  # in each round, each worker's last call
        self._numbers = itertools.count()
        self._acked: set[Worker] = set()  # those that have answered this worker's `Leaving`
        self._to_ack: set[Worker] = set()
        self._timeout = self._deadline = math.inf
        control.on(ShutdownRound, self._on_round)
        control.on(Leaving, self._on_leaving)
        control.on(LeavingAck, self._on_ack)
        control.timers.append(self._ack_leavers)

    def barrier(self, timeout: float) -> None:
        """Among the workers that are alive. Its timeout also covers a `wait_until_all_idle` that follows."""
        self._start_clock(timeout)
        self._round("to call shutdown")

    def wait_until_all_idle(self) -> None:
        """In each round every worker becomes idle, then tells all the others the number of its last call.

        Two rounds with the same numbers prove that no call was left. There is no leader, so any worker may die.
        """
        before = None
        while True:
            self._wait_until_idle()
            now = self._round("to finish their calls")
            if before is not None and now.items() <= before.items():
                return
            before = now

    def leave(self, timeout: float) -> None:
        """Leaves a dynamic group: has the others stop calling, and serves the calls that they have made."""
        self._start_clock(timeout)
        told: set[Worker] = set()
        self._wait_until_idle()
        while untold := set(self._present()) - told - {self._me}:  # more may join meanwhile
            told.update(untold)
            for worker in untold:
                self._control.send(worker, Leaving())
            self._wait_for(lambda: [w for w in told - self._acked if not w.gone], "to finish their calls")
            self._wait_until_idle()

    def _round(self, purpose: str) -> dict[Worker, int]:
        message = ShutdownRound(next(self._numbers), self._client.last_number)
        heard = self._rounds.setdefault(message.number, {})
        for worker in self._present():
            self._control.send(worker, message)
        self._wait_for(lambda: [worker for worker in self._present() if worker not in heard], purpose)
        return self._rounds.pop(message.number)

    def _start_clock(self, timeout: float) -> None:
        self._timeout = timeout or math.inf
        self._deadline = time.monotonic() + self._timeout

    def _wait_for(self, missing: Callable[[], list[Worker]], purpose: str) -> None:
        if not self._control.wait_until(lambda: not missing(), self._deadline - time.monotonic()):
            late = missing()
            raise self._timed_out(f"{', '.join(map(str, late))} {purpose}", late)

    def _wait_until_idle(self) -> None:
        warn_at, pause = time.monotonic() + _WARN_S, 0.0005
        while work := self._unfinished():
            if time.monotonic() > self._deadline:
                raise self._timed_out(*work)
            if time.monotonic() > warn_at:
                _log.warning("RPC's shutdown on %s is still waiting for %s.", self._me, work[0])
                warn_at = math.inf
            time.sleep(pause)
            pause = min(2 * pause, _POLL_S)

    def _unfinished(self) -> tuple[str, list[Worker]] | None:
        """What keeps this worker busy, and where it runs. A call from a worker that is gone does not count."""
        last_call = self._client.last_number
        for call in self._client.pending.copy().values():
            return f"{call.name} on {call.worker}, called at {call.site}", [call.worker]
        callers = {worker.index for worker in self._present()}
        if self._handlers.tasks or callers.intersection(self._handlers.working_for()):
            return "a call that it is running", [self._me]
        if self._callbacks.tasks or self._callbacks.working_for() or last_call != self._client.last_number:
            return "a future's callback", [self._me]
        return None

    def _timed_out(self, awaited: str, workers: list[Worker]) -> Timeout:
        message = f"RPC's shutdown on {self._me} waited {self._timeout:g} s for {awaited}, and gave up."
        return Timeout(message, [worker.info.id for worker in workers])

    def _on_round(self, sender: Worker, message: ShutdownRound) -> None:
        heard = self._rounds.setdefault(message.number, {})
        heard[sender] = message.last_call
        if len(heard) >= len(self._present()):
            self._control.notify()

    def _on_leaving(self, sender: Worker, _: Leaving) -> None:
        sender.leaving = True
        self._to_ack.add(sender)
        self._control.set_alarm(0)

    def _on_ack(self, sender: Worker, _: LeavingAck) -> None:
        self._acked.add(sender)
        self._control.notify()

    def _ack_leavers(self, now: float) -> float:
        """Answers each worker that is leaving, once this one has no pending call to it."""
        if self._to_ack:
            called = {call.worker for call in self._client.pending.copy().values()}
            for worker in self._to_ack - called:
                self._control.send(worker, LeavingAck())
            self._to_ack &= called
        return now + _POLL_S if self._to_ack else math.inf
