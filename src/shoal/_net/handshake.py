"""Mutual authentication by a shared secret, for the mesh, the launchers and the store.

    listener  the greeting: magic (8 bytes), its name (16), a nonce (32), extra fields
    dialer    the same magic, a nonce (32), extra fields, its proof (32)
    listener  its proof (32), or zeros as a refusal

A proof is the HMAC-SHA-256 of the sender's role, the greeting, and the dialer's nonce and extra fields. Every field
has a fixed size, so nothing is parsed for a stranger. The magic names the service and its version, so a proof for one
service is useless at another. Only the store has extra fields; its listener is native (csrc/store/wire.h).
"""

import hmac
import os
from collections.abc import Awaitable, Callable, Collection

Read = Callable[[int], Awaitable[bytes]]  # exactly that many
Write = Callable[[bytes], Awaitable[None]]

NAME_BYTES = 16
PROOF_BYTES = _NONCE_BYTES = 32

_MAGIC = b"shoal\0\0\1"


class WrongSecret(ConnectionError):
    pass


class Answer:
    """The dialer's reply to a greeting, with no I/O: send `data`, then `verify` the listener's proof."""

    def __init__(self, greeting: bytes, secret: bytes, extra: bytes = b"") -> None:
        fields = os.urandom(_NONCE_BYTES) + extra
        self.data = greeting[: len(_MAGIC)] + fields + _proof(secret, b"dialer", greeting + fields)
        self._expected = _proof(secret, b"listener", greeting + fields)

    def verify(self, proof: bytes) -> None:
        if not hmac.compare_digest(proof, self._expected):
            raise WrongSecret("the two have different secrets. Give SHOAL_SECRET one value on all hosts")


async def admit(read: Read, write: Write, name: bytes, secrets: Collection[bytes]) -> bytes:
    """The listener's half. Returns the secret that was proved. A dialer that proves none learns nothing of any."""
    assert len(name) == NAME_BYTES
    greeting = _MAGIC + name + os.urandom(_NONCE_BYTES)
    await write(greeting)
    if await read(len(_MAGIC)) != _MAGIC:
        raise ConnectionError("the other side is not shoal")
    challenge = greeting + await read(_NONCE_BYTES)
    proof = await read(PROOF_BYTES)
    for secret in secrets:
        if hmac.compare_digest(proof, _proof(secret, b"dialer", challenge)):
            await write(_proof(secret, b"listener", challenge))
            return secret
    await write(bytes(PROOF_BYTES))
    raise WrongSecret


async def introduce(read: Read, write: Write, name: bytes, secret: bytes) -> None:
    """The dialer's half. `name` is the listener's, or empty if any will do."""
    if (greeting := await read(len(_MAGIC))) == _MAGIC:
        greeting += await read(NAME_BYTES + _NONCE_BYTES)
    if not greeting.startswith(_MAGIC + name):
        raise ConnectionRefusedError("another program listens there")
    answer = Answer(greeting, secret)
    await write(answer.data)
    answer.verify(await read(PROOF_BYTES))


def _proof(secret: bytes, role: bytes, challenge: bytes) -> bytes:
    return hmac.digest(secret, role + challenge, "sha256")
