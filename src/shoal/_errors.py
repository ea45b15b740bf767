"""The errors that users catch.

gloo and torch's RPC raise RuntimeError for these events, so each is one. Where torch raises a class of its
own (a store's timeout, a checkpoint's failure), that part of shoal raises a subclass of both.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any


class Error(RuntimeError):
    """The base of shoal's errors."""

    __module__ = "shoal"


class RankError(Error):
    """An error with culprits: `ranks` lists the global ranks at fault, in order."""

    _overcome = False  # a regroup has dealt with it, so it explains no later failure. The launcher reads this too

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(set(ranks))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.ranks), self.__dict__


class PeerLost(RankError):
    """A rank died, left, or stopped answering."""

    __module__ = "shoal"


class Mismatch(RankError):
    """Ranks made calls that do not fit together."""

    __module__ = "shoal"


class Deadlock(RankError):
    """Ranks wait for each other, and no thread is left to end the wait."""

    __module__ = "shoal"


class Timeout(RankError):
    """A wait outlasted its timeout."""

    __module__ = "shoal"


class CorruptCheckpoint(Error):
    """A checkpoint's files are damaged or incomplete."""

    __module__ = "shoal"


_KINDS: dict[str, type[RankError]] = {kind.__name__: kind for kind in (PeerLost, Mismatch, Deadlock, Timeout)}


@dataclass(frozen=True)
class Fault:
    """An error as data, to send to other ranks or to raise more than once."""

    kind: str  # the name of one of the errors above
    ranks: list[int]
    text: str

    @classmethod
    def of(cls, error: RankError) -> "Fault":
        name = next((name for name, kind in _KINDS.items() if isinstance(error, kind)), "Error")
        return cls(name, error.ranks, str(error))

    def error(self) -> Error:
        return _KINDS[self.kind](self.text, self.ranks) if self.kind in _KINDS else Error(self.text)


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """An exception and its causes."""
    seen = set()
    while error and id(error) not in seen:
        yield error
        seen.add(id(error))
        error = error.__cause__ or error.__context__


def with_culprits(error: BaseException | None) -> Iterator[RankError]:
    """Those of an exception and its causes that name ranks."""
    return (each for each in chain(error) if isinstance(each, RankError) and each.ranks)
