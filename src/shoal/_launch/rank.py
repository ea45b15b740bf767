"""One rank's process, as the launcher sees it."""

import asyncio
import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shoal._errors import Error
from shoal._launch.console import STDERR, STDOUT, Console
from shoal._launch.failures import Failure, signal_name
from shoal._launch.relay import Relay
from shoal._launch.spare import Spare
from shoal._launch.spec import Placement, Spec

_RANK_MAIN = str(Path(__file__).with_name("rank_main.py"))
_KILLED_HINT = "If nobody killed it, the host or its container ran out of memory: see `dmesg`."


class Rank:
    """Starts the process. `on_report(rank, kind, fields)` gets what rank_main.py reports, and the failure."""

    def __init__(
        self,
        spec: Spec,
        place: Placement,
        local_rank: int,
        console: Console,
        on_report: Callable[["Rank", str, Any], None],
    ) -> None:
        self.number = place.first_rank + local_rank
        self.running = False
        self.failed = False
        self._spec = spec
        self._console = console
        self._on_report = on_report
        self.prefix = f"[{self.number}]".ljust(len(f"[{place.world_size - 1}]")).encode() + b" "
        self._shown = spec.shown_ranks is None or local_rank in spec.shown_ranks
        self._signals_sent: set[int] = set()
        self._unread = b""
        self._crash_dump = ""
        self._relays: list[Relay] = []
        self._files = contextlib.ExitStack()

    def start(self, variables: dict[str, str], logs: Path | None, spare: Spare | None) -> None:
        # One channel for both streams keeps the order in which the rank wrote to them.
        names = {STDOUT: "stdout.log", STDERR: "stderr.log"}
        streams = [STDOUT] if self._console.streams_are_one and not logs else [STDOUT, STDERR]
        with contextlib.ExitStack() as theirs:
            for stream in streams:
                relay = Relay(self._console, self.prefix, stream, logs and logs / names[stream], shown=self._shown)
                self._relays.append(relay)
                self._files.callback(relay.close)
                theirs.callback(os.close, relay.rank_end)
            self._reports, reports = socket.socketpair()
            self._files.enter_context(self._reports).setblocking(False)
            tripwire, our_end = os.pipe()
            self._files.callback(os.close, our_end)
            passed = [tripwire]
            theirs.enter_context(reports)
            theirs.callback(os.close, tripwire)
            command = self._spec.command
            if self._spec.python:
                terminal = os.dup(STDOUT)
                theirs.callback(os.close, terminal)
                passed += [reports.fileno(), terminal]
                command = [self._spec.python, "-u", _RANK_MAIN, *map(str, passed[1:]), *command]
            out, err = self._relays[0].rank_end, self._relays[-1].rank_end
            forked = spare.fork(variables, [out, err, *passed]) if spare else None
            self.pid = forked or self._spawn(command, variables, out, err, passed)
            self.running = True
            _kill_group_when_closed(tripwire, self.pid)
        loop = asyncio.get_running_loop()
        loop.add_reader(self._reports, self._read_reports)
        self._files.callback(loop.remove_reader, self._reports)

    @property
    def where(self) -> str:
        return f"pid {self.pid}" if self._spec.one_host else f"pid {self.pid} on {socket.gethostname()}"

    def signal(self, number: int) -> None:
        """Only a script's own process gets a signal that asks it to save: it still needs its data loaders."""
        alone = self._spec.python and number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
        if self.running:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid if alone else -self.pid, number)

    def stop(self, number: int) -> None:
        """Signals the rank to end, so that its death by that signal is no failure of its own."""
        self._signals_sent.add(number)
        self.signal(number)
        self.signal(signal.SIGCONT)

    def on_exit(self, code: int) -> None:
        self.running = False
        while self._read_reports():
            pass
        self.finish_lines()
        if code == 0 or self.failed or self._signals_sent & {-code, code - 128}:
            return
        if code > 0:
            self._fail(what=f"exited with code {code}", code=code, at=time.monotonic())
        else:
            detail = self._crash_dump or (_KILLED_HINT if code == -signal.SIGKILL else "")
            self._fail(
                what=f"was killed by {signal_name(-code)}",
                code=128 - code,
                at=time.monotonic(),
                detail=detail,
            )

    def let_prompt(self) -> None:
        with contextlib.suppress(OSError):
            self._reports.send(b"!")

    def finish_lines(self) -> None:
        for relay in self._relays:
            relay.finish_line()

    def resize(self) -> None:
        for relay in self._relays:
            relay.resize()

    def close(self) -> None:
        self._files.close()

    def _spawn(self, command: list[str], variables: dict[str, str], out: int, err: int, passed: list[int]) -> int:
        try:
            process = subprocess.Popen(command, env=variables, stdout=out, stderr=err, pass_fds=passed, process_group=0)
        except OSError as error:
            raise Error(f"cannot start {command[0]}: {error.strerror}") from None
        process.returncode = 0  # the launcher reaps its children itself, and Popen must not
        return process.pid

    def _read_reports(self) -> bool:
        try:
            data = self._reports.recv(1 << 16)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            asyncio.get_running_loop().remove_reader(self._reports)
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            try:
                [(kind, fields)] = json.loads(line).items()
            except (ValueError, AttributeError):  # faulthandler writes here too
                if _RANK_MAIN.encode() not in line:
                    self._crash_dump += line.decode(errors="replace") + "\n"
                continue
            if kind == "failed":
                self._fail(**fields)
            else:
                self._on_report(self, kind, fields)
        return bool(data)

    def _fail(self, **fields: Any) -> None:
        self.failed = True
        failure = Failure(rank=self.number, where=self.where, late=bool(self._signals_sent), **fields)
        self._relays[-1].drain()
        self._relays[-1].log(failure.detail.encode(errors="backslashreplace"))
        self._on_report(self, "failed", failure)


def _kill_group_when_closed(pipe: int, group: int) -> None:
    """Has the kernel kill a process group once the pipe's other end closes, however its holder ends."""
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
