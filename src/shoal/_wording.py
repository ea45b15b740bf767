"""How messages speak of ranks."""

import itertools
from collections.abc import Iterable, Sequence


def ranks(numbers: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0-2, 5"."""
    return numbered("rank", numbers)


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """Such as "host 3" or "hosts 0-2, 5"."""
    distinct = set(numbers)
    return f"{noun}{'' if len(distinct) == 1 else 's'} {_spans(distinct)}"


def _spans(numbers: Iterable[int]) -> str:
    """Such as "0-2, 5"."""
    pieces = []
    for _, pairs in itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        pieces.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return ", ".join(pieces)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Indented lines, with the columns lined up."""
    widths = [max(map(len, column)) for column in itertools.zip_longest(*rows, fillvalue="")]
    return "\n".join(("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows)


def minority(sides: Sequence[Sequence[int]]) -> list[int]:
    """Whom to blame when ranks disagree: all but the largest side, or everybody if no side is the largest."""
    ordered = sorted(sides, key=len, reverse=True)
    outvoted = ordered[1:] if len(ordered) > 1 and len(ordered[0]) > len(ordered[1]) else ordered
    return sorted({rank for side in outvoted for rank in side})


def printable(text: str, keep: str = "") -> str:
    """Text that cannot steer a terminal."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)
