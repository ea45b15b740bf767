"""Each kind of fault, over each kind of link and under each kind of work."""

import itertools

import pytest

from tests import chaos
from tests.faults.scenarios import FAULTS, Scenario, play
from tests.faults.trials import LARGE, waits
from tests.faults.workloads import WORKLOADS

LINKS = ("shared", "tcp", "hosts")
# What each message must say, beside naming the right ranks.
PHRASES = {
    "kill": ["was killed or crashed"],
    "crash": ["was killed or crashed"],
    "raise": ["raised ValueError: a bad batch", "scenarios.py:"],
    "exit": ["finished "],
    "interrupt": ["KeyboardInterrupt"],
    "freeze": ["has been silent for 4 s"],
    "unplug": ["has been silent for 4 s"],
    "collective": ["all_reduce float32[64]", "broadcast float32[64] root=0", "scenarios.py:"],
    "dtype": ["all_reduce float32[64]", "all_reduce int32[64]"],
    "size": ["all_reduce float32[64]", "all_reduce float32[576000]"],
    "operator": ["all_reduce float32[64] MAX"],
    "root": ["root=0", "root=1"],
    "deadlock": ["wait for each other", "recv float32[1] from rank", "scenarios.py:", "workloads.py:"],
    "absence": ["is elsewhere", "in _stay_away"],
}
ROWS = ("kill", "raise", "exit", "freeze", "dtype", "deadlock", "absence")


def cases(combinations):
    return [pytest.param(Scenario(*words), id="-".join(map(str, words))) for words in combinations]


def quick():
    """Every row under every workload, with the links taking turns, and then every other fault once."""
    for (row, fault), (column, workload) in itertools.product(enumerate(ROWS), enumerate(WORKLOADS)):
        yield fault, workload, LINKS[(row + column) % len(LINKS)]
    others = [fault for fault in FAULTS if fault not in ROWS]
    for fault, workload, links in zip(others, itertools.cycle(WORKLOADS), itertools.cycle(LINKS)):
        yield fault, workload, "hosts" if FAULTS[fault].needs_hosts else links


def check(scenario):
    verdict = play(scenario)
    assert not verdict.problems, "\n".join(verdict.problems)
    for message, phrase in itertools.product(verdict.messages, PHRASES.get(scenario.fault, ())):
        assert phrase in message, message
    heartbeats = [warning for warning in verdict.warnings if "no heartbeat" in warning]
    if scenario.fault == "freeze":
        assert sum(f"rank {scenario.victim} (pid" in warning for warning in heartbeats) == 1, heartbeats
    if scenario.fault in ("gil", "suspend", "late"):
        assert not verdict.warnings


@waits(6)
@pytest.mark.parametrize("scenario", cases(quick()))
def test_every_other_rank_names_the_one_at_fault_and_none_cries_wolf(scenario):
    check(scenario)


@waits(10)
@pytest.mark.parametrize(
    "scenario",
    cases(
        [
            ("kill", "subgroups", "tcp", LARGE, 13),
            ("raise", "ring", "hosts", LARGE, 13),
            ("freeze", "blocking", "shared", LARGE, 13),
            ("collective", "blocking", "hosts", LARGE, 13),
            ("deadlock", "overlapped", "shared", LARGE, 13),
        ]
    ),
)
def test_news_reaches_ranks_that_have_no_link_to_the_one_at_fault(scenario):
    check(scenario)


@waits(7)
@pytest.mark.parametrize("scenario", list(chaos.draw(len(FAULTS), seed=0)), ids=lambda scenario: scenario.fault)
def test_a_short_chaos_run_finds_nothing(scenario):
    assert not play(scenario).problems


@pytest.mark.long
@waits(6)
@pytest.mark.parametrize(
    "scenario",
    cases(
        words
        for words in itertools.product(FAULTS, WORKLOADS, LINKS)
        if words[2] == "hosts" or not FAULTS[words[0]].needs_hosts
    ),
)
def test_every_combination(scenario):
    check(scenario)
