"""How a job's secret travels as text, through a store or a file. SHOAL_SECRET itself is never written down."""

import functools
import logging

from shoal import _settings

_log = logging.getLogger("shoal")


def secret_to_text(secret: bytes | None, *, warn: bool = False) -> str:
    """`warn` is for a secret that guards ports on the network."""
    if secret is None or _settings.secret():
        return ""
    if warn:
        _warn_of_stored_secret()
    return secret.hex()


def secret_from_text(text: str | None) -> bytes | None:
    return _settings.secret() or (bytes.fromhex(text) if text else None)


@functools.cache
def _warn_of_stored_secret() -> None:
    _log.warning(
        "shoal: this job spans hosts and SHOAL_SECRET is not set, so a random secret goes through its store. "
        "Whoever can read that store can join the job. Set SHOAL_SECRET to one value on all hosts."
    )
