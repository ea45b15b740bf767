"""Which ranks link at the start."""

_FULLY_LINKED_RANKS = 16


def neighbours(rank: int, size: int) -> list[int]:
    """These watch each other's heartbeats and pass news on. Other pairs link on first use."""
    if size <= _FULLY_LINKED_RANKS:
        return [other for other in range(size) if other != rank]
    distances = [1 << power for power in range((size - 1).bit_length())]
    return sorted({(rank + sign * distance) % size for distance in distances for sign in (1, -1)})
