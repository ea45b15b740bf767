"""How the two ends of a TCP connection prove that they know one secret: by HMAC over two fresh nonces.

Only fields of a fixed size are read, and none is parsed. The listener speaks first, and gives its name. The
store's server is native, and has a handshake of its own: see csrc/store/wire.h.
"""

import hmac
import os
from collections.abc import Awaitable, Callable, Collection

Read = Callable[[int], Awaitable[bytes]]  # exactly that many
Write = Callable[[bytes], Awaitable[None]]

NAME_BYTES = 16

_MAGIC = b"shoal\0\0\1"
_NONCE_BYTES = _PROOF_BYTES = 32


class WrongSecret(ConnectionError):
    pass


async def admit(read: Read, write: Write, name: bytes, secrets: Collection[bytes]) -> bytes:
    """The listener's half. Returns the secret that was proved. A dialer without one gets nothing made from any."""
    assert len(name) == NAME_BYTES
    greeting = _MAGIC + name + os.urandom(_NONCE_BYTES)
    await write(greeting)
    if await read(len(_MAGIC)) != _MAGIC:
        raise ConnectionError("the other side is not shoal")
    challenge = greeting + await read(_NONCE_BYTES)
    proof = await read(_PROOF_BYTES)
    for secret in secrets:
        if hmac.compare_digest(proof, _proof(secret, b"dialer", challenge)):
            await write(_proof(secret, b"listener", challenge))
            return secret
    await write(bytes(_PROOF_BYTES))
    raise WrongSecret


async def introduce(read: Read, write: Write, name: bytes, secret: bytes) -> None:
    """The dialer's half. `name` is the listener's, or empty if any will do."""
    if (greeting := await read(len(_MAGIC))) == _MAGIC:
        greeting += await read(NAME_BYTES + _NONCE_BYTES)
    if not greeting.startswith(_MAGIC + name):
        raise ConnectionRefusedError("another program listens there")
    nonce = os.urandom(_NONCE_BYTES)
    await write(_MAGIC + nonce + _proof(secret, b"dialer", greeting + nonce))
    if not hmac.compare_digest(await read(_PROOF_BYTES), _proof(secret, b"listener", greeting + nonce)):
        raise WrongSecret("the two have different secrets. Give SHOAL_SECRET one value on all hosts")


def _proof(secret: bytes, role: bytes, challenge: bytes) -> bytes:
    return hmac.digest(secret, role + challenge, "sha256")
