"""A plan is one rank's part in a collective. The engine runs it; the simulator checks it.

- A **step** writes one target from its sources. One source is a copy, a send or a receive; several are
  reduced, in the order given. The n-th message that a rank sends to a peer is the n-th that the peer receives
  from it.
- A **stage** holds steps that do not depend on each other, and that run in any order. Stages run in order.
- The **opening** runs once, first, and carries no data. It is a barrier, or empty.
- The **body** runs once for each **pass**. In pass k a step handles a **chunk**: `width` bytes, k strides
  into its buffers, cut off at `nbytes`. Scratch is not strided: each pass has its own. A step with no bytes
  left is skipped, but every step takes part in pass 0.
- A **lane** runs every `lanes`-th pass, one after another, so that `lanes` passes are in flight at once.
- In a **paced** plan a chunk is sent only when its receiver has begun that pass, and has named the same
  `nbytes`. A **token** (a step of width 0, which only signals) is never paced.

Every plan has two properties. No rank finishes before it has heard from every rank, directly or through others,
so if any rank's signature differs, none returns. And a rank is never sent more than a few chunks that it has not
asked for, which bounds its memory.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

BUFFER, SCRATCH, PEER = range(3)


class Place(NamedTuple):
    where: int
    number: int  # of the buffer, or the peer's rank
    position: int  # the offset in bytes, or which message it is between the two ranks


class Step(NamedTuple):
    target: Place
    sources: tuple[Place, ...]
    nbytes: int
    width: int
    divisor: int


Stage = list[Step]


@dataclass(frozen=True)
class Plan:
    opening: list[Stage]
    body: list[Stage]
    stride: int
    lanes: int
    paced: bool
    held_bytes: int  # the most received data that this rank may have to hold for one pass


def buffer(number: int, offset: int = 0) -> Place:
    return Place(BUFFER, number, offset)


def scratch(offset: int) -> Place:
    return Place(SCRATCH, 0, offset)


def peer(rank: int) -> Place:
    return Place(PEER, rank, 0)


class Builder:
    """Collects stages, and numbers the messages."""

    def __init__(self) -> None:
        self._opening: list[Stage] = []
        self._stages: list[Stage] = [[]]
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()

    def step(self, target: Place, sources: Iterable[Place], nbytes: int, width: int, divisor: int = 1) -> None:
        numbered = tuple(self._number(source, self._received) for source in sources)
        self._stages[-1].append(Step(self._number(target, self._sent), numbered, nbytes, width, divisor))

    def next_stage(self) -> None:
        if self._stages[-1]:
            self._stages.append([])

    def end_opening(self) -> None:
        self._opening, self._stages = _nonempty(self._stages), [[]]

    def plan(self, stride: int, lanes: int = 1, *, paced: bool = False) -> Plan:
        body = _nonempty(self._stages)
        steps = [step for stage in body for step in stage]
        # A plan without an opening holds little: it is either small, or uses each chunk as it arrives.
        held = sum(min(s.width, s.nbytes) for s in steps for p in s.sources if p.where == PEER and self._opening)
        return Plan(self._opening, body, stride, lanes, paced, held)

    @staticmethod
    def _number(place: Place, counts: Counter[int]) -> Place:
        if place.where != PEER:
            return place
        counts[place.number] += 1
        return Place(PEER, place.number, counts[place.number] - 1)


def _nonempty(stages: Sequence[Stage]) -> list[Stage]:
    return [stage for stage in stages if stage]
