"""Values as counts, for the kinds of store that add in the client. csrc/store has the same rules."""

from shoal._store.errors import not_a_number, overflow


def number(value: bytes | None) -> int | None:
    """The count that a value spells, if it is one."""
    if value is None or len(value) > 20 or not value.removeprefix(b"-").isdigit():
        return None
    return int(value) if -(1 << 63) <= int(value) < 1 << 63 else None


def total(key: bytes, value: bytes | None, amount: int) -> int:
    """What `add` makes of a key's value."""
    old = 0 if value is None else number(value)
    if old is None:
        raise not_a_number(key)
    if not -(1 << 63) <= old + amount < 1 << 63:
        raise overflow(key)
    return old + amount
