"""An all-gather among named workers, by way of the one whose name sorts first."""

import collections
import itertools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from shoal._errors import Error, PeerLost, Timeout
from shoal.rpc import _state
from shoal.rpc._kinds import CALL
from shoal.rpc._workers import Worker

if TYPE_CHECKING:
    from shoal.rpc._agent import Agent

Key = tuple[tuple[int, ...], int]  # the members' serials, and how many gatherings they have had


class Gatherings:
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self._counters: dict[tuple[int, ...], itertools.count[int]] = collections.defaultdict(itertools.count)
        self.contributions: dict[Key, dict[str, Any]] = {}
        self.outcomes: dict[Key, dict[str, Any] | Error] = {}

    def gather(self, value: object, names: Iterable[str] | None, timeout: float) -> dict[str, Any]:
        """Only a positive timeout limits the wait for members who have not come yet."""
        agent, directory = self._agent, self._agent.directory
        if names:
            members = list({directory.find(name) for name in names})
        else:
            members = [worker for worker in directory.listed() if agent.is_static_group or not worker.gone]
        members.sort(key=lambda worker: worker.name)
        if agent.me not in members:
            raise ValueError(f"{agent.me} called _all_gather, and is not among {[w.name for w in members]}.")
        serials = tuple(worker.serial for worker in members)
        key = serials, next(self._counters[serials])
        if members[0] is agent.me:
            outcome = self._lead(key, members[1:], value, timeout)
        else:
            outcome = self._follow(key, members[0], value, timeout)
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    def _lead(self, key: Key, followers: list[Worker], value: object, timeout: float) -> Any:
        agent = self._agent
        values = self.contributions.setdefault(key, {})
        values[agent.me.name] = value

        def missing() -> list[Worker]:
            return [worker for worker in followers if worker.name not in values]

        agent.wait_until(lambda: not missing() or any(worker.gone for worker in missing()), _patience(timeout))
        outcome: Any = self.contributions.pop(key)
        if gone := [worker for worker in missing() if worker.gone]:
            outcome = gone[0].lost("_all_gather cannot complete")
        elif late := missing():
            outcome = _timeout(late, timeout)
        request = (_conclude, (key, outcome), None)
        answers = [agent.calls.start(w, CALL, "_all_gather", request, timeout, internal=True) for w in followers]
        late = []
        for worker, answer in zip(followers, answers, strict=True):
            try:
                answer.wait()
            except PeerLost:
                pass  # it may have taken the outcome and left
            except Timeout:
                late.append(worker)
        if late and not isinstance(outcome, Error):
            return _timeout(late, timeout if timeout > 0 else agent.calls.timeout)
        return outcome

    def _follow(self, key: Key, leader: Worker, value: object, timeout: float) -> Any:
        agent = self._agent
        request = (_contribute, (key, agent.me.name, value), None)
        try:
            agent.calls.start(leader, CALL, "_all_gather", request, timeout, internal=True).wait()
        except PeerLost:
            if key not in self.outcomes:
                raise
        agent.wait_until(lambda: key in self.outcomes or leader.gone, _patience(timeout))
        if key in self.outcomes:
            return self.outcomes.pop(key)
        return leader.lost("_all_gather cannot complete") if leader.gone else _timeout([leader], timeout)


def _contribute(key: Key, name: str, value: object) -> None:
    agent = _state.require_agent()
    agent.gatherings.contributions.setdefault(key, {})[name] = value
    agent.notify()


def _conclude(key: Key, outcome: dict[str, Any] | Error) -> None:
    agent = _state.require_agent()
    agent.gatherings.outcomes[key] = outcome
    agent.notify()


def _patience(timeout: float) -> float:
    return timeout if timeout > 0 else math.inf


def _timeout(workers: list[Worker], seconds: float) -> Timeout:
    message = f"The wait for {', '.join(map(str, workers))} timed out in _all_gather after {seconds:.2f} seconds."
    return Timeout(message, [worker.info.id for worker in workers])
