"""Asks other processes for their reports, and answers when they or the command line ask."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Iterable
from typing import Any

from shoal._diagnosis.reports import Report, Reporter
from shoal._mesh.connection import Connection, dial
from shoal._mesh.node import Node
from shoal._mesh.peer import Peer

_ANSWER_OF_SILENT_S = 0.25
_AT_ONCE = 128


class Surveyor:
    """Runs on the mesh's thread. *Wishes* are the arguments of `Reporter.report`."""

    def __init__(self, node: Node, reporter: Reporter) -> None:
        self._node = node
        self._reporter = reporter
        self._serials = itertools.count()
        self._questions: dict[int, tuple[Peer, asyncio.Future[Report | None]]] = {}
        node.listener.services.update(report=self._serve, survey=self._serve_survey)
        node.handlers.update(question=self._on_question, answer=self._on_answer)
        node.on_departure(self._on_departure)

    async def survey(self, peers: Iterable[Peer], timeout_s: float, **wishes: Any) -> dict[str, Report]:
        """The reports of those peers that answer in time, by id."""
        silent = self._node.engine.silences()
        turns = asyncio.Semaphore(_AT_ONCE)

        async def ask(peer: Peer) -> Report | None:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_ANSWER_OF_SILENT_S if peer.index in silent else timeout_s), turns:
                    return await self._ask(peer, wishes)
            return None

        return {report["id"]: report for report in await asyncio.gather(*map(ask, peers)) if report}

    async def _ask(self, peer: Peer, wishes: dict[str, Any]) -> Report | None:
        if peer.index == 0:
            return self._reporter.report(**wishes)
        if peer.departure:
            return None
        if peer.link != "up":  # a link costs memory for good, so none is made for this
            with await dial(peer.card, peer.secret, local=peer.card.host == self._node.card.host) as connection:
                return await request_report(connection, **wishes)
        serial, answer = next(self._serials), asyncio.get_running_loop().create_future()
        self._questions[serial] = (peer, answer)
        try:
            self._node.tell(peer, {"type": "question", "serial": serial, "wishes": wishes})
            return await answer
        finally:
            del self._questions[serial]

    def _on_question(self, sender: Peer, fields: dict[str, Any]) -> None:
        report = self._reporter.report(**fields["wishes"])
        self._node.tell(sender, {"type": "answer", "serial": fields["serial"], "report": report})

    def _on_answer(self, _: Peer, fields: dict[str, Any]) -> None:
        if (question := self._questions.get(fields["serial"])) and not question[1].done():
            question[1].set_result(fields["report"])

    def _on_departure(self, gone: Peer) -> None:
        for peer, answer in self._questions.values():
            if peer is gone and not answer.done():
                answer.set_result(None)

    async def _serve(self, connection: Connection, request: dict[str, Any]) -> None:
        await connection.send(self._reporter.report(**request["wishes"]))

    async def _serve_survey(self, connection: Connection, request: dict[str, Any]) -> None:
        """For the command line, which has neither the secret nor perhaps a route to the other hosts."""
        await connection.send(self._reporter.report(peers=True, **request["wishes"]))
        reports = await self.survey(self._reporter.members(), request["timeout_s"], **request["wishes"])
        for report in (*reports.values(), {}):
            await connection.send(report)


async def request_report(connection: Connection, **wishes: Any) -> Report:
    await connection.send({"ask": "report", "wishes": wishes})
    return await connection.receive()


async def request_survey(connection: Connection, timeout_s: float, **wishes: Any) -> AsyncIterator[Report]:
    """The report of the process at the other end, with its peers, and then those of the peers that answer."""
    await connection.send({"ask": "survey", "timeout_s": timeout_s, "wishes": wishes})
    while report := await connection.receive():
        yield report
