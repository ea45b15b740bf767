"""Benchmarks of shoal beside its peers.

A suite is a module here with `run(options: Options) -> Iterator[Row]`. It measures shoal and the peer in the
same run, and checks the results that it times.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    quick: bool = False  # small sizes and few repeats: shows that a suite works, not how fast shoal is
    rewrite: bool = False  # write to the buffers between calls, as training does
    only: str = ""  # measure just the cases whose name contains this


@dataclass(frozen=True)
class Row:
    case: str
    seconds: float  # shoal's median; 0 in a row that only has a note
    peers: dict[str, float]  # each peer's median, in seconds
    note: str = ""


def size_name(nbytes: int) -> str:
    unit, shift = next((unit, shift) for unit, shift in (("MiB", 20), ("KiB", 10), ("B", 0)) if nbytes >> shift)
    return f"{nbytes >> shift} {unit}"
