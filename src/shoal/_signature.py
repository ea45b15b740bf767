"""What a call is, as data. Plans are made from it, ranks are compared by it, and errors describe it."""

import hashlib

import msgspec


class Sparse(msgspec.Struct, frozen=True):
    """The tensor and operator of a sparse all_reduce, whose entries travel as bytes."""

    dtype: str
    shape: tuple[int, ...]
    sparse_dim: int
    op: str


class Signature(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    kind: str  # such as "all_reduce" or "send"
    dtype: str = ""
    itemsize: int = 0
    counts: tuple[int, ...] = ()  # elements: one number, or one for each rank; for all_to_all see `splits`
    op: str = ""  # as the engine's kernels name them, or "avg" or "premul_sum"
    root: int = -1  # a rank in the group
    part: tuple[int, int] | None = None  # the n-th of so many collectives that make up one coalesced call
    sparse: Sparse | None = None
    shape: tuple[int, ...] | None = None  # of this rank's tensor or block, if the ranks must agree on it
    uneven: bool = False  # `counts` has only this rank's size, which the others need not share

    @property
    def splits(self) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        """Of an all_to_all: the elements that this rank sends to each rank, and those that it receives."""
        size = len(self.counts) // 2
        return (self.counts[:size], self.counts[size:]) if self.kind == "all_to_all" and not self.uneven else None

    @property
    def nbytes(self) -> int:
        """Of the call's tensor: the whole one in all_gather and reduce_scatter, and the input in all_to_all."""
        return sum(self.splits[0] if self.splits else self.counts) * self.itemsize

    def common(self) -> "Signature":
        """The part that must be equal on all ranks."""
        return msgspec.structs.replace(self, counts=()) if self.splits or self.uneven else self


def fingerprint(record: object) -> int:
    """A 64-bit hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(record).encode(), digest_size=8).digest(), "little")
