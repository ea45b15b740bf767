"""Memory for the simulator. It holds no data, only where each run of bytes came from."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple


class Flaw(Exception):
    """What is wrong with a collective's plans."""


class Term(NamedTuple):
    """A reduction of one block over some ranks."""

    block: int
    ranks: int  # a bit for each
    divisor: int = 1
    roundings: int = 0  # the most times that any rank's values have been rounded
    order: int = 0  # a hash of the order of reduction: terms with the same one have the same bits


class Run(NamedTuple):
    """Consecutive bytes with the same provenance."""

    nbytes: int
    term: Term | None  # None where nothing has been written
    origin: int  # the offset in the block at which it starts


class Memory:
    def __init__(self, nbytes: int, term: Term | None = None) -> None:
        self.nbytes = nbytes
        self._starts = [0]
        self._runs = [Run(nbytes, term, 0)]

    def read(self, start: int, nbytes: int) -> list[Run]:
        return self._runs[self._span(start, nbytes)]

    def write(self, start: int, runs: Sequence[Run]) -> None:
        starts = list(itertools.accumulate((run.nbytes for run in runs), initial=start))
        span = self._span(start, starts.pop() - start)
        self._starts[span], self._runs[span] = starts, runs

    def merge(self) -> list[Run]:
        """Joins neighbouring runs where it can, and returns them all."""
        starts: list[int] = []
        firsts: list[Run] = []
        for start, run in zip(self._starts, self._runs, strict=True) if self.nbytes else ():
            if not firsts or run.origin - start != firsts[-1].origin - starts[-1] or run.term != firsts[-1].term:
                starts.append(start)
                firsts.append(run)
        spans = itertools.pairwise([*starts, self.nbytes])
        self._starts = starts
        self._runs = [Run(end - start, *run[1:]) for run, (start, end) in zip(firsts, spans, strict=True)]
        return self._runs

    def _span(self, start: int, nbytes: int) -> slice:
        if start + nbytes > self.nbytes:
            raise Flaw(f"a step reaches byte {start + nbytes} of a buffer of {self.nbytes}")
        return slice(self._cut(start), self._cut(start + nbytes))

    def _cut(self, at: int) -> int:
        """Makes a run start at this byte, and returns its index."""
        if at == self.nbytes:
            return len(self._runs)
        index = bisect.bisect_right(self._starts, at) - 1
        if not (head := at - self._starts[index]):
            return index
        nbytes, term, origin = self._runs[index]
        self._runs[index : index + 1] = Run(head, term, origin), Run(nbytes - head, term, origin + head)
        self._starts.insert(index + 1, at)
        return index + 1


def reduce(sources: Sequence[list[Run]], divisor: int) -> list[Run]:
    if any(len(runs) > 1 for runs in sources):
        ends = sorted({end for runs in sources for end in itertools.accumulate(run.nbytes for run in runs)})
        sources = [_cut_at(runs, ends) for runs in sources]
    return [_reduce_runs(runs, divisor) for runs in zip(*sources, strict=True)]


def _cut_at(runs: list[Run], ends: list[int]) -> list[Run]:
    memory = Memory(ends[-1])
    memory.write(0, runs)
    return [memory.read(start, end - start)[0] for start, end in itertools.pairwise([0, *ends])]


def _reduce_runs(runs: Sequence[Run], divisor: int) -> Run:
    terms = [run.term for run in runs if run.term]
    if len(terms) < len(runs):
        raise Flaw("a step reduces memory that nothing has written")
    first, ranks = terms[0], 0
    for run, term in zip(runs, terms, strict=True):
        if (term.block, run.origin, term.divisor) != (first.block, runs[0].origin, first.divisor):
            raise Flaw("a step reduces bytes that do not belong together")
        if ranks & term.ranks:
            raise Flaw("a step counts a rank twice")
        ranks |= term.ranks
    roundings = 1 + max(term.roundings for term in terms)
    order = hash(tuple((term.ranks.bit_length(), term.order) for term in terms))
    return runs[0]._replace(term=Term(first.block, ranks, first.divisor * divisor, roundings, order))
