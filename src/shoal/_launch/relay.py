"""Carries one output stream of a rank to the console and to its log files."""

import asyncio
import contextlib
import os
import termios
from pathlib import Path

from shoal._launch.console import Console, terminal_size
from shoal._launch.spec import STDOUT

_READ_BYTES = 1 << 16
_MAX_DRAIN_BYTES = 1 << 20  # more than a pipe holds, yet an end if something keeps writing


class _LogFile:
    """A file whose failure does not stop the job. Without a path it keeps nothing."""

    def __init__(self, path: Path | None, console: Console) -> None:
        self._console = console
        self._file = path.open("ab") if path else None

    def write(self, data: bytes) -> None:
        if self._file is None:
            return
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            self._console.say(f"cannot write to {self._file.name} ({error.strerror}); the job goes on without it")
            self.close()

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()
        self._file = None


class Relay:
    """The rank writes to `rank_end`: a terminal if the launcher's `stream` is one, and a pipe otherwise."""

    def __init__(
        self, console: Console, prefix: bytes, stream: int, logs: Path | None, filters: list[str], *, shown: bool
    ) -> None:
        """`logs` is the rank's folder. Lines that match the filters go to a file beside it, which all ranks share."""
        self._loop = asyncio.get_running_loop()
        self._console = console
        self._source = console.add(prefix, stream, self._copy_matches)
        self._shown = shown
        self._filters = list(map(os.fsencode, filters))
        name = "stdout.log" if stream == STDOUT else "stderr.log"
        self.log = _LogFile(logs and logs / name, console)
        self._matches = _LogFile(logs.with_name(f"filtered_{name}") if logs and filters else None, console)
        self._fd, self.rank_end = _open_terminal() if os.isatty(stream) else os.pipe()
        self._open = True
        os.set_blocking(self._fd, False)
        self.resize()
        self._listen()

    def resize(self) -> None:
        if self._open and os.isatty(self._fd):
            size = terminal_size(self._source.stream)
            termios.tcsetwinsize(self._fd, (size.lines, max(1, size.columns - len(self._source.prefix))))

    def drain(self) -> None:
        """Passes on all that the rank has written so far."""
        drained = 0
        while self._open and drained < _MAX_DRAIN_BYTES and (count := self._read()):
            drained += count

    def finish_line(self) -> None:
        self.drain()
        self._console.finish(self._source)

    def close(self) -> None:
        self.drain()
        self._open = False
        self._loop.remove_reader(self._fd)
        os.close(self._fd)
        self._console.remove(self._source)
        self.log.close()
        self._matches.close()

    def _copy_matches(self, lines: list[bytes]) -> None:
        if self._filters:
            matches = (line for line in lines if any(text in line for text in self._filters))
            self._matches.write(b"".join(self._source.prefix + line + b"\n" for line in matches))

    def _listen(self) -> None:
        if self._open:
            self._loop.add_reader(self._fd, self._on_readable)

    def _on_readable(self) -> None:
        if self._console.writer.behind:  # let the rank wait for a slow reader, as it would without a launcher
            self._loop.remove_reader(self._fd)
            self._console.writer.flushed().add_done_callback(lambda _: self._listen())
        else:
            self._read()

    def _read(self) -> int:
        try:
            data = os.read(self._fd, _READ_BYTES)
        except BlockingIOError:
            return 0
        except OSError:  # how a terminal says that its other end is closed
            data = b""
        if not data:
            self._loop.remove_reader(self._fd)
            return 0
        self.log.write(data)
        if self._shown:
            self._console.feed(self._source, data)
        return len(data)


def _open_terminal() -> tuple[int, int]:
    try:
        ours, theirs = os.openpty()
    except OSError:  # the host has no terminals left
        return os.pipe()
    modes = termios.tcgetattr(theirs)
    modes[1] &= ~termios.OPOST  # leave "\n" as it is
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    return ours, theirs
