"""The other ranks' side of a join: each follows the invitation, and brings its claim to rank 0."""

import asyncio
import concurrent.futures
import contextlib
import json
import time

from shoal._mesh.connection import Connection, WrongSecret, dial, explain_failure
from shoal._mesh.join.attempt import LAST_WORD_S, Attempt, pauses, service_of
from shoal._mesh.join.claims import Answer, ended_early, refusal
from shoal._mesh.join.secret import secret_from_text
from shoal._mesh.peer import Card


class Guest:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._node = attempt.node
        self._leader = attempt.names[0]
        self._trouble = ""  # why rank 0 could not be reached

    def attend(self) -> Answer:
        attempt, knocked = self._attempt, None
        for pause_s in pauses(0.002):
            if text := attempt.invitation():
                invitation = json.loads(text)
                card = Card.from_json(invitation["card"])
                attempt.token = invitation["token"]
                if card.host == self._node.card.host or "secret" in invitation:
                    attempt.secret = secret_from_text(invitation.get("secret"))
                    if "retry" not in (answer := self._visit(card, text)):
                        return answer
                elif knocked != attempt.token:
                    attempt.knock()
                    knocked = attempt.token
            if time.monotonic() > attempt.deadline:
                break
            time.sleep(pause_s)
        absent = "did not join\nCheck that it was started, with the same address, and read its output."
        problem = f"cannot be reached: {self._trouble}." if self._trouble else absent
        return refusal("Timeout", [self._leader], f"after {attempt.timeout_s:g} s, rank {self._leader} {problem}")

    def _visit(self, card: Card, invitation: bytes) -> Answer:
        """An old invitation may lead nowhere, so this watches for a new one until rank 0 has answered."""
        answered = asyncio.Event()
        outcome = self._node.loop.submit(self._converse(card, answered))
        try:
            while not concurrent.futures.wait([outcome], 0.2).done:
                if time.monotonic() > self._attempt.deadline + LAST_WORD_S:
                    self._trouble = explain_failure(self._node.card, card, "no answer")
                    return {"retry": True}
                if not answered.is_set() and self._attempt.invitation() != invitation:
                    return {"retry": True}
            return outcome.result()
        finally:
            outcome.cancel()

    async def _converse(self, card: Card, answered: asyncio.Event) -> Answer:
        attempt, local = self._attempt, card.host == self._node.card.host
        try:
            with await dial(card, attempt.secret, local=local) as connection:
                answered.set()
                self._trouble = ""
                await connection.send({"ask": service_of(attempt.token), **attempt.claim()})
                answer = await connection.receive()
                return await self._await_the_others(connection, card) if "present" in answer else answer
        except WrongSecret as error:
            text = f"rank {self._leader} ({card.process}) refused this rank: {error}."
            return refusal("Mismatch", [self._leader, attempt.names[attempt.rank]], text)
        except OSError as error:
            self._trouble = "" if local else explain_failure(self._node.card, card, error)
            return {"retry": True}

    async def _await_the_others(self, connection: Connection, card: Card) -> Answer:
        attempt = self._attempt

        async def give_up() -> None:
            await asyncio.sleep(attempt.deadline - time.monotonic())
            with contextlib.suppress(OSError):
                await connection.send({"waited_s": attempt.timeout_s})

        timer = asyncio.ensure_future(give_up())
        try:
            while "listen" in (answer := await connection.receive()):
                attempt.secret = bytes.fromhex(answer["secret"]) if answer["secret"] else attempt.secret
                attempt.listen(answer["listen"])
                await connection.send({"card": self._node.card.to_json()})
            return answer
        except ConnectionError:
            return ended_early(self._leader, card)
        finally:
            timer.cancel()
