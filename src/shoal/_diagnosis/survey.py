"""Asks other processes for their reports, and answers when they or the command line ask."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Iterable

import msgspec

from shoal._diagnosis.reporter import Reporter
from shoal._diagnosis.reports import Query, Report
from shoal._mesh.connection import Connection, dial
from shoal._mesh.node import Node
from shoal._mesh.peer import Peer

_ANSWER_OF_SILENT_S = 0.25
_AT_ONCE = 128


class ReportRequest(msgspec.Struct):
    """Over a link. Over a connection, the request is the bare `Query`."""

    serial: int
    query: Query


class ReportReply(msgspec.Struct):
    serial: int
    report: Report


class SurveyRequest(msgspec.Struct):
    """From the command line, which has neither the secret nor perhaps a route to the other hosts."""

    timeout_s: float
    query: Query


class Surveyor:
    """Runs on the mesh's thread."""

    def __init__(self, node: Node, reporter: Reporter) -> None:
        self._node = node
        self._reporter = reporter
        self._serials = itertools.count()
        self._awaited: dict[int, tuple[Peer, asyncio.Future[Report | None]]] = {}
        node.listener.serve(Query, self._serve_query)
        node.listener.serve(SurveyRequest, self._serve_survey)
        node.control.on(ReportRequest, self._on_request)
        node.control.on(ReportReply, self._on_reply)
        node.on_departure(self._on_departure)

    async def survey(self, peers: Iterable[Peer], timeout_s: float, query: Query) -> dict[str, Report]:
        """The reports of those peers that answer in time, by id."""
        silent = self._node.engine.silences()
        turns = asyncio.Semaphore(_AT_ONCE)

        async def ask(peer: Peer) -> Report | None:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_ANSWER_OF_SILENT_S if peer.index in silent else timeout_s), turns:
                    return await self._ask(peer, query)
            return None

        return {report.id: report for report in await asyncio.gather(*map(ask, peers)) if report}

    async def _ask(self, peer: Peer, query: Query) -> Report | None:
        if peer.is_self:
            return self._reporter.report(query)
        if peer.departure:
            return None
        if peer.link != "up":  # a link would hold memory for good, so this uses a connection
            with await dial(peer.info, peer.secret, local=peer.info.host == self._node.me.info.host) as connection:
                return await request_report(connection, query)
        serial, reply = next(self._serials), asyncio.get_running_loop().create_future()
        self._awaited[serial] = (peer, reply)
        try:
            self._node.send(peer, ReportRequest(serial, query))
            return await reply
        finally:
            del self._awaited[serial]

    def _on_request(self, sender: Peer, request: ReportRequest) -> None:
        self._node.send(sender, ReportReply(request.serial, self._reporter.report(request.query)))

    def _on_reply(self, _: Peer, reply: ReportReply) -> None:
        if (awaited := self._awaited.get(reply.serial)) and not awaited[1].done():
            awaited[1].set_result(reply.report)

    def _on_departure(self, gone: Peer) -> None:
        for peer, reply in self._awaited.values():
            if peer is gone and not reply.done():
                reply.set_result(None)

    async def _serve_query(self, connection: Connection, query: Query) -> None:
        await connection.send(self._reporter.report(query))

    async def _serve_survey(self, connection: Connection, request: SurveyRequest) -> None:
        await self._serve_query(connection, msgspec.structs.replace(request.query, members=True))
        reports = await self.survey(self._reporter.members(), request.timeout_s, request.query)
        for report in (*reports.values(), None):
            await connection.send(report)


async def request_report(connection: Connection, query: Query) -> Report:
    await connection.request(query)
    return await connection.receive(Report)


async def request_survey(connection: Connection, timeout_s: float, query: Query) -> AsyncIterator[Report]:
    """The report of the process at the other end, with its `members`, and then those of the members that answer."""
    await connection.request(SurveyRequest(timeout_s, query))
    while report := await connection.receive(Report | None):
        yield report
