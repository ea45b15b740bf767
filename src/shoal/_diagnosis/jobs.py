"""Finds running jobs from outside, and collects their ranks' reports."""

import asyncio
import contextlib
import os
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from shoal import _errors, _settings
from shoal._diagnosis.reports import Member, Query, Report
from shoal._diagnosis.survey import request_report, request_survey
from shoal._mesh.connection import UNIX_PREFIX, Connection, WrongSecret, dial_tcp, dial_unix
from shoal._mesh.peer import PeerInfo
from shoal._net import addresses, dialing

ADDRESS_HELP = (
    "a job's id, the pid of its launcher or of a rank, or its MASTER_ADDR:MASTER_PORT; from another host, "
    "the HOST:PORT that `shoal status` prints on the job's hosts (needs the job's SHOAL_SECRET)"
)
_LISTENER = re.compile(rf" 00010000 0001 01 +(\d+) @{UNIX_PREFIX}([0-9a-f]{{32}})$", re.MULTILINE)
_PID = re.compile(r"[0-9]{1,7}")
_JOB_ID = re.compile(r"[0-9a-f]{8,16}")
_ENDPOINT = re.compile(r"\[?(.+?)\]?:([0-9]{1,5})")
_GREETING_S = 2.0


@dataclass
class Job:
    """What could be learned of one job. Processes are named by their id."""

    members: dict[str, Member] = field(default_factory=dict)
    reports: dict[str, Report] = field(default_factory=dict)
    stopped: set[str] = field(default_factory=set)  # on this host, by a signal or a debugger

    def add(self, report: Report) -> None:
        self.reports[report.id] = report
        self.members |= {member.peer.id: member for member in report.members}
        rank = report.joining.rank if report.rank is None and report.joining else report.rank
        self.members[report.id] = Member(rank, report.peer)

    @property
    def tokens(self) -> set[str]:
        return {token for report in self.reports.values() if (token := _token(report))}

    @property
    def id(self) -> str:
        return min(self.tokens or self.members)[:8]

    @property
    def endpoints(self) -> list[str]:
        """Where the ranks that answer listen for other hosts, the lowest rank first."""
        peers = [r.peer for r in sorted(self.reports.values(), key=lambda report: report.rank or 0)]
        return [
            addresses.endpoint(address, peer.port)
            for peer in peers
            for address in peer.addresses
            if not addresses.is_loopback(address)
        ]

    def answers_to(self, address: str) -> bool:
        masters = {report.master for report in self.reports.values()}
        return address in (self.id, *self.tokens, *masters, *self.endpoints)


def is_address(text: str) -> bool:
    return "/" not in text and any(form.fullmatch(text) for form in (_PID, _JOB_ID, _ENDPOINT))


def find_jobs(address: str | None, timeout_s: float, query: Query) -> list[Job]:
    """This user's jobs on this host, or those at an address. A rank has `timeout_s` to answer."""
    return asyncio.run(_find(address, timeout_s, query))


async def _find(address: str | None, timeout_s: float, query: Query) -> list[Job]:
    listeners = dict(_LISTENER.findall(Path("/proc/net/unix").read_text(errors="replace")))  # by inode
    endpoint = _ENDPOINT.fullmatch(address or "")
    if address is None:
        jobs = await _greet(set(listeners.values()))
    elif _PID.fullmatch(address):
        jobs = await _greet({listeners[inode] for inode in _sockets_under(int(address)) & listeners.keys()})
    elif endpoint or _JOB_ID.fullmatch(address):
        jobs = [job for job in await _greet(set(listeners.values())) if job.answers_to(address)]
    else:
        raise ValueError(f"{address!r} is not an address. Give {ADDRESS_HELP}.")
    if endpoint and not jobs:
        return [await _visit(endpoint[1], int(endpoint[2]), timeout_s, query)]
    if address and not jobs:
        raise _errors.Error(f"no job of yours runs at {address}. `shoal status` lists those on this host.")
    await asyncio.gather(*(_survey_from_here(job, timeout_s, query) for job in jobs))
    return sorted(jobs, key=lambda job: job.id)


async def _greet(node_ids: set[str]) -> list[Job]:
    """Asks each process whom it knows, and puts together those that know each other."""
    reports: list[Report] = []
    pids: dict[str, int] = {}
    stopped: set[str] = set()

    async def ask(node_id: str) -> None:
        with contextlib.suppress(OSError):  # it has just ended, is another user's, or does not answer
            async with asyncio.timeout(_GREETING_S):
                with await dial_unix(node_id) as connection:
                    pids[node_id] = connection.credentials()[0]
                    if _is_stopped(pids[node_id]):
                        return stopped.add(node_id)
                    try:
                        reports.append(await request_report(connection, Query(members=True)))
                    except ConnectionError:
                        del pids[node_id]

    await asyncio.gather(*map(ask, node_ids))
    jobs: list[Job] = []
    for report in reports:
        known = {report.id, *(member.peer.id for member in report.members)}
        job = next((job for job in jobs if known & job.members.keys() or _token(report) in job.tokens), None)
        if job is None:
            jobs.append(job := Job())
        job.add(report)
    if strays := pids.keys() - {member for job in jobs for member in job.members}:
        jobs.append(Job({each: Member(None, PeerInfo(each, socket.gethostname(), pids[each])) for each in strays}))
    for job in jobs:
        job.stopped = stopped & job.members.keys()
    return jobs


async def _survey_from_here(job: Job, timeout_s: float, query: Query) -> None:
    """Any rank can reach the others. One that is still joining knows none, and speaks only for itself."""
    surveyed: set[str] = set()
    for member in list(job.reports):
        if member not in surveyed:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(timeout_s + 2 * _GREETING_S):
                    with await dial_unix(member) as connection:
                        surveyed |= await _survey(job, connection, timeout_s, query)


async def _survey(job: Job, connection: Connection, timeout_s: float, query: Query) -> set[str]:
    """Returns the processes that were asked."""
    asked = set()
    async for report in request_survey(connection, timeout_s, query):
        job.add(report)
        asked |= {member.peer.id for member in report.members}
    return asked


async def _visit(host: str, port: int, timeout_s: float, query: Query) -> Job:
    job, where = Job(), addresses.endpoint(host, port)
    problem = "no answer"
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s + 2 * _GREETING_S):
            try:
                targets = await dialing.resolve(host)
            except OSError as error:
                targets, problem = [], str(error)
            for target in targets:
                try:
                    with await dial_tcp(target, port, _settings.secret()) as connection:
                        await _survey(job, connection, timeout_s, query)
                    return job
                except WrongSecret:
                    raise _errors.Error(
                        f"the job at {where} has another secret. Set SHOAL_SECRET as it is for the job. "
                        "A job that was started without one can be seen only from its own hosts."
                    ) from None
                except (OSError, OverflowError) as error:  # the latter for a port past 65535
                    problem = str(error)
    raise _errors.Error(
        f"no rank answers at {where} ({problem}). `shoal status` on a host of the job prints its address."
    )


def _token(report: Report) -> str | None:
    return report.job or (report.joining.job if report.joining else None)


def _sockets_under(pid: int) -> set[str]:
    """The inodes of the sockets of a process and of its descendants."""
    try:
        pids = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    except psutil.Error:
        return set()
    targets = set()
    for member in pids:
        with contextlib.suppress(OSError):
            for link in Path(f"/proc/{member}/fd").iterdir():
                with contextlib.suppress(OSError):
                    targets.add(os.readlink(link))
    return {target[len("socket:[") : -1] for target in targets if target.startswith("socket:[")}


def _is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False
