"""What the ranks of a new world tell each other before they train, and what follows from it. It does no I/O."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shoal import _wording
from shoal.elastic import _layout
from shoal.elastic._copies import Stamp
from shoal.elastic._layout import Need

MOST_FAULTS_AT_A_STEP = 10


@dataclass
class History:
    """What a rank knows of the run. A replacement learns it at its first roll call."""

    is_untouched: bool | None = None  # whether no step can have changed the state yet; None if this rank cannot know
    step: int = 0  # the one that was running, or was about to
    saved_step: int | None = None  # of a checkpoint that is known to be on disk
    faults: Counter[int] = field(default_factory=Counter)  # by step


class Holding(NamedTuple):
    """What a rank has of one generation."""

    stamp: Stamp
    needs: list[Need]
    own: int
    held: int | None
    is_confirmed: bool


@dataclass
class Report:
    history: History
    holdings: list[Holding] = field(default_factory=list)
    error: str = ""  # the program's own, as far as this rank can tell
    is_excused: bool = False  # a rank was lost or SIGTERM came, which may be the cause of any error
    was_interrupted: bool = False  # by an exception, and not for a replacement
    newcomer_waits: bool = False
    run: int = 0  # how often this process had called `run` before


@dataclass(frozen=True)
class Decision:
    history: History
    errors: dict[int, str] = field(default_factory=dict)  # by rank. Any ends the job
    newcomer_waits: bool = False
    is_of_several_runs: bool = False
    stamp: Stamp | None = None  # of the generation to restore
    survivors: frozenset[int] = frozenset()  # the ranks of its world whose own copy is left
    reserve: Stamp | None = None  # the generation to keep until the new world has one: it has the most copies
    loss: str = ""  # why none can be restored, if the state has been trained

    @property
    def is_hopeless(self) -> bool:
        return self.history.faults[self.history.step] >= MOST_FAULTS_AT_A_STEP


def decide(reports: Sequence[Report]) -> Decision:
    history = _merged([report.history for report in reports])
    history.faults[history.step] += any(report.was_interrupted for report in reports)
    is_excused = any(report.is_excused for report in reports)
    errors = {rank: report.error for rank, report in enumerate(reports) if report.error and not is_excused}
    waits = any(report.newcomer_waits for report in reports)
    decision = Decision(history, errors, waits, len({report.run for report in reports}) > 1)
    generations: dict[Stamp, list[Holding]] = {}
    for holding in sorted((holding for report in reports for holding in report.holdings), key=lambda h: h.stamp):
        generations.setdefault(holding.stamp, []).append(holding)
    missing = {stamp: _missing(holdings) for stamp, holdings in generations.items()}
    if whole := [stamp for stamp in generations if not missing[stamp]]:
        confirmed = [stamp for stamp in whole if any(holding.is_confirmed for holding in generations[stamp])]
        survivors = frozenset(holding.own for holding in generations[whole[-1]])
        return replace(decision, stamp=whole[-1], survivors=survivors, reserve=(confirmed or whole)[-1])
    if history.is_untouched:
        return decision
    loss = "all the ranks that had the state are lost"
    if missing:
        fewest = min(missing.values(), key=len)
        loss = f"the part of the state on {_wording.ranks(fewest)} is lost, and so is its copy in a peer's memory"
    return replace(decision, loss=loss)


def _missing(holdings: list[Holding]) -> set[int]:
    held = [holding.held for holding in holdings if holding.held is not None]
    return _layout.missing(holdings[0].needs, [holding.own for holding in holdings], held)


def _merged(histories: list[History]) -> History:
    faults: Counter[int] = Counter()
    for history in histories:
        faults |= history.faults
    return History(
        {history.is_untouched for history in histories} - {None} == {True},
        max(history.step for history in histories),
        max((history.saved_step for history in histories if history.saved_step is not None), default=None),
        faults,
    )
