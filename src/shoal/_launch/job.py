"""A launcher's main loop: one attempt after another, until one succeeds or none is left."""

import asyncio
import contextlib
import os
import re
import resource
import signal
import tempfile
from pathlib import Path

import msgspec

from shoal._errors import Error
from shoal._launch import guard
from shoal._launch.attempt import Attempt
from shoal._launch.console import Console
from shoal._launch.control import ControlConnection
from shoal._launch.hub_client import HubClient
from shoal._launch.messages import HostStatus
from shoal._launch.spec import Assignment, Spec


def launch(spec: Spec) -> int:
    """Runs the job, and returns the launcher's exit code."""
    _open_standard_streams()
    _allow_open_files()
    return guard.run_guarded(lambda signal_pipe, scratch: _supervise(spec, signal_pipe, scratch), spec.stop_signals)


def _supervise(spec: Spec, signal_pipe: int, scratch: Path) -> int:
    async def run() -> int:
        return await _Job(spec, signal_pipe, scratch).run()

    # Not asyncio.run: the supervisor ends at once, and does not wind down the tasks that are pending.
    return asyncio.new_event_loop().run_until_complete(run())


class _Job:
    def __init__(self, spec: Spec, signal_pipe: int, scratch: Path) -> None:
        self._spec = spec
        self._signal_pipe = signal_pipe
        self._scratch = scratch
        self._loop = asyncio.get_running_loop()
        self._console = Console(on_reader_gone=lambda: self._on_signal(signal.SIGPIPE))
        self._attempt: Attempt | None = None
        self._signalled = False
        self._abandoned: asyncio.Future[int] = self._loop.create_future()  # the code to leave with, at once

    async def run(self) -> int:
        self._loop.add_reader(self._signal_pipe, self._read_signal_pipe)
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)
        if signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:  # a rank may signal its parent, which is this process
            self._loop.add_signal_handler(signal.SIGTERM, self._on_signal, signal.SIGTERM)
        self._work = work = asyncio.create_task(self._run_and_flush())  # kept, so that it is never collected
        finished, _ = await asyncio.wait([work, self._abandoned], return_when=asyncio.FIRST_COMPLETED)
        return work.result() if work in finished else self._abandoned.result()

    async def _run_and_flush(self) -> int:
        try:
            code = await self._run_attempts()
        except (Error, OSError) as error:
            self._console.report(f"shoal run: {error}\n")
            code = 1
        # A launcher that was told to stop does not wait for ever on a reader that is stuck.
        await asyncio.wait([self._console.writer.flushed()], timeout=5 if self._signalled else None)
        return code

    async def _run_attempts(self) -> int:
        hub_client = HubClient(self._spec, self._console.say)
        run_id = self._spec.run_id or (os.urandom(8).hex() if self._spec.one_host else "none")
        spec = msgspec.structs.replace(self._spec, run_id=run_id)
        logs = self._make_log_folder(run_id)
        restarts = attempts = 0
        while True:
            hub, place = await hub_client.join(restarts)
            folder = (logs or self._scratch) / f"attempt_{attempts}"
            self._attempt = self._new_attempt(spec, place, hub, folder, hub_client.others)
            try:
                outcome = await self._attempt.run()
            finally:
                self._attempt = None
            if logs and outcome.code:
                self._console.say(f"each rank's output is in {folder}")
            self._console.report(outcome.summary)
            attempts += 1
            if outcome.grows and not self._signalled:
                continue
            restarts = place.restarts + 1
            final = outcome.code in (0, 128 + signal.SIGINT) or self._signalled
            if final or restarts > spec.max_restarts:
                await hub_client.leave()
                return outcome.code or int(outcome.grows)
            self._console.say(f"restart {restarts} of {spec.max_restarts}")

    def _new_attempt(
        self, spec: Spec, place: Assignment, hub: ControlConnection, folder: Path, others: list[HostStatus]
    ) -> Attempt:
        if (least := spec.min_ranks) > place.world_size:
            raise Error(f"--min-ranks is {least}, but the job has only {place.world_size} ranks. Lower it.")
        if not least:
            return Attempt(spec, place, hub, self._console, folder)
        from shoal._launch.elastic import ElasticAttempt  # here, to keep it out of every other start

        return ElasticAttempt(spec, place, hub, self._console, folder, self._scratch, others)

    def _make_log_folder(self, run_id: str) -> Path | None:
        root = self._spec.log_dir
        if root is None:
            return None
        try:
            root.mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix=re.sub(r"[^\w-]", "_", run_id)[:60] + "_", dir=root)).absolute()
        except OSError as error:
            raise Error(f"cannot make a folder in --log-dir {root}: {error.strerror}") from None

    def _read_signal_pipe(self) -> None:
        numbers = os.read(self._signal_pipe, 256)
        for number in numbers:
            self._on_signal(number)
        if not numbers:
            self._abandon(128 + signal.SIGKILL)

    def _on_signal(self, number: int) -> None:
        if self._attempt:
            self._signalled |= self._attempt.on_signal(number)
        elif number in self._spec.stop_signals:
            self._abandon(128 + number)

    def _abandon(self, code: int) -> None:
        if not self._abandoned.done():
            self._abandoned.set_result(code)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if self._attempt:
                    self._attempt.on_exit(child[0], os.waitstatus_to_exitcode(child[1]))


def _open_standard_streams() -> None:
    """Opens /dev/null on any of descriptors 0-2 that is closed, or the next file opened would get that number."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _allow_open_files() -> None:
    """The launcher holds several files for each rank, and the ranks a link to each peer."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
