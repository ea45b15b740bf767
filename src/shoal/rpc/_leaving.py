"""Graceful shutdown: waits until no call that anyone could still see the result of is left."""

import itertools
import logging
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from shoal._errors import Timeout
from shoal.rpc._workers import Worker

if TYPE_CHECKING:
    from shoal.rpc._agent import Agent

_log = logging.getLogger("shoal")

_POLL_S = 0.02
_WARN_S = 60.0


class Leaving:
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self._rounds: dict[int, dict[Worker, int]] = {}
        self._numbers = itertools.count()
        self._cleared: set[Worker] = set()
        self._to_clear: set[Worker] = set()
        self._timeout = self._deadline = math.inf
        agent.control.on("round", self._on_round)
        agent.control.on("leaving", self._on_leaving)
        agent.control.on("clear", self._on_clear)
        agent.control.on_alarm(self._clear_leavers)

    def meet(self, timeout: float) -> None:
        """A barrier among the workers that live. Its timeout also covers an `end_with_all` that follows."""
        self._start_clock(timeout)
        self._round("to call shutdown")

    def end_with_all(self) -> None:
        """In each round every worker becomes idle, then tells all the others the number of its last call.

        Two rounds with the same numbers show a moment when no call was left. There is no leader, so a death
        costs nothing.
        """
        before = None
        while True:
            self._wait_until_idle()
            now = self._round("to finish their calls")
            if before is not None and now.items() <= before.items():
                return
            before = now

    def _round(self, purpose: str) -> dict[Worker, int]:
        agent, number, last_call = self._agent, next(self._numbers), self._agent.calls.last_number
        heard = self._rounds.setdefault(number, {})
        for worker in agent.directory.present():
            agent.control.send(worker, "round", number, last_call)
        self._wait_for(lambda: [w for w in agent.directory.present() if w not in heard], purpose)
        return self._rounds.pop(number)

    def leave_alone(self, timeout: float) -> None:
        """Has the others stop calling, and serves what they have already asked."""
        self._start_clock(timeout)
        agent, told = self._agent, {self._agent.me}

        def calling() -> list[Worker]:
            return [worker for worker in told - self._cleared - {agent.me} if not worker.gone]

        self._wait_until_idle()
        while untold := set(agent.directory.present()) - told:  # more may join meanwhile
            told |= untold
            for worker in untold:
                agent.control.send(worker, "leaving")
            self._wait_for(calling, "to finish their calls")
            self._wait_until_idle()

    def _start_clock(self, timeout: float) -> None:
        self._timeout = timeout or math.inf
        self._deadline = time.monotonic() + self._timeout

    def _wait_for(self, missing: Callable[[], list[Worker]], purpose: str) -> None:
        left = self._deadline - time.monotonic()
        if not self._agent.wait_until(lambda: not missing(), left):
            late = missing()
            raise self._timed_out(f"{', '.join(map(str, late))} {purpose}", late)

    def _wait_until_idle(self) -> None:
        warn_at, pause = time.monotonic() + _WARN_S, 0.0005
        while busy := self._business():
            if time.monotonic() > self._deadline:
                raise self._timed_out(*busy)
            if time.monotonic() > warn_at:
                _log.warning("RPC's shutdown on %s is still waiting for %s.", self._agent.me, busy[0])
                warn_at = math.inf
            time.sleep(pause)
            pause = min(2 * pause, _POLL_S)

    def _business(self) -> tuple[str, list[Worker]] | None:
        """What this worker still has to finish. A call from a worker that is gone does not count."""
        agent = self._agent
        last_call = agent.calls.last_number
        for call in agent.calls.pending.copy().values():
            return f"{call.name} on {call.worker}, called at {call.site}", [call.worker]
        callers = {worker.index for worker in agent.directory.present()}
        if agent.handlers.has_tasks() or callers.intersection(agent.handlers.working_for()):
            return "a call that it is running", [agent.me]
        if agent.callbacks.has_tasks() or agent.callbacks.working_for() or last_call != agent.calls.last_number:
            return "a future's callback", [agent.me]
        return None

    def _timed_out(self, awaited: str, workers: list[Worker]) -> Timeout:
        message = f"RPC's shutdown on {self._agent.me} waited {self._timeout:g} s for {awaited}, and gave up."
        return Timeout(message, [worker.info.id for worker in workers])

    def _on_round(self, sender: Worker, number: int, last_call: int) -> None:
        heard = self._rounds.setdefault(number, {})
        heard[sender] = last_call
        if len(heard) >= len(self._agent.directory.present()):
            self._agent.notify()

    def _on_leaving(self, sender: Worker) -> None:
        sender.leaving = True
        self._to_clear.add(sender)
        self._agent.control.set_alarm(0)

    def _on_clear(self, sender: Worker) -> None:
        self._cleared.add(sender)
        self._agent.notify()

    def _clear_leavers(self, now: float) -> float:
        """Tells each worker that is leaving when this one has no more calls to it."""
        if self._to_clear:
            called = {call.worker for call in self._agent.calls.pending.copy().values()}
            for worker in self._to_clear - called:
                self._agent.control.send(worker, "clear")
            self._to_clear &= called
        return now + _POLL_S if self._to_clear else math.inf
