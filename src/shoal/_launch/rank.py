"""One rank's process, as the launcher sees it."""

import asyncio
import contextlib
import fcntl
import os
import signal
import socket
import string
from collections.abc import Callable
from pathlib import Path

from shoal._errors import Error
from shoal._launch import guard
from shoal._launch.console import Console
from shoal._launch.failures import Failure, signal_name
from shoal._launch.fork_server import ForkServer
from shoal._launch.relay import Relay
from shoal._launch.spec import STDERR, STDOUT, Assignment, Spec
from shoal._net import records

_RANK_MAIN = str(Path(__file__).with_name("rank_main.py"))
_OPENMP_PINNING = {"OMP_PROC_BIND", "OMP_PLACES"}
_KILLED_HINT = "If nobody killed it, the host or its container ran out of memory: see `dmesg`."


class PromptStarts(records.Message):
    debugger: bool


class PromptEnds(records.Message):
    pass


RankEvent = Failure | PromptStarts | PromptEnds  # what rank_main.py sends
OnEvent = Callable[["Rank", RankEvent], None]


class Rank:
    def __init__(self, spec: Spec, place: Assignment, local_rank: int, console: Console, on_event: OnEvent) -> None:
        self.number = place.first_rank + local_rank
        self.running = False
        self.failed = False
        self._spec = spec
        self._console = console
        self._on_event = on_event
        self.prefix = _prefix(spec, place, local_rank)
        self._shown = spec.output.shown[local_rank]
        self._command = [word.replace("${local_rank}", str(local_rank)) for word in spec.command]
        self._cpus = spec.binding.cpus[local_rank] if spec.binding else None
        self._signals_sent: set[int] = set()
        self._unread = b""
        self._crash_dump = ""
        self._relays: list[Relay] = []
        self._files = contextlib.ExitStack()

    def start(self, variables: dict[str, str], logs: Path | None, fork_server: ForkServer | None) -> None:
        # One pipe for both streams keeps the order in which the rank wrote to them.
        streams = [STDOUT] if self._console.streams_are_one and not logs else [STDOUT, STDERR]
        with contextlib.ExitStack() as theirs:
            for stream in streams:
                filters = self._spec.output.filters[stream]
                relay = Relay(self._console, self.prefix, stream, logs, filters, shown=stream in self._shown)
                self._relays.append(relay)
                self._files.callback(relay.close)
                theirs.callback(os.close, relay.rank_end)
            self._events, events = socket.socketpair()
            self._files.enter_context(self._events).setblocking(False)
            kill_pipe, our_end = os.pipe()
            self._files.callback(os.close, our_end)
            passed = [kill_pipe]
            theirs.enter_context(events)
            theirs.callback(os.close, kill_pipe)
            command = self._command
            if command != self._spec.command:  # the fork server has the arguments as they were typed
                fork_server = None
            if self._cpus and variables.keys() & _OPENMP_PINNING:  # OpenMP has planned for the fork server's CPUs
                fork_server = None
            if self._spec.python:
                terminal = os.dup(STDOUT)
                theirs.callback(os.close, terminal)
                passed += [events.fileno(), terminal]
                command = [self._spec.python, "-u", _RANK_MAIN, *map(str, passed[1:]), *command]
            out, err = self._relays[0].rank_end, self._relays[-1].rank_end
            forked = fork_server.fork(variables, [out, err, *passed], self._cpus) if fork_server else None
            try:
                self.pid = forked or guard.spawn(command, variables, out, err, passed, self._cpus)
            except OSError as error:
                raise Error(f"cannot start {command[0]}: {error.strerror}") from None
            self.running = True
            _kill_group_when_closed(kill_pipe, self.pid)
        loop = asyncio.get_running_loop()
        loop.add_reader(self._events, self._read_events)
        self._files.callback(loop.remove_reader, self._events)

    @property
    def where(self) -> str:
        return f"pid {self.pid}" if self._spec.one_host else f"pid {self.pid} on {socket.gethostname()}"

    def signal(self, number: int) -> None:
        """A request to save goes to the script's process alone, which may need its DataLoader workers for that."""
        from_a_terminal = number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
        alone = self._spec.python and number in (*self._spec.stop_signals, *guard.PASSING) and not from_a_terminal
        if self.running:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid if alone else -self.pid, number)

    def stop(self, number: int) -> None:
        """Signals the rank to end. Its death by that signal then does not count as a failure."""
        self._signals_sent.add(number)
        self.signal(number)
        self.signal(signal.SIGCONT)

    def on_exit(self, code: int) -> None:
        self.running = False
        while self._read_events():
            pass
        self.finish_lines()
        if code == 0 or self.failed or self._signals_sent & {-code, code - 128}:
            return
        if code > 0:
            self._fail(Failure(f"exited with code {code}", code))
        else:
            detail = self._crash_dump or (_KILLED_HINT if code == -signal.SIGKILL else "")
            self._fail(Failure(f"was killed by {signal_name(-code)}", 128 - code, detail=detail))

    def let_prompt(self) -> None:
        with contextlib.suppress(OSError):
            self._events.send(b"!")

    def finish_lines(self) -> None:
        for relay in self._relays:
            relay.finish_line()

    def resize(self) -> None:
        for relay in self._relays:
            relay.resize()

    def close(self) -> None:
        self._files.close()

    def _read_events(self) -> bool:
        try:
            data = self._events.recv(1 << 16)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            asyncio.get_running_loop().remove_reader(self._events)
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            try:
                event = records.decode(line, RankEvent)
            except ValueError:  # faulthandler writes here too
                if _RANK_MAIN.encode() not in line:
                    self._crash_dump += line.decode(errors="replace") + "\n"
                continue
            if isinstance(event, Failure):
                self._fail(event)
            else:
                self._on_event(self, event)
        return bool(data)

    def _fail(self, failure: Failure) -> None:
        self.failed = True
        failure.rank, failure.where, failure.late = self.number, self.where, bool(self._signals_sent)
        self._relays[-1].drain()
        self._relays[-1].log.write(failure.detail.encode(errors="backslashreplace"))
        self._on_event(self, failure)


def _prefix(spec: Spec, place: Assignment, local_rank: int) -> bytes:
    rank = place.first_rank + local_rank
    if spec.output.prefix is None:
        return f"[{rank}]".ljust(len(f"[{place.world_size - 1}]")).encode() + b" "
    fields = {"rank": rank, "local_rank": local_rank, "role_name": spec.role, "hostname": socket.gethostname()}
    return os.fsencode(string.Template(spec.output.prefix).safe_substitute(fields))


def _kill_group_when_closed(pipe: int, group: int) -> None:
    """Has the kernel kill a process group once the pipe's other end closes, however its holder ends."""
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
