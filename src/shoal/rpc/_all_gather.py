"""`api._all_gather`: the member whose name sorts first collects the values, and sends all of them to the others."""

import collections
import itertools
import math
import weakref
from collections.abc import Iterable
from typing import Any

from shoal._errors import Error, PeerLost, Timeout
from shoal.rpc._agent import Agent, require_agent
from shoal.rpc._workers import Worker

Key = tuple[tuple[int, ...], int]  # the members' serials, and how many all-gathers they have run


class _State:
    def __init__(self) -> None:
        self.counters: dict[tuple[int, ...], itertools.count[int]] = collections.defaultdict(itertools.count)
        self.values: dict[Key, dict[str, Any]] = {}  # on the leader
        self.outcomes: dict[Key, dict[str, Any] | Error] = {}  # on the others


_states: weakref.WeakKeyDictionary[Agent, _State] = weakref.WeakKeyDictionary()


def all_gather(value: object, names: Iterable[str] | None, timeout: float) -> dict[str, Any]:
    """Only a positive timeout limits the wait for members who have not called this yet."""
    agent, state = _current()
    if names:
        members = list({agent.directory.find(name) for name in names})
    else:
        members = [worker for worker in agent.directory.listed() if agent.is_static_group or not worker.gone]
    members.sort(key=lambda worker: worker.name)
    if agent.me not in members:
        raise ValueError(f"{agent.me} called _all_gather, and is not among {[w.name for w in members]}.")
    serials = tuple(worker.serial for worker in members)
    key, leader = (serials, next(state.counters[serials])), members[0]
    outcome = _lead(key, members[1:], value, timeout) if leader is agent.me else _follow(key, leader, value, timeout)
    if isinstance(outcome, Error):
        raise outcome
    return outcome


def _lead(key: Key, followers: list[Worker], value: object, timeout: float) -> Any:
    agent, state = _current()
    values = state.values.setdefault(key, {})
    values[agent.me.name] = value

    def missing() -> list[Worker]:
        return [worker for worker in followers if worker.name not in values]

    agent.control.wait_until(lambda: not missing() or any(w.gone for w in missing()), max(timeout, 0) or math.inf)
    outcome: Any = state.values.pop(key)
    if gone := [worker for worker in missing() if worker.gone]:
        outcome = gone[0].lost("_all_gather cannot complete")
    elif late := missing():
        outcome = _timeout(late, timeout)
    answers = {w: agent.client.call_internal(w, "_all_gather", _conclude, (key, outcome), timeout) for w in followers}
    late = []
    for worker, answer in answers.items():
        try:
            answer.wait()
        except PeerLost:
            pass  # it may have taken the outcome and left
        except Timeout:
            late.append(worker)
    if late and not isinstance(outcome, Error):
        return _timeout(late, timeout if timeout > 0 else agent.client.timeout)
    return outcome


def _follow(key: Key, leader: Worker, value: object, timeout: float) -> Any:
    agent, state = _current()
    try:
        agent.client.call_internal(leader, "_all_gather", _contribute, (key, agent.me.name, value), timeout).wait()
    except PeerLost:
        if key not in state.outcomes:
            raise
    agent.control.wait_until(lambda: key in state.outcomes or leader.gone, max(timeout, 0) or math.inf)
    if key in state.outcomes:
        return state.outcomes.pop(key)
    return leader.lost("_all_gather cannot complete") if leader.gone else _timeout([leader], timeout)


def _contribute(key: Key, name: str, value: object) -> None:
    agent, state = _current()
    state.values.setdefault(key, {})[name] = value
    agent.control.notify()


def _conclude(key: Key, outcome: dict[str, Any] | Error) -> None:
    agent, state = _current()
    state.outcomes[key] = outcome
    agent.control.notify()


def _current() -> tuple[Agent, _State]:
    agent = require_agent()
    return agent, _states.setdefault(agent, _State())


def _timeout(workers: list[Worker], seconds: float) -> Timeout:
    message = f"The wait for {', '.join(map(str, workers))} timed out in _all_gather after {seconds:.2f} seconds."
    return Timeout(message, [worker.info.id for worker in workers])
