"""Rank 0's side of a join: it gathers everybody's card, checks that they fit, and hands out the list."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shoal import _wording
from shoal._mesh.connection import Connection, encode
from shoal._mesh.node import Node
from shoal._mesh.peer import Card

_LINGER_S = 3.0  # after a conflict, so that ranks that are a moment late hear of it too


@dataclass
class Claim:
    """What a process says of itself."""

    rank: int
    size: int
    version: str
    card: Card
    info: Any
    connection: Connection | None = None  # None for rank 0 itself

    @classmethod
    def from_json(cls, fields: dict[str, Any], connection: Connection | None = None) -> "Claim":
        card = Card.from_json(fields["card"])
        return cls(fields["rank"], fields["size"], fields["version"], card, fields["info"], connection)


def verdict(kind: str, ranks: list[int], text: str) -> dict[str, Any]:
    return {"error": kind, "ranks": ranks, "text": text}


def ended_early(rank: int, card: Card) -> dict[str, Any]:
    text = f"rank {rank} ({card.process}) ended while the others were joining. Read its output."
    return verdict("PeerLost", [rank], text)


def find_conflict(claims: list[Claim], names: list[int]) -> dict[str, Any] | None:
    """The error for claims that cannot belong to one job. `names` maps ranks in the group to global ranks."""

    def name(claim: Claim) -> int:
        return names[claim.rank] if 0 <= claim.rank < len(names) else claim.rank

    for field, label, cure in (
        ("version", "shoal version", "Install the same version on every host."),
        ("size", "world size", "Give every rank the same world size."),
    ):
        sides: dict[Any, list[int]] = {}
        for claim in claims:
            sides.setdefault(getattr(claim, field), []).append(name(claim))
        if len(sides) > 1:
            rows = _wording.table([(_wording.ranks(ranks), f"{label} {value}") for value, ranks in sides.items()])
            text = f"the ranks differ in {label}\n{rows}\n{cure}"
            return verdict("Mismatch", _wording.minority(list(sides.values())), text)
    holders: dict[int, list[str]] = {}
    for claim in claims:
        holders.setdefault(name(claim), []).append(claim.card.process)
    if twice := {rank: processes for rank, processes in holders.items() if len(processes) > 1}:
        rows = _wording.table([(f"rank {rank}", " and ".join(processes)) for rank, processes in twice.items()])
        text = f"several processes claim one rank\n{rows}\nGive each its own rank, and each job its own store."
        return verdict("Mismatch", list(twice), text)
    return None


class Muster:
    """Lives on the mesh's thread. It outlasts the join, to turn away a process that claims a taken rank."""

    def __init__(self, node: Node, own: Claim, names: list[int], secret: bytes) -> None:
        self._node = node
        self._claims = [own]
        self._names = names
        self._secret = secret
        self._changed = asyncio.Event()
        self._over = asyncio.Event()
        self._succeeded = False
        self._closing = False
        self._interruption: dict[str, Any] | None = None
        self._deaf: set[int] = set()  # ranks that were asked to listen on TCP, and have yet to say where

    def interrupt(self, answer: dict[str, Any]) -> None:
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
            self.interrupt(verdict("Timeout", missing, text))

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
        name = self._names[claim.rank] if 0 <= claim.rank < len(self._names) else claim.rank
        self.interrupt(ended_early(name, claim.card))

    async def run(self, listen: Callable[[bool], None]) -> dict[str, Any]:
        """The answer that every rank gets. `listen(wide)` makes this process listen on TCP."""
        answer: dict[str, Any] = {"retry": True}
        try:
            answer = await self._gather() or await self._open_ports(listen) or self._list()
            self._succeeded = "cards" in answer
            return answer
        finally:
            self._closing = True
            await self._send_all(answer)
            self._over.set()

    async def _gather(self) -> dict[str, Any] | None:
        loop = asyncio.get_running_loop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as linger:
                while not self._interruption and len(self._claims) < max(claim.size for claim in self._claims):
                    if linger.when() is None and find_conflict(self._claims, self._names):
                        linger.reschedule(loop.time() + _LINGER_S)
                    await self._next_change()
        self._closing = True
        return find_conflict(self._claims, self._names) or self._interruption

    async def _open_ports(self, listen: Callable[[bool], None]) -> dict[str, Any] | None:
        """Only a job that needs TCP listens on it."""
        first = self._claims[0].card
        if len(self._claims) == 1 or all(first.can_share_memory_with(claim.card) for claim in self._claims):
            return None
        wide = any(claim.card.host != first.host for claim in self._claims)
        listen(wide)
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

    def _list(self) -> dict[str, Any]:
        self._claims.sort(key=lambda claim: claim.rank)
        return {"cards": [c.card.to_json() for c in self._claims], "infos": [c.info for c in self._claims]}

    def _answer_latecomer(self, late: Claim) -> dict[str, Any]:
        """It is either a rival of a living rank, or early for the next join under this name."""
        peers = [self._node.find(claim.card.id) for claim in self._claims]
        stale = any(peer and peer.departure for peer in peers)
        if not self._succeeded or stale or any(late.card.is_same_process(c.card) for c in self._claims):
            return {"retry": True}
        return find_conflict([*self._claims, late], self._names) or {"retry": True}

    async def _send_all(self, answer: dict[str, Any]) -> None:
        data = encode(answer)
        sends = [claim.connection.send_encoded(data) for claim in self._claims if claim.connection]
        with contextlib.suppress(TimeoutError):  # a frozen rank reads nothing
            async with asyncio.timeout(self._node.liveness.timeout_s):
                await asyncio.gather(*sends, return_exceptions=True)

    async def _next_change(self) -> None:
        await self._changed.wait()
        self._changed.clear()
