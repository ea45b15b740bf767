"""What a store raises. `torch_store` makes each an instance of torch's class for the same event too."""

from shoal._errors import Error, Timeout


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


class Missing(Exception):
    """How a kind of store reports a timeout: the first of the keys that it lacks, and their number."""

    def __init__(self, keys: list[bytes], count: int = 0) -> None:
        self.keys, self.count = keys, count or len(keys)

    def as_timeout(self, url: str, timeout_s: float) -> StoreTimeout:
        shown = self.keys[:20]
        names = ", ".join(repr(key.decode()) for key in shown)
        rest = f" and {self.count - len(shown):,} more" if self.count > len(shown) else ""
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
