"""Benchmarks of shoal beside its peers.

A suite is a module here with `run(options: Options) -> Iterator[Row]`. It measures shoal and the peer in the
same run, and checks the results that it times. It may also have `tables(rows) -> str`, which sums it up in Markdown.
"""

from dataclasses import dataclass
from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20
WRAPPER = "torch's wrapper"  # among a row's peers: the part of a call that no backend can avoid


@dataclass(frozen=True)
class Options:
    quick: bool = False  # small sizes and few repeats: shows that a suite works, not how fast shoal is
    rewrite: bool = False  # write to an RPC's tensor between calls; a collective's input is always written afresh
    only: str = ""  # measure just the cases whose name contains this

    # For the suites that time cells. Where one is empty, the suite chooses.
    calls: tuple[str, ...] = ()
    sizes: tuple[int, ...] = ()
    ranks: tuple[int, ...] = ()
    transports: tuple[str, ...] = ()
    mpis: tuple[str, ...] = ()
    seconds: float = 0  # to spend on a cell


class Cell(NamedTuple):
    """One call at one size, in one setting."""

    call: str
    nbytes: int  # of one rank's block; 0 for a barrier
    ranks: int = 2
    transport: str = "shm"

    @property
    def setting(self) -> str:
        return f"{self.ranks} ranks{' over TCP' if self.transport == 'tcp' else ''}"

    @property
    def name(self) -> str:
        return f"{self.setting}, {self.call}" + (f" {size_name(self.nbytes)}" if self.nbytes else "")


@dataclass(frozen=True)
class Row:
    case: str
    seconds: float  # shoal's median; 0 in a row that only has a note
    peers: dict[str, float]  # each peer's median, in seconds
    note: str = ""
    cell: Cell | None = None

    @property
    def net_seconds(self) -> float:
        return self.seconds - self.peers.get(WRAPPER, 0)

    @property
    def mpi(self) -> str | None:
        """The MPI among a cell's peers."""
        return next((peer for peer in self.peers if self.cell and peer not in ("gloo", WRAPPER)), None)

    def times_faster(self, peer: str) -> float:
        """gloo is called through torch's wrapper too, so only beside an MPI is the wrapper's time taken off."""
        return self.peers[peer] / (self.net_seconds if peer == self.mpi else self.seconds)


def size_name(nbytes: int) -> str:
    units = (("MiB", MIB), ("KiB", KIB), ("B", 1))
    return next(f"{nbytes // scale} {unit}" for unit, scale in units if nbytes % scale == 0)
