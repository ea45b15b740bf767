def copy(to: int, source: int, nbytes: int, /) -> None:
    """Copies between two addresses, past the cache where the CPU can."""

def widen_bfloat16(to: int, source: int, count: int, /) -> None:
    """As `copy`, from `count` bfloat16 numbers into float32 ones."""
