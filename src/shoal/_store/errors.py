"""What a store raises. `torch_store` makes each an instance of torch's class for the same event too."""

from shoal._errors import Error, Timeout

_KEYS_SHOWN = 20


class StoreError(Error):
    """A call that the store cannot carry out."""


class StoreTimeout(StoreError, Timeout):
    """Keys did not come in time."""


class QueueEmpty(StoreError):
    """A pop that was not to block found nothing."""


class StoreUnreachable(StoreError):
    """The store cannot be reached or hosted, or it has gone."""


class ConnectTimeout(StoreUnreachable, Timeout):
    """The store did not answer in time."""


class Refused(StoreUnreachable):
    """The store and this client do not trust or understand each other, so trying again is useless."""


def missing(url: str, timeout_s: float, keys: list[bytes], count: int = 0) -> StoreTimeout:
    """`count` is how many keys the store lacks, if `keys` are only the first of them."""
    names = ", ".join(repr(key.decode()) for key in keys[:_KEYS_SHOWN])
    more = (count or len(keys)) - _KEYS_SHOWN
    rest = f" and {more:,} more" if more > 0 else ""
    return StoreTimeout(
        f"Wait timeout after {timeout_s:g} s: {url} still lacks {names}{rest}. "
        "Look at the process that should have set them."
    )


def closed(url: str) -> StoreError:
    return StoreError(f"This client of {url} is closed.")


def not_a_number(key: bytes) -> StoreError:
    return StoreError(f"Cannot add to {key.decode()!r}: its value is not a whole number. It is unchanged.")


def overflow(key: bytes) -> StoreError:
    return StoreError(f"Cannot add to {key.decode()!r}: the sum does not fit in 64 bits. It is unchanged.")


def too_long(key: bytes, limit: int) -> ValueError:
    return ValueError(f"Cannot append to {key.decode()!r}: it would pass {limit:,} bytes. It is unchanged.")


def too_much(limit: int) -> ValueError:
    return ValueError(f"These keys hold more than the {limit:,} bytes that one call may return. Split it.")


def watch_lost(prefix: bytes) -> StoreError:
    return StoreError(f"The watch of {prefix.decode()!r} fell too far behind and missed changes. Start a new one.")
