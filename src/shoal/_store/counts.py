"""The integer rules of `add`, for the stores that compute it in the client. csrc/store has the same rules."""

from shoal._store.errors import not_a_number, overflow


def number(value: bytes | None) -> int | None:
    """The value as a 64-bit integer, or None if it is not one."""
    if value is None or len(value) > 20 or not value.removeprefix(b"-").isdigit():
        return None
    return int(value) if -(1 << 63) <= int(value) < 1 << 63 else None


def total(key: bytes, value: bytes | None, amount: int) -> int:
    """The key's value after `add`."""
    old = 0 if value is None else number(value)
    if old is None:
        raise not_a_number(key)
    if not -(1 << 63) <= old + amount < 1 << 63:
        raise overflow(key)
    return old + amount
