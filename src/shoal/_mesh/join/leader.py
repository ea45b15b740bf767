"""Rank 0's side of a join: it invites the others, checks that their claims fit, and hands out the list."""

import asyncio
import concurrent.futures
import contextlib
import secrets
import time
from typing import Any

from shoal import _wording
from shoal._mesh.connection import Connection, encode
from shoal._mesh.join.attempt import LAST_WORD_S, Attempt, pauses, service_of
from shoal._mesh.join.claims import Answer, Claim, ended_early, find_conflict, refusal
from shoal._mesh.join.secret import secret_to_text
from shoal._mesh.peer import Card

_LINGER_S = 3.0  # after a conflict, so that ranks that are a moment late hear of it too


def lead(attempt: Attempt) -> Answer:
    """The answer is to retry, as a guest, if another process claims rank 0. That one will name both."""
    loop = attempt.node.loop
    attempt.secret = attempt.secret or secrets.token_bytes(32)
    muster = _Muster(attempt, attempt.secret)
    attempt.missing = muster.missing
    attempt.node.listener.services[service_of(attempt.token)] = muster.serve
    outcome = loop.submit(muster.run())
    try:
        invitation, public = attempt.invite(), False
        pauses_s = pauses(0.02)
        while not concurrent.futures.wait([outcome], next(pauses_s)).done:
            if time.monotonic() > attempt.deadline:
                loop.call_soon(muster.give_up, attempt.timeout_s)
            elif attempt.invitation() != invitation:
                loop.call_soon(muster.interrupt, {"retry": True})
                break
            elif not public and attempt.has_knock():
                attempt.listen(True)
                invitation, public = attempt.invite(secret=secret_to_text(attempt.secret, warn=True)), True
        return outcome.result()
    except Exception:
        # The store's host may be done with the join, and gone.
        if concurrent.futures.wait([outcome], LAST_WORD_S).done and not outcome.exception():
            return outcome.result()
        raise
    finally:
        outcome.cancel()


class _Muster:
    """Gathers the claims, on the mesh's thread. It outlasts the join, to turn away a rival for a taken rank."""

    def __init__(self, attempt: Attempt, secret: bytes) -> None:
        self._attempt = attempt
        self._node = attempt.node
        self._claims = [Claim.from_json(attempt.claim())]
        self._names = attempt.names
        self._secret = secret
        self._changed = asyncio.Event()
        self._over = asyncio.Event()
        self._succeeded = False
        self._closing = False
        self._interruption: Answer | None = None
        self._deaf: set[int] = set()  # ranks that were asked to listen on TCP, and have yet to say where

    def interrupt(self, answer: Answer) -> None:
        self._interruption = self._interruption or answer
        self._changed.set()

    def missing(self) -> list[int]:
        present = {claim.rank for claim in self._claims} - self._deaf
        return [name for rank, name in enumerate(self._names) if rank not in present]

    def give_up(self, waited_s: float) -> None:
        missing = self.missing()
        text = (
            f"{_wording.ranks(missing)} of {len(self._names)} did not join within {waited_s:g} s\n"
            "Check that each was started, with the same address and world size, and read its output."
        )
        if missing:
            self.interrupt(refusal("Timeout", missing, text))

    async def serve(self, connection: Connection, request: dict[str, Any]) -> None:
        claim = Claim.from_json(request, connection)
        if self._closing:
            await self._over.wait()
            return await connection.send(self._answer_latecomer(claim))
        # Without waiting, so that no answer overtakes it.
        connection.socket.sendall(encode({"present": True}))
        self._claims.append(claim)
        self._changed.set()
        with contextlib.suppress(OSError):
            while True:
                fields = await connection.receive()
                if "card" in fields:
                    claim.card = Card.from_json(fields["card"])
                    self._deaf.discard(claim.rank)
                    self._changed.set()
                else:
                    self.give_up(fields["waited_s"])
        self.interrupt(ended_early(claim.name(self._names), claim.card))

    async def run(self) -> Answer:
        """The answer that every rank gets."""
        answer: Answer = {"retry": True}
        try:
            answer = await self._gather() or await self._open_ports() or self._list()
            self._succeeded = "cards" in answer
            return answer
        finally:
            self._closing = True
            await self._send_all(answer)
            self._over.set()

    async def _gather(self) -> Answer | None:
        loop = asyncio.get_running_loop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as linger:
                while not self._interruption and len(self._claims) < max(claim.size for claim in self._claims):
                    if linger.when() is None and find_conflict(self._claims, self._names):
                        linger.reschedule(loop.time() + _LINGER_S)
                    await self._next_change()
        self._closing = True
        return find_conflict(self._claims, self._names) or self._interruption

    async def _open_ports(self) -> Answer | None:
        """Only a job that needs TCP listens on it."""
        first = self._claims[0].card
        if len(self._claims) == 1 or all(first.can_share_memory_with(claim.card) for claim in self._claims):
            return None
        wide = any(claim.card.host != first.host for claim in self._claims)
        self._attempt.listen(wide)
        self._claims[0].card = self._node.card
        self._deaf = {claim.rank for claim in self._claims[1:]}
        for claim in self._claims[1:]:
            assert claim.connection is not None
            # A rank on another host has proved that it knows the secret already.
            secret = self._secret.hex() if claim.connection.is_local else None
            with contextlib.suppress(OSError):
                await claim.connection.send({"listen": wide, "secret": secret})
        while not self._interruption and self._deaf:
            await self._next_change()
        return self._interruption

    def _list(self) -> Answer:
        self._claims.sort(key=lambda claim: claim.rank)
        return {"cards": [c.card.to_json() for c in self._claims], "infos": [c.info for c in self._claims]}

    def _answer_latecomer(self, late: Claim) -> Answer:
        """It is either a rival of a living rank, or early for the next join under this name."""
        peers = [self._node.find(claim.card.id) for claim in self._claims]
        stale = any(peer and peer.departure for peer in peers)
        if not self._succeeded or stale or any(late.card.is_same_process(c.card) for c in self._claims):
            return {"retry": True}
        return find_conflict([*self._claims, late], self._names) or {"retry": True}

    async def _send_all(self, answer: Answer) -> None:
        data = encode(answer)
        sends = [claim.connection.send_encoded(data) for claim in self._claims if claim.connection]
        with contextlib.suppress(TimeoutError):  # a frozen rank reads nothing
            async with asyncio.timeout(self._node.liveness.timeout_s):
                await asyncio.gather(*sends, return_exceptions=True)

    async def _next_change(self) -> None:
        await self._changed.wait()
        self._changed.clear()
