"""The specification of each collective: its buffers before and after. The simulator checks plans against it."""

from typing import NamedTuple

from shoal._collectives.symbolic import Term
from shoal._signature import Signature

SHARING_A_BLOCK = ("all_gather", "reduce_scatter", "gather", "scatter")  # buffer 0 may be buffer 1 + rank


class Buffer(NamedTuple):
    nbytes: int
    before: Term | None
    after: Term


def rounds_once(call: Signature) -> bool:
    """Within a host, 16-bit floats are reduced in float32, and no partial result is rounded to 16 bits."""
    return call.dtype in ("float16", "bfloat16", "complex32") and call.op in ("sum", "avg", "premul_sum", "product")


def buffers(call: Signature, rank: int, size: int) -> list[Buffer]:
    sizes = [count * call.itemsize for count in call.counts]
    ranks, is_root = range(size), rank == call.root

    def given(nbytes: int, block: int = 0) -> Buffer:
        return Buffer(nbytes, Term(block, 1 << rank), Term(block, 1 << rank))

    def got(nbytes: int, sender: int, block: int = 0) -> Buffer:
        return Buffer(nbytes, None, Term(block, 1 << sender))

    def total(block: int = 0) -> Term:
        return Term(block, (1 << size) - 1, size if call.op == "avg" else 1)

    match call.kind:
        case "barrier":
            return []
        case "all_reduce":
            return [given(sizes[0])._replace(after=total())]
        case "reduce":
            return [given(sizes[0])._replace(after=total()) if is_root else given(sizes[0])]
        case "broadcast":
            return [given(sizes[0]) if is_root else got(sizes[0], call.root)]
        case "all_gather":
            return [given(sizes[rank]), *(got(sizes[other], other) for other in ranks)]
        case "reduce_scatter":
            return [Buffer(sizes[rank], None, total(rank)), *(given(sizes[other], other) for other in ranks)]
        case "gather":
            return [given(sizes[0]), *(got(sizes[0], other) for other in ranks if is_root)]
        case "scatter":
            return [got(sizes[0], call.root, rank), *(given(sizes[0], other) for other in ranks if is_root)]
        case "all_to_all":
            inputs = [given(sizes[other], other) for other in ranks]
            return [*inputs, *(got(sizes[size + other], other, rank) for other in ranks)]
    raise ValueError(f"there is no collective named {call.kind!r}")
