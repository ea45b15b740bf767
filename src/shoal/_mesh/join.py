"""How processes find each other through a store.

Rank 0 puts an invitation in the store, and the others bring their cards straight to it. So the store sees
a few calls for each rank, and what an earlier job left in it misleads nobody: its rank 0 does not answer.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import json
import logging
import resource
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shoal import _errors, _settings
from shoal._core.engine import call_site
from shoal._mesh.connection import WrongSecret, dial, explain_failure
from shoal._mesh.muster import Claim, Muster, ended_early, verdict
from shoal._mesh.node import Node
from shoal._mesh.peer import Card, Peer
from shoal._net import addresses
from shoal._version import __version__

_FULLY_LINKED_RANKS = 16
_LAST_WORD_S = 2.0  # how long past its own deadline a rank waits to hear who is missing

_log = logging.getLogger("shoal")


@dataclass
class Roster:
    node: Node
    token: int  # random, and the same on all members
    peers: list[Peer]  # by rank
    infos: list[Any]

    def close(self) -> None:
        """Frees the ranks for other processes to claim."""
        self.node.listener.services.pop(_service(self.token), None)


def join(
    node: Node,
    store: Any,
    name: str,
    rank: int,
    size: int,
    timeout_s: float,
    info: Any = None,
    global_ranks: Sequence[int] | None = None,
) -> Roster:
    """Waits until `size` processes have joined under this name, and links this one to its neighbours."""
    if not 0 <= rank < size:
        raise ValueError(f"the rank is {rank}, but a world of {size} has the ranks 0 to {size - 1}")
    _allow_descriptors(4 * size + 512)
    names = list(global_ranks or range(size))
    attempt = _Join(node, store, f"shoal/join/{name}", names, rank, timeout_s, info)
    node.reporters["join"] = attempt.report
    try:
        answer = attempt.host() if rank == 0 else attempt.attend()
    finally:
        node.reporters.pop("join", None)
    if "error" in answer:
        kinds = {"Mismatch": _errors.Mismatch, "Timeout": _errors.Timeout, "PeerLost": _errors.PeerLost}
        raise kinds[answer["error"]](answer["text"], answer["ranks"])
    peers = [node.meet(Card.from_json(card), attempt.secret) for card in answer["cards"]]
    for peer, global_rank in zip(peers, names, strict=True):
        if global_ranks or peer.rank is None:  # RPC may number the same processes in another way
            peer.rank = global_rank
    node.note_crowding()
    attempt.link([peers[other] for other in neighbours(rank, size)])
    return Roster(node, attempt.token, peers, answer["infos"])


def neighbours(rank: int, size: int) -> list[int]:
    """The ranks that link at the start, to watch each other and pass news on. Others link on first use."""
    if size <= _FULLY_LINKED_RANKS:
        return [other for other in range(size) if other != rank]
    distances = [1 << power for power in range((size - 1).bit_length())]
    return sorted({(rank + sign * distance) % size for distance in distances for sign in (1, -1)})


def publish(node: Node, store: Any, key: str) -> None:
    """Puts this process's card in the store, for jobs whose members come and go."""
    host = _host_of(store)
    wide = bool(_settings.interface() or (host and not addresses.is_loopback(host)))
    secret = None
    if wide or not node.card.shares_memory:
        secret = _settings.secret() or next(iter(node.listener.secrets), secrets.token_bytes(32))
        node.listen(addresses.advertised(host) if wide else addresses.loopback(), secret)
    store.set(key, json.dumps({"card": node.card.to_json(), "secret": _to_store(secret, warn=wide)}))


def look_up(node: Node, store: Any, key: str) -> Peer:
    """The process that published itself under this key."""
    entry = json.loads(store.get(key))
    peer = node.meet(Card.from_json(entry["card"]), _from_store(entry["secret"]))
    node.note_crowding()
    return peer


class _Join:
    """One process's part in a join. Store calls stay on the caller's thread."""

    def __init__(
        self, node: Node, store: Any, key: str, names: list[int], rank: int, timeout_s: float, info: Any
    ) -> None:
        self.token = secrets.randbits(63)
        self.secret = _settings.secret()
        self._node = node
        self._store = store
        self._store_host = _host_of(store)
        self._key = key
        self._knock_key = f"{key}/from-afar"
        self._names = names
        self._timeout_s = timeout_s
        self._deadline = time.monotonic() + timeout_s
        self._claim = {"rank": rank, "size": len(names), "version": __version__, "info": info}
        self._trouble = ""
        self._muster: Muster | None = None
        self._site = call_site()
        if _settings.interface():
            addresses.advertised(None)  # a wrong name is an error here, and not on the mesh's thread

    def report(self) -> dict[str, Any]:
        """For `shoal status`. Only rank 0 knows who is missing."""
        return {
            "job": f"{self.token:016x}",
            "rank": self._names[self._claim["rank"]],
            "missing": self._muster.missing() if self._muster else [],
            "site": self._site,
        }

    def host(self) -> dict[str, Any]:
        node = self._node
        self.secret = self.secret or secrets.token_bytes(32)
        muster = self._muster = Muster(node, Claim.from_json(self._own_claim()), self._names, self.secret)
        node.listener.services[_service(self.token)] = muster.serve
        outcome = node.loop.submit(muster.run(self._listen))
        try:
            invitation = self._invite(None)
            public = False
            for pause_s in _pauses(0.02):
                if concurrent.futures.wait([outcome], pause_s).done:
                    return outcome.result()
                if time.monotonic() > self._deadline:
                    node.loop.call_soon(muster.give_up, self._timeout_s)
                elif self._store.get(self._key) != invitation:
                    # Another process claims rank 0. It will name us both.
                    node.loop.call_soon(muster.interrupt, {"retry": True})
                    answer = outcome.result()
                    return self.attend() if "retry" in answer else answer
                elif not public and self._read(self._knock_key) == str(self.token).encode():
                    self._listen(True)
                    invitation, public = self._invite(_to_store(self.secret, warn=True)), True
            raise AssertionError("unreachable")
        except Exception:
            # The store's host may be done with the join, and gone.
            if concurrent.futures.wait([outcome], _LAST_WORD_S).done and not outcome.exception():
                return outcome.result()
            raise
        finally:
            outcome.cancel()

    def attend(self) -> dict[str, Any]:
        knocked = None
        for pause_s in _pauses(0.002):
            if text := self._read(self._key):
                invitation = json.loads(text)
                card = Card.from_json(invitation["card"])
                self.token = invitation["token"]
                if card.host != self._node.card.host and "secret" not in invitation:
                    if knocked != self.token:
                        self._store.set(self._knock_key, str(knocked := self.token))
                else:
                    self.secret = _from_store(invitation.get("secret"))
                    answer = self._visit(card, text)
                    if "retry" not in answer:
                        return answer
            if time.monotonic() > self._deadline:
                break
            time.sleep(pause_s)
        leader = self._names[0]
        problem = f"cannot be reached: {self._trouble}." if self._trouble else "did not join"
        advice = "" if self._trouble else "\nCheck that it was started, with the same address, and read its output."
        return verdict("Timeout", [leader], f"after {self._timeout_s:g} s, rank {leader} {problem}{advice}")

    def link(self, peers: list[Peer]) -> None:
        for peer in peers:
            self._node.connect(peer)
        deadline = max(self._deadline, time.monotonic() + _LAST_WORD_S)
        for pause_s in _pauses(0.001):
            unlinked = [peer for peer in peers if peer.link != "up"]
            if not unlinked:
                return
            lost = [peer for peer in self._node.liveness.departed if peer in unlinked]
            if lost or time.monotonic() > deadline:
                peer = (lost or unlinked)[0]
                trouble = peer.trouble or explain_failure(self._node.card, peer.card, "no answer")
                problem = peer.departure.describe() if peer.departure else f"cannot be reached: {trouble}"
                kind = _errors.PeerLost if lost else _errors.Timeout
                raise kind(f"{peer.name} {problem}.", [peer.rank or 0])
            time.sleep(pause_s)

    def _visit(self, card: Card, invitation: bytes) -> dict[str, Any]:
        """Brings this rank's card to rank 0. An old invitation may lead nowhere, so watch for a new one."""
        answered = asyncio.Event()
        outcome = self._node.loop.submit(self._converse(card, answered))
        try:
            while not concurrent.futures.wait([outcome], 0.2).done:
                if time.monotonic() > self._deadline + _LAST_WORD_S:
                    self._trouble = explain_failure(self._node.card, card, "no answer")
                    return {"retry": True}
                if not answered.is_set() and self._read(self._key) != invitation:
                    return {"retry": True}
            return outcome.result()
        finally:
            outcome.cancel()

    async def _converse(self, card: Card, answered: asyncio.Event) -> dict[str, Any]:
        leader = self._names[0]
        local = card.host == self._node.card.host
        try:
            with await dial(card, self.secret, local=local) as connection:
                answered.set()
                self._trouble = ""
                await connection.send({"ask": _service(self.token), **self._own_claim()})
                if "present" not in (answer := await connection.receive()):
                    return answer

                async def give_up() -> None:
                    await asyncio.sleep(self._deadline - time.monotonic())
                    with contextlib.suppress(OSError):
                        await connection.send({"waited_s": self._timeout_s})

                timer = asyncio.ensure_future(give_up())
                try:
                    while "listen" in (answer := await connection.receive()):
                        self.secret = bytes.fromhex(answer["secret"]) if answer["secret"] else self.secret
                        self._listen(answer["listen"])
                        await connection.send({"card": self._node.card.to_json()})
                    return answer
                except ConnectionError:
                    return ended_early(leader, card)
                finally:
                    timer.cancel()
        except WrongSecret as error:
            text = f"rank {leader} ({card.process}) refused this rank: {error}."
            return verdict("Mismatch", [leader, self._names[self._claim["rank"]]], text)
        except OSError as error:
            self._trouble = "" if local else explain_failure(self._node.card, card, error)
            return {"retry": True}

    def _own_claim(self) -> dict[str, Any]:
        return {**self._claim, "card": self._node.card.to_json()}

    def _invite(self, secret: str | None) -> bytes:
        fields = {"token": self.token, "card": self._node.card.to_json()}
        text = json.dumps(fields if secret is None else {**fields, "secret": secret})
        self._store.set(self._key, text)
        return text.encode()

    def _listen(self, wide: bool) -> None:
        assert self.secret is not None
        self._node.listen(addresses.advertised(self._store_host) if wide else addresses.loopback(), self.secret)

    def _read(self, key: str) -> bytes | None:
        """A store's own `wait` may ignore Ctrl-C, so never wait in it."""
        return bytes(self._store.get(key)) if self._store.check([key]) else None


def _service(token: int) -> str:
    return f"join {token}"


def _pauses(first_s: float) -> Iterator[float]:
    while True:
        yield first_s
        first_s = min(first_s * 1.5, 0.2)


def _host_of(store: Any) -> str | None:
    """The host of a network store, under any number of prefixes."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None)


def _to_store(secret: bytes | None, *, warn: bool) -> str:
    """SHOAL_SECRET itself never enters a store."""
    if secret is None or _settings.secret():
        return ""
    if warn:
        _warn_of_stored_secret()
    return secret.hex()


def _from_store(text: str | None) -> bytes | None:
    return _settings.secret() or (bytes.fromhex(text) if text else None)


@functools.cache
def _warn_of_stored_secret() -> None:
    _log.warning(
        "shoal: this job spans hosts and SHOAL_SECRET is not set, so a random secret goes through its store. "
        "Whoever can read that store can join the job. Set SHOAL_SECRET to one value on all hosts."
    )


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
