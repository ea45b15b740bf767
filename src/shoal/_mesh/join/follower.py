"""The other ranks' side of a join: each follows the invitation, and brings its claim to rank 0."""

import asyncio
import concurrent.futures
import contextlib
import time

from shoal._mesh import shortage
from shoal._mesh.connection import Connection, OtherUser, WrongSecret, dial_nearest, dial_unix, explain_failure
from shoal._mesh.join import dropout
from shoal._mesh.join.attempt import GRACE_S, Attempt, pauses
from shoal._mesh.join.messages import (
    Accepted,
    Answer,
    Contact,
    Listen,
    Listening,
    Retry,
    TimedOut,
    ended_early,
    refusal,
)
from shoal._mesh.join.secret import secret_from_text
from shoal._mesh.peer import PeerInfo
from shoal._net import records


class Follower:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._me = attempt.node.me
        self._leader = attempt.global_ranks[0]
        self._dial_error = ""  # why rank 0 could not be reached
        self._far_token = 0  # of the last invitation whose author's unix socket was of no use
        self._asked_token = 0  # of the last invitation that this rank asked to be opened to other hosts

    def follow(self) -> Answer:
        attempt = self._attempt
        for pause_s in pauses(0.002):
            if (invitation := attempt.invitation()) and not isinstance(answer := self._try(invitation), Retry):
                return answer
            if refused := attempt.find_dropout():
                return refused
            if time.monotonic() > attempt.deadline:
                break
            time.sleep(pause_s)
        absent = "did not join\nCheck that it was started, with the same address, and read its output."
        problem = f"cannot be reached: {self._dial_error}." if self._dial_error else absent
        return refusal("Timeout", [self._leader], f"after {attempt.timeout_s:g} s, rank {self._leader} {problem}")

    def _try(self, invitation: bytes) -> Answer:
        """A stale invitation leads nowhere, so this watches for a new one until rank 0 has answered."""
        attempt = self._attempt
        try:
            contact = records.decode(invitation, Contact)
        except ValueError:
            self._dial_error = "its address in the store was written by another version of shoal"
            return Retry()
        attempt.token = contact.token
        if contact.secret is None and (contact.peer.host != self._me.info.host or contact.token == self._far_token):
            if self._asked_token != contact.token:
                attempt.ask_for_remote_access()
                self._asked_token = contact.token
            return Retry()
        attempt.secret = secret_from_text(contact.secret)
        answered = asyncio.Event()
        outcome = attempt.node.loop.submit(self._claim(contact.peer, answered))
        try:
            while not concurrent.futures.wait([outcome], 0.2).done:
                if time.monotonic() > attempt.deadline + GRACE_S:
                    self._dial_error = explain_failure(self._me.info, contact.peer, "no answer")
                    return Retry()
                if not answered.is_set() and (attempt.invitation() != invitation or attempt.find_dropout()):
                    return Retry()
            return outcome.result()
        finally:
            outcome.cancel()

    async def _claim(self, leader: PeerInfo, answered: asyncio.Event) -> Answer:
        attempt = self._attempt
        try:
            with await dial_nearest(self._me.info, leader, attempt.secret) as connection:
                self._dial_error = ""
                await connection.request(attempt.claim(), attempt.token)
                answer = await connection.receive(Accepted | Answer)
                answered.set()
                return await self._await_the_others(connection, leader) if isinstance(answer, Accepted) else answer
        except WrongSecret as error:
            text = f"rank {self._leader} ({leader.process}) refused this rank: {error}."
            return refusal("Mismatch", [self._leader, attempt.global_ranks[attempt.rank]], text)
        except OSError as error:
            if shortage.describe(error):
                raise
            if isinstance(error, ConnectionRefusedError | OtherUser):  # stale, or from a host that looks like this one
                self._far_token = attempt.token
            seems_stale = leader.host == self._me.info.host and isinstance(error, ConnectionError)
            self._dial_error = "" if seems_stale else explain_failure(self._me.info, leader, error)
            return Retry()

    async def _await_the_others(self, connection: Connection, leader: PeerInfo) -> Answer:
        attempt = self._attempt

        async def time_out() -> None:
            await asyncio.sleep(attempt.deadline - time.monotonic())
            with contextlib.suppress(OSError):
                await connection.send(TimedOut(attempt.timeout_s))

        timer = asyncio.ensure_future(time_out())
        try:
            while isinstance(answer := await connection.receive(Listen | Answer), Listen):
                attempt.secret = answer.secret or attempt.secret
                attempt.listen(answer.on_network)
                await self._settle_host(answer.lookalikes)
                with contextlib.suppress(ConnectionError):  # rank 0 may have left, and its reason is still to be read
                    await connection.send(Listening(self._me.info))
            return answer
        except ConnectionError:
            return ended_early(self._leader, leader)
        except (OSError, MemoryError) as error:
            if lack := shortage.describe(error):
                await connection.send(dropout.explain(attempt.global_ranks[attempt.rank], lack))
            raise
        finally:
            timer.cancel()

    async def _settle_host(self, lookalikes: list[str]) -> None:
        """A rank that cannot use the first one's unix socket names its host after the first whose socket it can use."""
        own, same_machine = self._me.info, False
        for first in [*lookalikes, own.id]:
            try:
                (await dial_unix(first)).close()
                break
            except OtherUser:
                same_machine |= first == lookalikes[0]
            except ConnectionError:
                pass
        if lookalikes and first != lookalikes[0]:
            self._attempt.node.set_host(f"{own.host}/{first}" if same_machine else f"{first}/{own.host}")
