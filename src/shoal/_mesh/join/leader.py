"""Rank 0's side of a join: it invites the others, checks that their claims fit, and hands out the list of ranks."""

import asyncio
import concurrent.futures
import contextlib
import secrets
import time

from shoal import _settings, _wording
from shoal._mesh.connection import Connection
from shoal._mesh.join import messages
from shoal._mesh.join.attempt import GRACE_S, Attempt, pauses
from shoal._mesh.join.messages import Answer, Claim, Joined, Listening, Refused, Retry, TimedOut, find_conflict
from shoal._mesh.join.secret import secret_to_text
from shoal._mesh.shortage import Shortage
from shoal._net import records
from shoal._net.addresses import is_loopback

_LINGER_S = 3.0  # after a conflict, so that ranks that are a moment late hear of it too


def lead(attempt: Attempt) -> Answer:
    """The answer is to retry, as a follower, if another process claims rank 0. That one will name both."""
    loop = attempt.node.loop
    attempt.secret = attempt.secret or secrets.token_bytes(32)
    collector = _ClaimCollector(attempt)
    attempt.missing = collector.missing
    attempt.node.listener.serve(Claim, collector.serve, attempt.token)
    outcome = loop.submit(collector.run())
    try:
        invitation, on_network = attempt.invite(), False
        pauses_s = pauses(0.02)
        while not concurrent.futures.wait([outcome], next(pauses_s)).done:
            if time.monotonic() > attempt.deadline:
                loop.call_soon(collector.time_out, attempt.timeout_s)
            elif lack := attempt.node.listener.shortage:
                raise Shortage(lack)
            elif dropout := attempt.find_dropout():
                loop.call_soon(collector.interrupt, dropout)
            elif attempt.invitation() != invitation:
                loop.call_soon(collector.interrupt, Retry())
                break
            elif not on_network and attempt.is_asked_for_remote_access():
                attempt.listen(on_network := True)
                invitation = attempt.invite(secret_to_text(attempt.secret, warn=True))
        return outcome.result()
    except Exception:
        # The store's host may have finished the join, and exited.
        if concurrent.futures.wait([outcome], GRACE_S).done and not outcome.exception():
            return outcome.result()
        raise
    finally:
        outcome.cancel()


class _ClaimCollector:
    """Runs on the mesh's thread. It outlasts the join, to refuse a second process that claims a taken rank."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._node = attempt.node
        self._global_ranks = attempt.global_ranks
        self._claims = [attempt.claim()]
        self._connections: list[Connection] = []
        self._changed = asyncio.Event()
        self._over = asyncio.Event()
        self._succeeded = False
        self._closing = False
        self._interruption: Answer | None = None
        self._ports_awaited: set[int] = set()  # ranks that were asked to listen on TCP, and have yet to say where

    def interrupt(self, answer: Answer) -> None:
        self._interruption = self._interruption or answer
        self._changed.set()

    def missing(self) -> list[int]:
        present = {claim.rank for claim in self._claims} - self._ports_awaited
        return [global_rank for rank, global_rank in enumerate(self._global_ranks) if rank not in present]

    def time_out(self, waited_s: float) -> None:
        missing = self.missing()
        text = (
            f"{_wording.ranks(missing)} of {len(self._global_ranks)} did not join within {waited_s:g} s\n"
            "Check that each was started, with the same address and world size, and read its output."
        )
        if missing:
            self.interrupt(messages.refusal("Timeout", missing, text))

    async def serve(self, connection: Connection, claim: Claim) -> None:
        if self._closing:
            await self._over.wait()
            return await connection.send(self._answer_latecomer(claim))
        connection.send_now(messages.Accepted())  # so that the final answer cannot overtake it
        self._claims.append(claim)
        self._connections.append(connection)
        self._changed.set()
        with contextlib.suppress(OSError):
            while True:
                match await connection.receive(Listening | TimedOut | Refused):
                    case Listening(peer):
                        claim.peer = peer
                        self._ports_awaited.discard(claim.rank)
                        self._changed.set()
                    case TimedOut(waited_s):
                        self.time_out(waited_s)
                    case Refused() as dropout:
                        self.interrupt(dropout)
        self.interrupt(messages.ended_early(claim.global_rank(self._global_ranks), claim.peer))

    async def run(self) -> Answer:
        """The answer that every rank gets."""
        answer: Answer = Retry()
        try:
            answer = await self._collect() or await self._open_ports() or self._list()
            self._succeeded = isinstance(answer, Joined)
            return answer
        finally:
            self._closing = True
            await self._send_all(answer)
            self._over.set()

    async def _collect(self) -> Answer | None:
        loop = asyncio.get_running_loop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as linger:
                while not self._interruption and len(self._claims) < max(claim.size for claim in self._claims):
                    if linger.when() is None and find_conflict(self._claims, self._global_ranks):
                        linger.reschedule(loop.time() + _LINGER_S)
                    await self._next_change()
        self._closing = True
        return find_conflict(self._claims, self._global_ranks) or self._interruption

    async def _open_ports(self) -> Answer | None:
        """Only a job that needs TCP listens on it, or one that more hosts may join."""
        own, *others = self._claims
        hub = _settings.run_hub()
        on_network = not all(connection.is_local for connection in self._connections) or not is_loopback(hub or "::1")
        if not on_network and not hub and all(own.peer.can_share_memory_with(claim.peer) for claim in others):
            return None
        self._attempt.listen(on_network)
        own.peer = self._node.me.info
        self._ports_awaited = {claim.rank for claim in others}
        ids_by_host = {own.peer.host: [own.peer.id]}
        for claim, connection in sorted(zip(others, self._connections, strict=True), key=lambda pair: pair[0].rank):
            lookalikes = ids_by_host.setdefault(claim.peer.host, [])
            # A rank on another host has proved that it knows the secret already.
            secret = self._attempt.secret if connection.is_local else None
            with contextlib.suppress(OSError):
                await connection.send(messages.Listen(on_network, secret, lookalikes))
            lookalikes.append(claim.peer.id)
        while not self._interruption and self._ports_awaited:
            await self._next_change()
        return self._interruption

    def _list(self) -> Joined:
        claims = sorted(self._claims, key=lambda claim: claim.rank)
        return Joined([claim.peer for claim in claims], [claim.payload for claim in claims])

    def _answer_latecomer(self, late: Claim) -> Answer:
        """It either claims the rank of a living process, or is early for the next join under this name."""
        peers = [self._node.peers.find(claim.peer.id) for claim in self._claims]
        stale = any(peer and peer.departure for peer in peers)
        if not self._succeeded or stale or any(late.peer.is_same_process(claim.peer) for claim in self._claims):
            return Retry()
        return find_conflict([*self._claims, late], self._global_ranks) or Retry()

    async def _send_all(self, answer: Answer) -> None:
        data = records.frame(answer)
        with contextlib.suppress(TimeoutError):  # a frozen rank reads nothing
            async with asyncio.timeout(self._node.liveness.timeout_s):
                await asyncio.gather(*(each.send_bytes(data) for each in self._connections), return_exceptions=True)

    async def _next_change(self) -> None:
        await self._changed.wait()
        self._changed.clear()
