def copy(to: int, source: int, nbytes: int, /) -> None:
    """Copies between two addresses, past the cache where the CPU can."""
